"""The description that a network gives to the code generators, if it computes only the hit cells."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tune_sr.data.layout import Layout
from tune_sr.data.statistics.calibration import Calibration

SMALLEST_CELL = 1e-30  # A hit cell's size counts as at least this.
ABSENT_LOGIT = -1e4  # It is added to the logit of a fine cell that a short block lacks.
RINGS = "rings"  # This key of `DataSummary.fitted` is present if the columns are the rings of a cylinder.


@dataclass(frozen=True)
class AxisWindow:
    """Along one axis of a layer, the position `p` sees `length` positions from `first(p)` on."""

    times: int
    plus: int
    over: int
    back: int
    length: int
    periodic: bool  # If it is not, the cells beyond the edge are empty.

    def first(self, positions: np.ndarray) -> np.ndarray:
        return (positions * self.times + self.plus) // self.over - self.back


@dataclass(frozen=True)
class NeighbourWindow:
    """The cells of one coarse layer that a hit cell sees."""

    layer: int
    rows: AxisWindow
    columns: AxisWindow


@dataclass(frozen=True, eq=False)
class Splitter:
    """A network that shares out each hit cell of one coarse layer among its fine cells.

    `logits` takes a tensor of (cells, features), and gives a logit for each fine cell, in row-major order.
    In an estimated layer one more output corrects the energy, and a lone fine cell has no logit.
    models/shares/energies.py defines that correction and the cells' sizes. A neighbour's feature is
    sqrt(its size / (its size + own size)). Then come log(own size), the conditions as they are stored,
    and on a cylinder a flag for each ring, which is 1 for the cell's own.
    """

    windows: tuple[NeighbourWindow, ...]
    neighbours: np.ndarray  # Each neighbour has its window, and its row and its column in that window.
    logits: Callable[[Tensor], Tensor]
    # The neighbours of the cell in row r and column c lie at seen_by_row[r] + seen_by_column[c] among the
    # event's cells. A place past the last layer is outside the image.
    seen_by_row: np.ndarray
    seen_by_column: np.ndarray
    inputs: Layout
    layer: int
    block: int  # A coarse cell has this many fine ones.
    across: int  # They lie in this many columns.
    rings: int  # The features end with this many flags.
    absent: list[int]  # A cell of the outermost ring lacks the fine cells at these places of its block.
    calibrations: tuple[Calibration, ...]  # Each coarse layer has one.

    @property
    def calibration(self) -> Calibration:
        return self.calibrations[self.layer]

    @property
    def shape(self) -> tuple[int]:
        """The shape of one cell's features."""
        return (len(self.neighbours) + 1 + self.inputs.of_conditions.size + self.rings,)


@dataclass(frozen=True)
class CellProgram:
    splitters: tuple[Splitter | None, ...]  # Each coarse layer has one, or None if it is copied.
    covered: list[list[int]]  # Each coarse layer fills these fine layers, in the order of its logits.
    fine: Layout
