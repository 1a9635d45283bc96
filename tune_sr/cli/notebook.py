"""Show a running search in a notebook, as one output that is updated in place."""

import logging
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from tune_sr.errors import printable

_LINES = 60
_SECONDS = 0.5  # between two updates of the bars


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Notebook:
    is_live = True

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_LINES)
        self._warnings: list[str] = []  # they never scroll away
        self._live_lines: Callable[[], list[str]] = list
        self._handle: Any = None
        self._shown = 0.0
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        """Silence the requests of Ray and Optuna for ipywidgets, which nothing here uses."""
        self._stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message="IProgress not found")
        logger = logging.getLogger("ray.widgets.util")
        self._stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()
        self._live_lines = list
        self._show()

    def say(self, text: str) -> None:
        (self._warnings if text.startswith("Warning") else self._lines).append(text)
        self._show()

    def show(self, lines: Callable[[], list[str]]) -> None:
        self._live_lines = lines
        if time.monotonic() - self._shown > _SECONDS:
            self._show()

    def _show(self) -> None:
        from IPython.display import display

        content = {"text/plain": printable("\n".join([*self._warnings, *self._lines, *self._live_lines()]))}
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)
        self._shown = time.monotonic()
