"""A lock for any file system. Lustre and some NFS mounts refuse `flock`, or honour it on one node alone."""

from pathlib import Path

from filelock import SoftFileLease

LEASE_SECONDS = 20.0  # after which a dead holder on another host loses it; on this host it does at once


def exclusively(path: Path) -> SoftFileLease:
    """It is held through the file `path`.claim."""
    return SoftFileLease(f"{path}.claim", lease_duration=LEASE_SECONDS)
