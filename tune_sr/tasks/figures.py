"""What a task is given to draw, and what it hands back."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tune_sr.data.summary import DataSummary
from tune_sr.spec.settings import Settings
from tune_sr.store.records import Baseline, Result
from tune_sr.support.canvas import GREY, Panel, round_colour
from tune_sr.support.json_values import Json


@dataclass(frozen=True)
class Series:
    """One model's `Scorer.details`, and the style of its line."""

    details: Json
    label: str
    colour: object
    line: str = "-"

    @property
    def style(self) -> Json:
        return {"label": self.label, "color": self.colour, "linestyle": self.line}


@dataclass(frozen=True)
class Outcome:
    """A run with at least one complete round."""

    settings: Settings
    summary: DataSummary
    rounds: list[Result]
    baseline: Baseline | None
    recommended: int
    pictures: bytes | None  # of the recommended round

    @property
    def held_out(self) -> str:
        """The events that the details were measured on."""
        return "test" if self.summary.events["test"] else "validation"

    def series(self, *, baseline: bool) -> list[Series]:
        found = [
            Series(result.details, f"round {number}", round_colour(number, len(self.rounds)))
            for number, result in enumerate(self.rounds)
        ]
        if baseline and self.baseline:
            found.insert(0, Series(self.baseline.details, self.baseline.name, GREY, "--"))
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
