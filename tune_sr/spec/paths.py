"""Turn the paths and globs of a space into lists of files."""

import glob
import os
import re
from pathlib import Path

from tune_sr.errors import InputError
from tune_sr.support import remote


def natural(text: str) -> list[str | int]:
    """Return a sort key that puts hr_10 after hr_9."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", text))]


def expand(patterns: list[str], folder: Path) -> list[str]:
    """Return absolute paths and URLs, in the order of the list and in natural order within a glob."""
    files: list[str] = []
    for pattern in patterns:
        is_url = remote.is_url(pattern)
        found = sorted(remote.matching(pattern), key=natural) if is_url else _local(pattern, folder)
        if not found:
            where = "" if is_url else f" (looked in {folder})"
            raise InputError(f"no file matches '{pattern}'{where}. Correct the path.")
        files += found
    seen: set[str] = set()
    for name in files:
        if name in seen:
            raise InputError(f"{name} is named twice, so its events could be on both sides of the split.")
        seen.add(name)
    return files


def _local(pattern: str, folder: Path) -> list[str]:
    path = folder / pattern
    if not os.path.exists(path):
        path = folder / os.path.expanduser(pattern)
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder. Name its files with a glob, such as {pattern}/*.root.")
    if os.path.exists(path):
        found = [str(path)]
    else:
        matches = glob.glob(os.path.expanduser(pattern), root_dir=folder, recursive=True)
        found = sorted((str(folder / name) for name in matches if (folder / name).is_file()), key=natural)
    return [os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name)) for name in found]
