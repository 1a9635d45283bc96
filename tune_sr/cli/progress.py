"""Show a running search on the terminal, with progress bars if the terminal is interactive."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from tune_sr.cli.streams import forgiving
from tune_sr.errors import printable


class Terminal:
    def __init__(self) -> None:
        output = forgiving(sys.stdout)
        self._console = Console(file=output, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
        notes = (TextColumn("{task.fields[note]}", markup=False), TimeElapsedColumn())
        live = output.isatty() and self._console.is_interactive
        self._progress = Progress(
            *columns, *notes, console=self._console, transient=True, disable=not live, refresh_per_second=2
        )
        self._bars: dict[int | None, TaskID] = {}  # by trial number; None is the experiment's own

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.stop()

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def experiment_started(self, title: str, trials: int, done: int) -> None:
        self._progress.start()  # only now, since it starts a thread and takes over the output
        self._bars[None] = self._progress.add_task(title, total=trials, completed=done, note="trials")

    def trial_progressed(self, number: int, epochs: int, done: float, note: str) -> None:
        if number not in self._bars:
            self._bars[number] = self._progress.add_task(f"  trial {number}", total=epochs, note="")
        self._progress.update(self._bars[number], completed=done, note=f"epochs  {note}")

    def trial_ended(self, number: int) -> None:
        self._progress.remove_task(self._bars.pop(number))
        self._progress.advance(self._bars[None])

    def experiment_ended(self) -> None:
        while self._bars:
            self._progress.remove_task(self._bars.popitem()[1])
