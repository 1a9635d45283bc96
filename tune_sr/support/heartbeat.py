"""Signal a worker's progress by a file's modification time, which can be read even if Python is stuck."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BEATS_EVERY = 0.1  # seconds, at most
_FAR_AHEAD = 1e8  # seconds. A file that is dated this far in the future never looks stalled

_file: Path | None = None
_next_beat = 0.0
_excuses = 0


def beat_into(file: Path) -> None:
    """Set the file that heartbeats are written to. Without one, they are not recorded."""
    global _file
    file.touch()
    _file = file
    _set(_FAR_AHEAD)


def silence(file: Path) -> float:
    """Return the seconds since the last heartbeat. Call this on the worker's node, to use its clock."""
    return max(0.0, time.time() - file.stat().st_mtime)


def beat() -> None:
    """Record that the worker has made progress."""
    if _file and not _excuses and time.monotonic() > _next_beat:
        _set(0)


@contextmanager
def watched() -> Iterator[None]:
    """Expect heartbeats during this block only. Between such blocks, a worker waits for its driver."""
    _set(0)
    try:
        yield
    finally:
        _set(_FAR_AHEAD)


@contextmanager
def excused() -> Iterator[None]:
    """Expect no heartbeats during this block, for a wait that is not the trial's fault, as for storage."""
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
