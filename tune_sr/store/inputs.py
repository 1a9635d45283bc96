"""Recognise the files that a search reads, which no command may replace, even with --force."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tune_sr.data.readers import linked_files
from tune_sr.spec.settings import Settings
from tune_sr.spec.usercode import Bundle
from tune_sr.store import own
from tune_sr.store.run import Run
from tune_sr.support.json_values import strings_in


def files_read(settings: Settings, code: Mapping[str, Bundle]) -> list[str]:
    """Return the code's files, and every string in the settings, since any of them may name a file."""
    sources = [os.path.join(one.root, name) for one in code.values() if one.root for name in one.files]
    return [*map(os.path.expanduser, strings_in(settings.model_dump(mode="json"))), *sources]


def is_among(path: Path, files: Iterable[str]) -> bool:
    """Return whether `path` is one of these files, under any name, or a file that one of them links to."""
    for file in files:
        with suppress(OSError, ValueError):
            if path.samefile(file) or any(map(path.samefile, linked_files(file))):
                return True
    return False


def remember_space(run: Run, space: Path) -> None:
    own.remember(f"space {space.resolve()}", run.location)


def is_space_of(run: Run, path: Path) -> bool:
    """Return whether this user has launched the run from the space file at `path`."""
    return own.is_remembered(f"space {path.resolve()}", run.location)
