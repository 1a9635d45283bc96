"""The inputs and outputs of a task's drawing code."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.spec.settings import Settings
from tune_sr.store.records import Baseline, Result, Scores
from tune_sr.support.json_values import Json
from tune_sr.support.plot_style import GREY, LINES, MARKERS, Panel

_MOST_ROUNDS = 3  # in one figure
_COLOURS = ("#000000", "#0072b2", "#e69f00")  # they differ in lightness too


def rounds_to_draw(sizes: Sequence[float], featured: int) -> list[int]:
    """Return the dense, the recommended and the smallest round, or a middle one where two coincide."""
    by_size = sorted(range(len(sizes)), key=lambda number: (-sizes[number], number))
    chosen = list(dict.fromkeys([0, featured, by_size[-1], by_size[len(by_size) // 2]]))[:_MOST_ROUNDS]
    return sorted(chosen, key=by_size.index)


def round_style(number: int, place: int, **changes: object) -> Json:
    """Return the line style of a round, given its place in `rounds_to_draw`."""
    return {
        "label": f"round {number}",
        "color": _COLOURS[place],
        "linestyle": LINES[place],
        "marker": MARKERS[place],
    } | changes


@dataclass(frozen=True)
class Series:
    """One model's scores, and the style of its line."""

    scores: Scores
    style: Json
    round: int | None = None  # None for the baseline

    def styled(self, **changes: object) -> Json:
        return self.style | changes

    @property
    def details(self) -> Json:
        return self.scores.details

    @property
    def label(self) -> str:
        return self.style["label"]


@dataclass(frozen=True)
class Outcome:
    """The results of a run that has at least one complete round."""

    settings: Settings
    summary: DataSummary
    rounds: list[Result]
    baseline: Baseline | None
    recommended: int
    pictures: Callable[[int], bytes | None]  # returns the stored pictures of a round

    @property
    def held_out(self) -> str:
        """The name of the split that the details were measured on."""
        return "test" if self.summary.events["test"] else "validation"

    def series(self, *, baseline: bool) -> list[Series]:
        drawn = rounds_to_draw([result.nonzero_weights for result in self.rounds], self.recommended)
        found = [
            Series(self.rounds[number], round_style(number, place), number)
            for place, number in enumerate(drawn)
        ]
        if baseline and self.baseline:
            style = {"label": self.baseline.name, "color": GREY, "linestyle": ":", "marker": "x"}
            found.insert(0, Series(self.baseline, style))
        return found


@dataclass(frozen=True)
class ReportSection:
    title: str
    panels: Iterable[Panel]
    note: str = ""
    table: pd.DataFrame | None = None  # of strings


@dataclass(frozen=True)
class BoardImage:
    tag: str
    pixels: np.ndarray  # (rows, columns, 3) bytes
    description: str
