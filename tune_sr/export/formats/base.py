"""The contract of a format: write the export, and run what was written. `export.checked` compares."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tune_sr.export.graph import Runtime
from tune_sr.export.trained import Trained


@dataclass(frozen=True)
class Written:
    content: bytes
    runtime: Runtime  # made from the content alone


@dataclass(frozen=True)
class Format:
    # Ways to write it, tried in turn until one passes the check. An InputError refuses the model at once.
    writers: tuple[Callable[[Trained], Written], ...]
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
