"""Keep a private record of the files that this user's commands wrote, and the code that they stored.

The record lies outside the runs, since someone else's run can claim anything. It is kept twice: the cache
may be deleted, and the home folder of a batch job or a container may be read-only or short-lived.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from tune_sr.data.storage.cache_folder import cache_root


def remember(subject: str, fact: str) -> None:
    """Record a fact about a subject, in each of the record's folders that can be written."""
    for folder in _folders():
        with suppress(OSError):
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            if _digest(fact) not in _facts(folder, subject):
                with (folder / _digest(subject)).open("a") as file:
                    file.write(f"\n{_digest(fact)}")


def is_remembered(subject: str, fact: str) -> bool:
    return any(_digest(fact) in _facts(folder, subject) for folder in _folders())


def is_known(subject: str) -> bool:
    """Return whether any fact is recorded about the subject."""
    return any(_facts(folder, subject) for folder in _folders())


def _facts(folder: Path, subject: str) -> list[str]:
    with suppress(OSError):
        if folder.stat().st_uid == os.getuid():  # others may share the cache
            return (folder / _digest(subject)).read_text(errors="replace").split()
    return []


def _folders() -> list[Path]:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return [state / "tune_sr", cache_root() / f"own-{os.getuid()}"]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
