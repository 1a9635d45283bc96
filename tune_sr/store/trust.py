"""Decide whether the code that a stored run names may be executed. The run's own claims are no evidence.

Code is trusted if this user's own search stored it, if their own files hold it, or with --trust-code.
"""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tune_sr.data.storage.cache_folder import cache_root
from tune_sr.errors import InputError
from tune_sr.spec import usercode
from tune_sr.spec.code import object_names
from tune_sr.spec.space import Space
from tune_sr.spec.usercode import Bundle
from tune_sr.store import objects, own
from tune_sr.store.code import UserCode, find_code, given_object
from tune_sr.store.run import HEADER, Run

# PyTorch's layers, losses and optimisers only compute, whatever arguments a record gives them.
_HARMLESS = re.compile(r"torch\.(nn|nn\.functional|optim):[A-Za-z]\w*")
_INSTALLED = re.compile(r"(site|dist)-packages|python3\.\d+t?")  # the name of a folder of libraries

_stored_here: set[tuple[str, str]] = set()  # by this process, which may be unable to write its user's record


def remember_as_own(bundles: Mapping[str, Bundle]) -> None:
    """Record that this user's search has stored this code."""
    for name, bundle in bundles.items():
        _stored_here.add(_fact(name, bundle))
        own.remember(*_fact(name, bundle))


def _is_own(name: str, bundle: Bundle) -> bool:
    """Return whether a search of this user has stored this code."""
    return _fact(name, bundle) in _stored_here or own.is_remembered(*_fact(name, bundle))


def resumable_code(space: Space, stored: "StoredCode") -> dict[str, Bundle]:
    """Return the stored code that a search may take over. Raise InputError if it needs untrusted code."""
    if stored.trust_code:
        return stored.bundles
    trusted = {name: bundle for name, bundle in stored.bundles.items() if _is_own(name, bundle)}
    for name in object_names(space.settings.model_dump()):
        if name in stored.bundles and name not in trusted and given_object(name, space) is None:
            raise _refusal(name, stored.run)
    if space.document.path and space.document.path.resolve().is_relative_to(stored.run.location):
        # This space came with the run, so what it names is the run's claim too.
        for name, found in find_code(space, trusted).items():
            if not found.fingerprint and not (name in trusted and trusted[name].files == found.files):
                StoredCode({name: found}, stored.run).load(name)
    return trusted


def _refusal(name: str, run: Run) -> InputError:
    return InputError(
        f"{run.location} would run the code {name}, which no search of yours has stored, and which your own "
        "files do not hold. Code can do anything that you can. If you trust the run's author, pass "
        "--trust-code, or trust_code=True in Python. What the run has stored is in its folder code/."
    )


@dataclass(frozen=True)
class StoredCode:
    """Loads the code that a run's record names, and refuses what is not trusted."""

    bundles: dict[str, Bundle]
    run: Run
    trust_code: bool = False

    def load(self, name: str) -> Callable[..., Any]:
        if name not in self.bundles:
            raise InputError(f"{self.run.location} is damaged: a record names {name}, and run.json does not.")
        bundle = self.bundles[name]
        if self.trust_code or _is_own(name, bundle):
            return UserCode(self.bundles, self.run).load(name)
        if _HARMLESS.fullmatch(name):
            return UserCode({name: Bundle(name.partition(":")[0])}).load(name)
        found = objects.supplied(bundle) if bundle.fingerprint else _from_own_files(name, bundle)
        if found is None:
            raise _refusal(name, self.run)
        return found


def _fact(name: str, bundle: Bundle) -> tuple[str, str]:
    """Identify a piece of code. Its name and folder count too, since they decide what is executed."""
    return f"code {name}", repr(bundle)


def _from_own_files(name: str, bundle: Bundle) -> Callable[..., Any] | None:
    """Load the user's own copy, from where a space in this folder would find it, or where it was written."""
    roots = [bundle.root]
    with suppress(InputError, OSError, ValueError):
        roots.insert(0, usercode.find(name, Path.cwd()).root)
    for root in (Path(root).resolve() for root in roots if root):
        files = [(root / file).resolve() for file in bundle.files]
        if files and all(map(_is_own_file, files)) and bundle.is_at(root) and _names_its_file(bundle):
            found = UserCode({name: replace(bundle, root=str(root))}).load(name)
            with suppress(TypeError):  # it is built in, as is the `system` of `from os import system`
                if Path(inspect.getfile(inspect.unwrap(found))).resolve() in files:
                    return found
    return None


def _names_its_file(bundle: Bundle) -> bool:
    stem = bundle.module.replace(".", "/")
    return next(iter(bundle.files)) in (f"{stem}.py", f"{stem}/__init__.py")


def _is_own_file(path: Path) -> bool:
    """Return whether a file is the user's, lies where they work, and is in no run, cache or library."""
    places = (".", os.path.expanduser("~"), *os.environ.get("PYTHONPATH", "").split(os.pathsep))
    with suppress(OSError):
        return (
            path.stat().st_uid == os.getuid()
            and any(path.is_relative_to(Path(place).resolve()) for place in places)
            and not path.is_relative_to(cache_root().resolve())
            and not any(
                _INSTALLED.fullmatch(folder.name) or (folder / HEADER).exists() for folder in path.parents
            )
        )
    return False
