"""Locate the cache's folder, track which entries are in use, and keep it within its size limit.

A process that uses an entry keeps a file in `users/` and touches it every minute. That lets a process on
another host, which shares the folder, tell that it is alive.
"""

import os
import re
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tune_sr.errors import InputError, SearchError, is_full
from tune_sr.support.locks import exclusively
from tune_sr.support.processes import host_id

DEFAULT_LIMIT_GB = 20.0
_TOUCHED_EVERY, _ABANDONED_AFTER = 60, 900  # seconds
_IN_THE_WAY = (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError)
_ENTRY = re.compile(r"(code-)?[0-9a-f]{12,}(\.npz|\.parquet)?")  # nothing else is ever removed

_holds: "weakref.WeakSet[Hold]" = weakref.WeakSet()
_for_good: dict[Path, "Hold"] = {}
_toucher: threading.Thread | None = None


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tune_sr"
    return Path(os.environ.get("TUNE_SR_CACHE") or default).absolute()


def size_limit() -> float:
    """Return the cache's size limit in bytes."""
    text = os.environ.get("TUNE_SR_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"TUNE_SR_CACHE_GB is '{text}'. Set it to a number of gigabytes, such as 50.")


@contextmanager
def adding_to_cache() -> Iterator[Path]:
    """Yield the cache's folder, and trim it afterwards. A new entry needs a `Hold` to survive that."""
    root, limit = cache_root(), size_limit()
    try:
        root.mkdir(parents=True, exist_ok=True)
        yield root
    except OSError as error:
        failed = Path(os.fsdecode(error.filename)) if error.filename else root
        is_here = failed.is_relative_to(root) or root.is_relative_to(failed)
        if not (is_here and (is_full(error) or isinstance(error, _IN_THE_WAY))):
            raise
        raise SearchError(
            f"cannot write to the cache, {root}: {error.strerror}. Set TUNE_SR_CACHE to a writable folder "
            "with room, or make room there. The cache may be deleted while no search runs."
        ) from None
    _trim(root, limit)


class Hold:
    """A claim that keeps an entry in the cache while this object lives. The entry need not exist yet."""

    def __init__(self, entry: Path, root: Path) -> None:
        self.mark = root / "users" / f"{entry.name}+{host_id()}+{os.getpid()}+{uuid.uuid4().hex[:8]}"
        with suppress(OSError):  # nothing is dropped from a cache that cannot be written
            self.mark.parent.mkdir(parents=True, exist_ok=True)
            with exclusively(root / "users"):
                self.mark.touch()
            weakref.finalize(self, _release, self.mark, entry, os.getpid())
            _keep_touching(self)
            _note_use(entry)


def hold_for_good(entry: Path) -> None:
    """Keep an entry in the cache until this process ends."""
    if entry not in _for_good:
        _for_good[entry] = Hold(entry, cache_root())


def _note_use(entry: Path) -> None:
    """Record that an entry was used now. A file's own times are in cache keys, so touch one beside it."""
    if entry.is_dir():
        os.utime(entry)
    elif entry.exists():
        entry.with_suffix(".used").touch()


def _release(mark: Path, entry: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        with suppress(OSError):
            mark.unlink()
            _note_use(entry)


def _keep_touching(hold: Hold) -> None:
    global _toucher
    _holds.add(hold)
    if _toucher is None or not _toucher.is_alive():
        _toucher = threading.Thread(target=_touch_for_ever, daemon=True)
        _toucher.start()


def _touch_for_ever() -> None:
    while True:
        time.sleep(_TOUCHED_EVERY)
        with suppress(OSError, RuntimeError):  # the set may change meanwhile
            for mark in [hold.mark for hold in _holds]:
                mark.touch()


def _in_use(root: Path) -> set[str]:
    """Return the names of the entries that are held, and remove the marks of processes that have died."""
    names, here = set(), host_id()
    for mark in root.glob("users/*+*+*+*"):
        name, host, process, _ = mark.name.split("+")
        with suppress(FileNotFoundError):
            is_recent = time.time() - mark.stat().st_mtime < _ABANDONED_AFTER
            if psutil.pid_exists(int(process)) if host == here else is_recent:
                names.add(name)
            else:
                mark.unlink()
    return names


def _size(entry: Path) -> int:
    return sum(path.stat().st_size for path in (entry, *entry.rglob("*")) if path.is_file())


def _last_use(entry: Path) -> float:
    return max(path.stat().st_mtime for path in (entry, entry.with_suffix(".used")) if path.exists())


def _trim(root: Path, limit: float) -> None:
    """Drop the entries that were used longest ago, and are not in use, until the rest fit."""
    with suppress(OSError, ValueError):  # another process may be trimming too
        found = [path for path in (*root.iterdir(), *root.glob("arrays/*")) if _ENTRY.fullmatch(path.name)]
        sizes = {entry: _size(entry) for entry in sorted(found, key=_last_use)}
        excess = sum(sizes.values()) - limit
        with exclusively(root / "users"):
            in_use = _in_use(root)
            for entry, size in sizes.items():
                if excess > 0 and entry.name not in in_use:
                    (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
                    entry.with_suffix(".used").unlink(missing_ok=True)
                    excess -= size
            for partial in root.glob("*.*.partial"):  # of a process that was killed
                if partial.name.partition(".")[0] not in in_use:
                    shutil.rmtree(partial)
