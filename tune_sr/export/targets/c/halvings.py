"""The program that draws a shower as `splits` does: it halves the nonzero cells, level by level.

The network comes from the graph. The walk of `models/splits/walk.py` and the draw of `mixture.py` are written
in templates/halvings.c.jinja, and this module makes their tables.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from tune_sr.data.layout import Layout
from tune_sr.export.targets.c.hit_cells import branch_and_offset
from tune_sr.export.targets.c.literals import ConstantTables, braces, floats
from tune_sr.export.targets.c.network import (
    PANEL,
    PlacedNetwork,
    StatementWriter,
    Workspace,
    place,
    round_up,
    runs,
)
from tune_sr.export.targets.c.stages import CFunction, lower
from tune_sr.export.targets.c.tiles import MOST_IN_TILES, in_tiles
from tune_sr.graph.capture import capture_shapes
from tune_sr.models.walk_program import NOT_HALVED, AxisTable, Level, WalkProgram

_OUTSIDE = -(2**29)  # This offset leads from any cell to a negative place, also if it is added twice.
_CELL_BYTES, _HALVING_BYTES = 12, 48  # The template's two structs take at most so much.


@dataclass(frozen=True)
class _WalkMemory(Workspace):
    """The slots, and the energies and the lists of the walk. They are always on the heap."""

    walk_bytes: int = 0

    @property
    def bytes(self) -> int:
        return super().bytes + self.walk_bytes

    @property
    def on_heap(self) -> bool:
        return True


class _Lines(NamedTuple):
    """The rows, or the columns, of all fine layers. A cell's anchor is the sum of its two lines' parts."""

    layers: np.ndarray
    anchors: np.ndarray
    firsts: np.ndarray  # Each layer has its first line.


def _rows_and_columns(fine: Layout) -> tuple[_Lines, _Lines]:
    sizes, starts = np.array(fine.layers), np.array(fine.layer_starts)
    found = []
    for counts in sizes.T:
        layers, firsts = np.arange(len(sizes)).repeat(counts), counts.cumsum() - counts
        found.append(_Lines(layers, np.arange(len(layers)) - firsts[layers], firsts))
    rows, columns = found
    return rows._replace(anchors=starts[rows.layers] + rows.anchors * sizes[rows.layers, 1]), columns


class _Numbered:
    """Numbers the distinct rows of a table, in the order in which they come."""

    def __init__(self) -> None:
        self.rows: dict[tuple[float, ...], int] = {}

    def __call__(self, table: np.ndarray) -> np.ndarray:
        return np.array([self.rows.setdefault(tuple(row), len(self.rows)) for row in table.tolist()], int)

    def padded(self) -> np.ndarray:
        """Return the rows, each with zeros up to a whole number of vectors."""
        table = np.array(list(self.rows))
        return np.pad(table, ((0, 0), (0, -table.shape[1] % PANEL)))


class _WalkTables:
    """Makes the initialisers of the template's structs `nn_layer`, `nn_level` and `nn_line`."""

    def __init__(self, program: WalkProgram, tables: ConstantTables) -> None:
        self._program, self._tables = program, tables
        self._depth = len(program.fine.layers) // len(program.inputs.layers)
        self.rows, self.columns = _rows_and_columns(program.fine)
        self.windows, self.marks, self.lines = (
            _Numbered(),
            _Numbered(),
            ["{NN_NOT_HALVED, 0, 0, 0, 0, {0, 0}}"],
        )
        self.most_halvings = 0  # in one level
        self.levels = [self._level(level) for level in program.levels]

    def layers(self) -> list[str]:
        coarse, fine = self._program.inputs, self._program.fine
        anchors, starts, found = np.unique(self._program.coarse_anchors), coarse.layer_starts, []
        for number, shape in enumerate(coarse.layers):
            layer = number * self._depth
            start, own = fine.layer_starts[layer], anchors[starts[number] : starts[number + 1]].reshape(shape)
            rows = self.rows.firsts[layer] + (own[:, 0] - start) // fine.layers[layer][1]
            columns = self.columns.firsts[layer] + own[0] - start
            lines = map(self._tables.indices, (rows, columns))
            found.append(
                braces([*branch_and_offset(coarse, starts[number]), own.size, shape[1], start, *lines])
            )
        return found

    def _level(self, level: Level) -> str:
        rows, columns = np.flatnonzero(level.rows.slots), np.flatnonzero(level.columns.slots)
        row_slots, column_slots = level.rows.slots[rows], level.columns.slots[columns]
        # A line that is not halved may have its second half outside the image. That is never looked up.
        second_rows = np.searchsorted(self.rows.anchors, level.rows.second[row_slots], side="right") - 1
        second_layers = np.zeros(len(self.rows.firsts), int)
        is_inside = level.rows.second[row_slots] < self._program.fine.size
        second_layers[self.rows.layers[rows[is_inside]]] = self.rows.layers[second_rows[is_inside]]
        first_columns = self.columns.firsts[second_layers[self.columns.layers[columns]]]
        second_columns = first_columns + level.columns.second[column_slots]

        halved, counts = np.unique(self.rows.layers[rows]), np.zeros(NOT_HALVED, int)
        for layer in halved:
            of_rows = level.rows.passes[row_slots[self.rows.layers[rows] == layer]]
            of_columns = level.columns.passes[column_slots[self.columns.layers[columns] == layer]]
            counts += np.bincount(np.add.outer(of_rows, of_columns).ravel(), minlength=NOT_HALVED)[
                :NOT_HALVED
            ]
        self.most_halvings = max(self.most_halvings, int(counts.sum()))
        layers = np.unique(halved // self._depth)
        lines = [
            self._lines(level.rows, self.rows, rows, second_rows),
            self._lines(level.columns, self.columns, columns, second_columns),
        ]
        lists = [self._tables.indices(values) for values in (*lines, layers, np.array(level.passes))]
        return braces([*lists, len(layers), len(level.passes), braces(counts.cumsum() - counts)])

    def _lines(self, table: AxisTable, axis: _Lines, lines: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """Add these lines, and return the position in `self.lines` of each line of the axis."""
        slots, positions = table.slots[lines], np.zeros(len(table.slots), int)
        positions[lines] = len(self.lines) + np.arange(len(lines))
        # As offsets from the cell's own anchor, most windows are equal, and so they stay in the cache.
        window = table.window[slots]
        offsets = np.where(window < self._program.fine.size, window - axis.anchors[lines, None], _OUTSIDE)
        patterns = self.windows(offsets % 2**32), self.marks(table.marks[slots])
        numbers = np.column_stack([table.passes[slots], *patterns, lines, seconds]).tolist()
        places = zip(numbers, table.position[slots], strict=True)
        self.lines += [braces([*own, braces(floats(position))]) for own, position in places]
        return positions


@dataclass(frozen=True)
class HalvingProgram:
    template = "halvings.c.jinja"

    workspace: Workspace
    constants: dict[str, object]  # Each is defined as NN_NAME, with its name in capitals.
    layers: list[str]
    levels: list[str]
    lines: list[str]
    sides: list[list[int]]  # Each neighbour lies before or behind the cut, and to the left or the right.
    neighbours: list[tuple[int, list[int]]]  # Each one that is read has its slot, and its four mirror images.
    own_features: list[int | None]  # These are the slots of the features that follow the neighbours.
    conditions: list[tuple[int, int, int]]  # Each one that is read has its slot, its branch and its offset.
    statements: list[str]


def _with_quick_silu(network: PlacedNetwork) -> PlacedNetwork:
    def quick(functions: tuple[CFunction, ...]) -> tuple[CFunction, ...]:
        return tuple(
            CFunction("quick_silu") if function.name == "silu" else function for function in functions
        )

    stages = tuple(replace(stage, functions=quick(stage.functions)) for stage in network.stages)
    return replace(network, stages=stages)


def halving_program(program: WalkProgram, tables: ConstantTables) -> HalvingProgram:
    window, inputs = len(program.sides), program.inputs
    first_mark = window + program.own_features
    first_condition = first_mark + program.levels[0].rows.marks.shape[1]
    graph = capture_shapes(program.outputs, [(first_condition + inputs.of_conditions.size,)], torch.float32)
    is_rounded = any(node.op == "quantize" for node in graph.nodes)  # Then last digits count.
    network, walk = place(lower(graph)), _WalkTables(program, tables)
    network = network if is_rounded else _with_quick_silu(network)
    slot_of = dict(zip(network.inputs.tolist(), network.input_slots.tolist(), strict=True))
    windows, marks, layers = walk.windows.padded(), walk.marks.padded(), walk.layers()
    is_mark = (network.inputs >= first_mark) & (network.inputs < first_condition)
    covering = runs(network.inputs[is_mark] - first_mark, network.input_slots[is_mark], marks.shape[1])
    constants: dict[str, object] = {
        "is_rounded": int(is_rounded),
        "cells": program.fine.size,
        "most_halvings": walk.most_halvings,
        "not_halved": NOT_HALVED,
        "window": window,
        "window_room": windows.shape[1],
        "windows": tables.indices(windows),
        "marks_room": marks.shape[1],
        "marks": tables.floats(marks),
        "run_count": len(covering),
        "runs": tables.indices(covering),
        "row_anchors": tables.indices(walk.rows.anchors),
        "column_anchors": tables.indices(walk.columns.anchors),
        "output_slots": tables.indices(network.outputs),
    }
    for name, value in program.constants.items():
        constants[name] = value if isinstance(value, int) else f"((float){floats([value])[0]})"
    lists = (4 + _CELL_BYTES) * (program.fine.size + 4 * len(layers)) + _HALVING_BYTES * walk.most_halvings
    lanes = 4 * PANEL * (2 * windows.shape[1] + marks.shape[1] + PANEL)
    is_small = network.weights <= MOST_IN_TILES
    return HalvingProgram(
        workspace=_WalkMemory(network.slots, walk_bytes=round_up(lists + lanes, 1024)),
        constants=constants,
        layers=layers,
        levels=walk.levels,
        lines=walk.lines,
        sides=program.sides.astype(int).tolist(),
        neighbours=[(slot, program.mirrored[:, n].tolist()) for n, slot in slot_of.items() if n < window],
        own_features=[slot_of.get(feature) for feature in range(window, first_mark)],
        conditions=[
            (slot, *branch_and_offset(inputs, inputs.image.size + feature - first_condition))
            for feature, slot in slot_of.items()
            if feature >= first_condition
        ],
        statements=in_tiles(network, tables) if is_small else StatementWriter(network, tables).for_lanes(),
    )
