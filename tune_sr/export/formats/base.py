"""The contract of a format: write the export, and run what was written. `export.checked` compares."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from tune_sr.export.graph import Runtime
from tune_sr.export.trained import Trained


@dataclass(frozen=True)
class Written:
    content: bytes
    runtime: Runtime | None  # made from what is written alone
    # Files beside it, by their endings.
    companions: Mapping[str, bytes] = field(default_factory=dict)
    why_not_run: str | None = None  # what this machine lacks, if there is no runtime
    usage: str | None = None  # a line for the user


@dataclass(frozen=True)
class Format:
    # Ways to write it, tried in turn until one passes the check. An InputError refuses the model at once.
    # Each gets the stem of the file's name too, and writes `Trained.description` into the export.
    writers: tuple[Callable[[Trained, str], Written], ...]
    holds_graph: bool = True  # False for weights alone


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep an exporter's notes off the terminal."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
