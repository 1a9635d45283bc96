"""A worker's sign of life: the time of a file, which can be read even while its Python is stuck."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BEATS_EVERY = 0.1  # seconds, at most
_FAR_AHEAD = 1e8

_file: Path | None = None
_next_beat = 0.0
_excuses = 0


def beat_into(file: Path) -> None:
    """Until this is called, a pulse goes nowhere."""
    global _file
    file.touch()
    _file = file
    _set(_FAR_AHEAD)


def silence(file: Path) -> float:
    """The seconds since the last beat. Call it on the worker's node."""
    return max(0.0, time.time() - file.stat().st_mtime)


def beat() -> None:
    """Some progress has been made."""
    if _file and not _excuses and time.monotonic() > _next_beat:
        _set(0)


@contextmanager
def watched() -> Iterator[None]:
    """Silence counts within this block alone: between two, a worker waits for its driver."""
    _set(0)
    try:
        yield
    finally:
        _set(_FAR_AHEAD)


@contextmanager
def excused() -> Iterator[None]:
    """For a wait that is no trial's doing, such as one for the storage."""
    global _excuses
    _excuses += 1
    _set(_FAR_AHEAD)
    try:
        yield
    finally:
        _excuses -= 1
        _set(_FAR_AHEAD if _excuses else 0)


def _set(ahead: float) -> None:
    global _next_beat
    if _file:
        _next_beat, moment = time.monotonic() + _BEATS_EVERY, time.time() + ahead
        with suppress(OSError):
            os.utime(_file, (moment, moment))
