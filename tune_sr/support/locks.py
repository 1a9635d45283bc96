"""A lock for any file system. Lustre and some NFS mounts refuse `flock`, or honour it on one node alone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

LEASE_SECONDS = 20.0  # after which a dead holder on another host loses it; on this host it does at once


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """It is held through the file `path`.claim."""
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
    """A holder that was killed before it wrote its name leaves an empty file, which filelock never breaks."""
    with suppress(FileNotFoundError):
        found = claim.stat()
        if not found.st_size and time.time() - found.st_mtime > LEASE_SECONDS:
            claim.unlink()
