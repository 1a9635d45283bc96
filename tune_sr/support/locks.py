"""Lock on any file system. Lustre and some NFS mounts refuse `flock`, or honour it on one node alone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

LEASE_SECONDS = 20.0  # until a dead holder on another host loses the lock; on this host that is at once


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Hold a lock on `path` during the block, through the file `path`.claim."""
    claim = Path(f"{path}.claim")
    lease = SoftFileLease(claim, lease_duration=LEASE_SECONDS)
    while not lease.is_locked:
        try:
            lease.acquire(timeout=1.5 * LEASE_SECONDS)
        except Timeout:
            _remove_if_unsigned(claim)
    try:
        yield
    finally:
        lease.release()


def _remove_if_unsigned(claim: Path) -> None:
    """Remove an old, empty claim. A holder that is killed early leaves one, and filelock keeps it."""
    with suppress(FileNotFoundError):
        found = claim.stat()
        if not found.st_size and time.time() - found.st_mtime > LEASE_SECONDS:
            claim.unlink()
