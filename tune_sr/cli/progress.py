"""Show a running search on the terminal, with lines that are redrawn if the terminal is interactive."""

import sys
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tune_sr.cli.streams import forgiving
from tune_sr.errors import printable


class Terminal:
    def __init__(self) -> None:
        output = forgiving(sys.stdout)
        self._console = Console(file=output, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.is_live = output.isatty() and self._console.is_interactive
        self._lines: Callable[[], list[str]] = list
        self._live = Live(
            console=self._console, transient=True, refresh_per_second=2, get_renderable=self._text
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def show(self, lines: Callable[[], list[str]]) -> None:
        self._lines = lines
        if self.is_live:
            self._live.start()  # only now, since it starts a thread and takes over the output

    def _text(self) -> Text:
        """Return the lines cut to the terminal's width, since a line that wraps could not be erased."""
        return Text("\n".join(printable(line)[: self._console.width - 1] for line in self._lines()))
