"""Precompute which cells are halved at each level, and where their neighbours are.

A level halves cells along one axis. Levels are counted back from the last, so that all layers reach the fine
grid together, and a cell's neighbours in the next layer are about its own size. An odd length is cut into a
longer and a shorter part. Until a cell is fine, its energy is kept at its anchor: its first fine cell.
"""

import functools
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from tune_sr.data.layout import Layout, blocks
from tune_sr.models.walk_program import NOT_HALVED, AxisTable, Level

LAYERS, ROWS, COLUMNS = range(3)
# By the parities of a cell's layer, row and column: cells that touch are never drawn in the same pass.
_ORDER = (0, 3, 1, 2, 4, 7, 5, 6)
_MOST_LAYER_MARKS = 6
_PLUS = {-2: (-1, 0), -1: (0, -1), 0: (0, 0), 1: (0, 1), 2: (1, 0)}


class Offset(NamedTuple):
    """A position relative to a cell's first half, in units of that half. The second half has `along` 1."""

    along: int
    across: float
    aside: int = 0  # layers

    def mirrored(self, along: bool, across: bool) -> "Offset":
        flipped = 1 - self.along if along else self.along
        return Offset(flipped, -self.across if across else self.across, self.aside)

    def offsets(self, axis: int) -> tuple[int, float, float]:
        """Return the offset in layers, rows and columns. A cut between layers sees eight cells around it."""
        if axis == ROWS:
            return self.aside, self.along, self.across
        if axis == COLUMNS:
            return self.aside, self.across, self.along
        if not self.aside:
            return self.along, *_PLUS[int(self.across)]
        return self.along, np.sign(self.across), np.sign(self.across) * self.aside


# The neighbours that the network sees: those in the cell's own layer, and those in the two adjacent ones.
WINDOW = (
    *(Offset(a, b) for a, b in product(range(-2, 4), range(-2, 3)) if (a, b) not in ((0, 0), (1, 0))),
    *(Offset(along, across, aside) for aside, along, across in product((-1, 1), range(-1, 3), (-0.25, 0.25))),
)
_SECOND = Offset(1, 0)


@dataclass(frozen=True)
class _Grid:
    """The edges of the cells between two levels, in fine cells."""

    layers: np.ndarray
    planes: list[tuple[np.ndarray, np.ndarray]]  # of each fine layer's rows and columns


def _edges(length: int, block: int, halvings_left: int) -> np.ndarray:
    edges = np.append(np.arange(0, length, block), length)
    for _ in range((block - 1).bit_length() - halvings_left):
        edges = np.union1d(edges, (edges[:-1] + edges[1:] + 1) // 2)
    return edges


def _containing(edges: np.ndarray, points: np.ndarray | int) -> np.ndarray:
    return np.searchsorted(edges, points, side="right") - 1


@dataclass(frozen=True)
class SplitsGeometry:
    coarse: Layout
    fine: Layout
    periodic: tuple[str, ...]

    @functools.cached_property
    def blocks(self) -> list[tuple[int, int, int]]:
        return blocks(self.coarse, self.fine) or []

    @property
    def halvings(self) -> list[int]:
        """The number of halvings along each axis, in the layer that needs the most."""
        return [(max(lengths) - 1).bit_length() for lengths in zip(*self.blocks, strict=True)]

    @property
    def is_even(self) -> bool:
        """Whether every halving gives two halves of equal length."""
        lengths = [length for block in self.blocks for length in block]
        return not self.coarse.spans and all(length & (length - 1) == 0 for length in lengths)

    @functools.cached_property
    def coarse_anchors(self) -> np.ndarray:
        return self.anchors(self.grid(self.halvings))

    def grid(self, halvings_left: list[int]) -> _Grid:
        depth, layers = self.blocks[0][LAYERS], self.fine.layers
        planes = []
        for layer, (rows, columns) in enumerate(layers):
            _, down, across = self.blocks[layer // depth]
            row_edges = _edges(rows, down, halvings_left[ROWS])
            planes.append((row_edges, _edges(columns, across, halvings_left[COLUMNS])))
        return _Grid(_edges(len(layers), depth, halvings_left[LAYERS]), planes)

    def anchors(self, grid: _Grid) -> np.ndarray:
        found, starts = [], self.fine.layer_starts
        for layer, plane in enumerate(grid.planes):
            row, column = (edges[_containing(edges, np.arange(edges[-1]))] for edges in plane)
            start = starts[grid.layers[_containing(grid.layers, layer)]]
            found.append((start + row[:, None] * len(column) + column).ravel())
        return np.concatenate(found)


@functools.lru_cache(maxsize=4)
def levels_of(geometry: SplitsGeometry) -> list[Level]:
    left = geometry.halvings
    axes = [axis for count in range(max(left), 0, -1) for axis in range(3) if left[axis] >= count]
    levels = []
    for number, axis in enumerate(axes):
        before = geometry.grid(left)
        left[axis] -= 1
        builder = _LevelBuilder(geometry, axis, before, geometry.grid(left), np.eye(len(axes))[number])
        levels.append(builder.level())
    return levels


@dataclass(frozen=True)
class _LevelBuilder:
    """Computes the tables of one level."""

    geometry: SplitsGeometry
    axis: int
    before: _Grid
    after: _Grid
    level_marks: np.ndarray

    def level(self) -> Level:
        firsts = self.before.layers[:-1]
        halved = [layer for layer in firsts if self._shares(layer, self.axis).min() < 1]
        rows, columns = ([self._lines(layer, axis) for layer in halved] for axis in (ROWS, COLUMNS))
        pairs = zip(rows, columns, strict=True)
        met = {int(a + b) for row, column in pairs for a in set(row.passes) for b in set(column.passes)}
        return Level(
            self._joined(rows, ROWS),
            self._joined(columns, COLUMNS),
            tuple(code for code in _ORDER if code in met),
            self.geometry.anchors(self.after),
        )

    def _shares(self, layer: int, axis: int) -> np.ndarray:
        """Return the fraction of each cell's length that its first half takes."""
        if axis == LAYERS:
            place = _containing(self.before.layers, layer)
            old, new = self.before.layers[place : place + 2], self.after.layers
        else:
            old, new = self.before.planes[layer][axis - 1], self.after.planes[layer][axis - 1]
        return np.diff(new)[_containing(new, old[:-1])] / np.diff(old)

    def _lines(self, layer: int, axis: int) -> AxisTable:
        """Return the table of one layer's rows or columns. Its `slots` number them across all layers."""
        edges, sizes = self.before.planes[layer][axis - 1], self.geometry.fine.layers
        starts, parity = edges[:-1], np.arange(len(edges) - 1) % 2
        is_along = axis == (self.axis or ROWS)
        position, parities = np.zeros((len(starts), 2)), np.zeros((len(starts), 3))
        position[:, int(not is_along)] = (edges[:-1] + edges[1:]) / 2 / edges[-1]
        parities[:, int(not is_along)] = parity
        passes, shares = parity * (2 if axis == ROWS else 1), np.full(len(starts), 0.5)
        layer_marks = np.zeros(min(len(sizes), _MOST_LAYER_MARKS))
        if is_along:  # this axis also carries the values that belong to the whole layer
            parities[:, 2] = _containing(self.before.layers, layer) % 2
            shares[:] = self._shares(layer, self.axis)
            passes = passes + 4 * parities[:, 2] + NOT_HALVED * (shares == 1)
            depth = layer * (len(layer_marks) - 1) / max(1, len(sizes) - 1)
            layer_marks = (1 - np.abs(depth - np.arange(len(layer_marks)))).clip(0)
        shared = np.tile(np.concatenate([layer_marks, self.level_marks * is_along]), (len(starts), 1))
        return AxisTable(
            slots=sum(size[axis - 1] for size in sizes[:layer]) + starts,
            passes=passes.astype(int),
            second=self._addresses(layer, axis, _SECOND),
            window=np.column_stack([self._addresses(layer, axis, place) for place in WINDOW]),
            position=position,
            marks=np.column_stack([shared, parities, *([] if self.geometry.is_even else [2 * shares - 1])]),
        )

    def _addresses(self, layer: int, axis: int, place: Offset) -> np.ndarray:
        """Return what each row, or each column, adds to the anchor of the cell at this place."""
        fine, offsets, after = self.geometry.fine, place.offsets(self.axis), self.after
        starts, own = self.before.planes[layer][axis - 1][:-1], after.planes[layer][axis - 1]
        group = _containing(after.layers, layer) + offsets[LAYERS]
        if not 0 <= group < len(after.layers) - 1:
            return np.full(len(starts), fine.size)
        other_layer, whole = after.layers[group], round(offsets[axis])
        other, wanted = after.planes[other_layer][axis - 1], _containing(own, starts) + whole
        cell = wanted % (len(own) - 1)
        points = own[cell] + (0.5 + offsets[axis] - whole) * np.diff(own)[cell]
        found = other[_containing(other, points * other[-1] / own[-1])]
        if axis == ROWS:
            found = self._layer_starts[other_layer] + found * after.planes[other_layer][1][-1]
        wraps = ("rows", "columns")[axis - 1] in self.geometry.periodic
        return np.where(wraps | (cell == wanted), found, fine.size)

    @functools.cached_property
    def _layer_starts(self) -> list[int]:
        return self.geometry.fine.layer_starts

    def _joined(self, parts: list[AxisTable], axis: int) -> AxisTable:
        """Join the layers' tables. Slot 0 stands for all rows or columns that are not halved."""
        lines, *rest = (np.concatenate(column) for column in zip(*parts, strict=True))
        slots = np.zeros(sum(size[axis - 1] for size in self.geometry.fine.layers), int)
        slots[lines] = 1 + np.arange(len(lines))
        table = AxisTable(slots, *(np.concatenate([np.zeros_like(values[:1]), values]) for values in rest))
        table.passes[0] = NOT_HALVED
        return table
