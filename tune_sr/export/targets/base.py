"""The two kinds of export target: one writes a file, and the other a folder."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from tune_sr.export.branches import Runtime
from tune_sr.export.trained import Trained


@dataclass(frozen=True)
class Written:
    content: bytes
    runtime: Runtime | None  # It is made from what was written, and from nothing else.
    companions: Mapping[str, bytes] = field(default_factory=dict)  # These files go beside it, by ending.
    why_not_run: str | None = None  # It says what this machine lacks, if there is no runtime.
    usage: str | None = None  # The command prints this line.


@dataclass(frozen=True)
class FileTarget:
    """A target that writes a file. Its writers are tried in turn, until one agrees with the model.

    A writer gets the stem of the file's name, and puts `Trained.description` into the export. It raises
    InputError to refuse the model at once, or UnsupportedError to leave it to the other writers.
    """

    writers: tuple[Callable[[Trained, str], Written], ...]
    holds_graph: bool = True  # It is False for a file of weights alone.
    ending: str | None = None  # A target that --format names states its file's ending here.


@dataclass(frozen=True)
class FolderTarget:
    """A target that writes a project into a folder.

    `write(trained, draft, home, options)` fills a draft of the folder `home`, and returns the lines to print.
    It compares the project with the model itself, and raises SearchError if they differ.
    """

    write: Callable[[Trained, Path, Path, Any], list[str]]
    options: Any  # This dataclass has a field for each of the target's flags, and checks their values.


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep a library's notes off the terminal."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def templates_of(package: str | None) -> jinja2.Environment:
    """Return the templates in the package's folder `templates`."""
    loader = jinja2.PackageLoader(package or "")
    return jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
