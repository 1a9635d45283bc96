"""Find this machine's C compiler, and run it."""

import functools
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from tune_sr.errors import SearchError

Compiler = tuple[str, ...]  # A compiler is known by its command.
NO_COMPILER = "no C compiler was found (install gcc or clang, or set CC)"


class BuildError(SearchError):
    """The compiler failed, or what it made cannot be loaded."""


def find_compiler() -> Compiler | None:
    """Return the command in CC if that is set, or else the first of cc, gcc and clang that is installed."""
    named = tuple(shlex.split(os.environ.get("CC", "")))
    candidates = [named] if named else [("cc",), ("gcc",), ("clang",)]
    return next((command for command in candidates if shutil.which(command[0])), None)


@functools.cache
def native_flags(compiler: Compiler) -> tuple[str, ...]:
    """Return the flags that build for this processor. Compilers for Arm have a flag of their own for it."""
    for tuning in ("-march=native", "-mcpu=native"):
        attempt = subprocess.run([*compiler, tuning, "-E", "-x", "c", os.devnull], capture_output=True)
        if attempt.returncode == 0:
            return ("-O2", tuning)
    return ("-O2",)


def run_compiler(compiler: Compiler, arguments: Sequence[str]) -> None:
    done = subprocess.run([*compiler, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        complaint = " ".join(done.stderr.decode(errors="replace").split())[:300]
        raise BuildError(f"{compiler[0]} failed with the status {done.returncode} {complaint}".rstrip())
