"""Cope with standard streams that were closed, by a pipe's reader or by a terminal that hung up."""

import os
import sys
from contextlib import suppress
from typing import Any, TextIO, cast


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def forgiving(stream: TextIO | None) -> TextIO:
    """Wrap a stream so that it drops what it cannot write, instead of raising an error."""
    return cast(TextIO, _Forgiving(stream or open(os.devnull, "w")))


def open_closed_streams() -> None:
    """Point closed standard streams at /dev/null.

    Otherwise a file that is opened later would take such a descriptor, and libraries would print into it.
    """
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r"))  # noqa: SIM115
