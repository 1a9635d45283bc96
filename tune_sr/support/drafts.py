"""Make hidden folders for unfinished output, and remove those that a killed command has left."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tune_sr.support.processes import host_id, live_process

_NAME = re.compile(r"\.tune_sr-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-(?P<started>\d+)-\w+")
_ABANDONED_AFTER = 24 * 3600  # seconds, for a folder of another host, whose processes cannot be seen


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Make a hidden folder in `parent` for the length of the block, and remove the abandoned ones there."""
    for folder in (parent, parent.parent):  # `parent` may have been made by the command that was killed
        _remove_abandoned(folder)
    prefix = f".tune_sr-{host_id()}-{os.getpid()}-{psutil.Process().create_time():.0f}-"
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def is_draft(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(".tune_sr-*"):
        with suppress(OSError, psutil.AccessDenied):
            if (match := _NAME.fullmatch(folder.name)) is None:
                continue
            if match["host"] == host_id():
                is_abandoned = not live_process(int(match["pid"]), int(match["started"]))
            else:
                is_abandoned = time.time() - folder.stat().st_mtime > _ABANDONED_AFTER
            if is_abandoned:
                shutil.rmtree(folder)
