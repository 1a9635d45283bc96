"""A column holds one quantity for all rows of an event. Columns that are computed alike form a group.

`rows` is () for a quantity of the whole event, (N,) for one of each particle or pixel, and (M, N) for one of
each pair. Vectors run along the last axis, which memory pads to a multiple of 16.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from tune_sr.export.targets.c.network import PANEL, round_up
from tune_sr.graph.nodes import Node

Rows = tuple[int, ...]


class GroupKind(Enum):
    """How a group's columns are made. The comments say what describes one of them."""

    INPUT = auto()  # the input's number
    CONSTANT = auto()  # its values as they lie in memory
    ROWWISE = auto()  # an `RowOperands`, for one operation on each row
    REDUCTION = auto()  # an `RowOperands` with one term, which has a first axis more
    COPY = auto()  # a list of `CopiedPart`; the rest of the column is zero
    CONVOLUTION = auto()  # the unit's number, and the `ColumnView` that each of its weights reads
    LOOKUP = auto()  # the table, the positions, and where each row's part of the table starts
    RANKING = auto()  # the `ColumnView` whose rows are ranked


@dataclass(eq=False)
class ColumnGroup:
    kind: GroupKind
    node: Node
    op: str
    rows: Rows
    terms: int = 0  # A reduction runs over so many.
    members: list[Any] = field(default_factory=list)
    reads: dict["ColumnView", None] = field(default_factory=dict)
    _places: dict[Hashable, int] = field(default_factory=dict)

    @property
    def loops(self) -> Rows:
        """The rows over which the group's step runs."""
        return (self.terms, *self.rows) if self.terms else self.rows

    def add(self, member: Any, reads: Iterable["Value"] = (), key: Hashable = None) -> "ColumnView":
        """Add a column, unless one with the same key is there already."""
        place = self._places.setdefault(len(self.members) if key is None else (key,), len(self.members))
        if place == len(self.members):
            self.members.append(member)
            self.reads |= dict.fromkeys(one for one in reads if isinstance(one, ColumnView))
        return ColumnView(self, place, tuple(range(len(self.rows))))


class ColumnView(NamedTuple):
    """A column as its reader sees it."""

    group: ColumnGroup
    place: int
    axes: tuple[int, ...]  # The column's own axes are these of the reader's. With none, it is one number.
    offset: int = 0  # That number lies so far into the column.

    @property
    def is_whole(self) -> bool:
        return len(self.axes) == len(self.group.rows)


Value = ColumnView | float  # A float is the same constant in all rows.


class RowOperands(NamedTuple):
    values: tuple[Value, ...] | list[Value]
    details: tuple[Any, ...] = ()  # An `affine` has its scale and shift, and a layer or a table its row.


class CopiedPart(NamedTuple):
    source: ColumnView
    targets: np.ndarray  # These offsets into the new column get the values at `sources` in the old one.
    sources: np.ndarray


def floats_in(rows: Rows) -> int:
    """Return the memory that a column takes."""
    return math.prod(rows[:-1]) * round_up(rows[-1], PANEL) if rows else 1


def offsets_in(rows: Rows) -> np.ndarray:
    """Return where each row lies in a column's memory, in the shape of the rows."""
    if not rows:
        return np.zeros((), int)
    return np.arange(floats_in(rows)).reshape(*rows[:-1], -1)[..., : rows[-1]]
