"""How a model that computes lit cells only describes itself to a code generator."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

SMALLEST_CELL = 1e-30  # a lit cell's size counts as at least this


@dataclass(frozen=True)
class Span:
    """What position `p` sees along one axis of a layer: `length` positions, from `first(p)` on."""

    times: int
    plus: int
    over: int
    back: int
    length: int
    periodic: bool  # if not, cells beyond the edge are empty

    def first(self, positions: np.ndarray) -> np.ndarray:
        return (positions * self.times + self.plus) // self.over - self.back


@dataclass(frozen=True)
class Window:
    """The cells of one coarse layer that a lit cell sees."""

    layer: int
    rows: Span
    columns: Span


@dataclass(frozen=True, eq=False)
class Splitter:
    """Shares out each lit cell of one coarse layer among its fine cells.

    `logits` takes a tensor of (cells, features), and gives a logit for each fine cell, in row-major order.
    With sizes as absolute values, a neighbour's feature is sqrt(neighbour / (neighbour + own)). The last
    feature is log(own).
    """

    windows: tuple[Window, ...]
    neighbours: np.ndarray  # for each other feature: its window, and its row and column within that
    logits: Callable[[Tensor], Tensor]
    # The same neighbours as tables. For the cell in row r and column c, seen_by_row[r] + seen_by_column[c]
    # are
    # their places among the event's cells. A place past the last one is outside the image.
    seen_by_row: np.ndarray
    seen_by_column: np.ndarray
    first_cell: int  # of this layer


@dataclass(frozen=True)
class LitProgram:
    splitters: tuple[Splitter | None, ...]  # one for each coarse layer; None copies it
    covered: list[list[int]]  # for each coarse layer, the fine layers that it fills, in the logits' order
