"""Refine a coarse image level by level, and compute the network's input features for each halving.

Training and sampling take the same walk: training is given each halving's outcome, and sampling draws it. A
level first divides its cells evenly, and then decides them in passes, each of which sees the earlier ones.
The C export takes this walk too, so a change here needs one in its templates/halvings.*.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.layout import fine_widths
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.layers import root
from tune_sr.models.splits.levels import WINDOW, SplitsGeometry, levels_of
from tune_sr.models.walk_program import NOT_HALVED, Level

_LEAST_LEAN = 1e-3  # so that rounding cannot decide which way a symmetric window is mirrored
_ABOVE_THE_BRIGHTEST = 3.0  # e-folds: a layer holds more than any cell
OWN_FEATURES = 11  # seven of the cell and its layer, and two each of its position and its mirroring
SIDES = np.sign([(place.along - 0.5, place.across) for place in WINDOW])
# For each way to mirror the window, along the cut or across it, the place that each of its places shows.
MIRRORED = np.array(
    [[WINDOW.index(place.mirrored(*turn)) for place in WINDOW] for turn in product((False, True), repeat=2)]
)


class Halvings(NamedTuple):
    """The halvings of one pass. Their anchors index the flattened cells of all events."""

    level: int
    features: Tensor  # from 0 to 1
    is_turned: Tensor  # whether the features show the second half as the first
    energy: Tensor
    event: Tensor
    first: Tensor
    second: Tensor


Outcome = Callable[[Halvings], tuple[Tensor, Tensor]]  # the energies of the first and of the second halves


class _Buffers(nn.Module):
    """Arrays that move with a model to its device, but are not in its state dict."""

    def __init__(self, **arrays: np.ndarray) -> None:
        super().__init__()
        for name, array in arrays.items():
            kind = torch.float32 if array.dtype.kind == "f" else torch.int32
            self.register_buffer(name, torch.tensor(array, dtype=kind), persistent=False)

    def at(self, name: str, index: Tensor) -> Tensor:
        return self.get_buffer(name).index_select(0, index)


class _LevelTables(nn.Module):
    def __init__(self, level: Level) -> None:
        super().__init__()
        self.rows, self.columns = _Buffers(**level.rows._asdict()), _Buffers(**level.columns._asdict())
        self.passes = level.passes

    def at(self, name: str, row: Tensor, column: Tensor) -> Tensor:
        """Look up a field of `AxisTable` for the cells at these slots."""
        return self.rows.at(name, row) + self.columns.at(name, column)


class _NonzeroCells(NamedTuple):
    anchor: Tensor
    event: Tensor
    row: Tensor  # among the rows of all layers; or its slot
    column: Tensor
    energy: Tensor
    features: Tensor  # of the cell and of its layer

    def only(self, flags: Tensor) -> "_NonzeroCells":
        index = flags.nonzero()[:, 0]
        return _NonzeroCells(*(values.index_select(0, index) for values in self))


class Walk(nn.Module):
    """Holds the energies in one flat tensor. Each event has an extra, empty cell that stands for outside."""

    def __init__(self, geometry: SplitsGeometry, summary: DataSummary) -> None:
        super().__init__()
        self.geometry, self.stride = geometry, geometry.fine.size + 1
        self._faintest = summary.faintest
        self._range = math.log(summary.brightest / summary.faintest) + _ABOVE_THE_BRIGHTEST
        levels = levels_of(geometry)
        self.levels = nn.ModuleList(map(_LevelTables, levels))
        self.features = len(WINDOW) + levels[0].rows.marks.shape[1] + OWN_FEATURES
        sizes = np.array(geometry.fine.layers)
        self.tables = _Buffers(
            starts=np.array(geometry.fine.layer_starts[:-1]),
            widths=sizes[:, 1],
            lines_before=sizes.cumsum(0) - sizes,
            coarse_layer=np.arange(len(sizes)) // geometry.blocks[0][0],
            sides=SIDES,
            turned=MIRRORED,
        )

    @property
    def constants(self) -> dict[str, float]:
        """The numbers that enter the features."""
        logs = {"log_range": self._range, "log_cells": math.log(self.stride)}
        return {"faintest": self._faintest, "least_lean": _LEAST_LEAN} | logs

    def start(self, coarse: Tensor) -> Tensor:
        """Return the initial state for (events, coarse cells), with each energy at its cell's anchor."""
        images, parts = self.geometry.coarse.images(coarse), []
        widths = fine_widths(self.geometry.coarse, self.geometry.fine)
        for image, (depth, down, across), width in zip(images, self.geometry.blocks, widths, strict=True):
            padding = (0, across - 1, 0, 0, 0, down - 1, 0, 0, 0, depth - 1)
            padded = nn.functional.pad(image[:, None, :, None, :, None], padding)
            parts.append((padded.flatten(4)[..., :width] if width % across else padded).flatten(1))
        return torch.cat([*parts, torch.zeros_like(coarse[:, :1])], dim=1)

    def forward(self, start: Tensor, outcome: Outcome) -> Tensor:
        """Return (events, fine cells). This overwrites `start`, whose energies must not be negative."""
        layers = len(self.geometry.coarse.layers)
        state, counts_at_first = start.flatten(), None
        no_sums = start.new_zeros(start.shape[0] * layers, dtype=self.tables.get_buffer("sides").dtype)
        for number, level in enumerate(self.levels):
            assert isinstance(level, _LevelTables)
            cells, counts_at_first = self._nonzero_cells(state, no_sums, counts_at_first)
            cells = cells._replace(
                row=level.rows.at("slots", cells.row), column=level.columns.at("slots", cells.column)
            )
            cells = cells.only(level.at("passes", cells.row, cells.column) < NOT_HALVED)
            halves = cells.energy / 2
            state[torch.cat([cells.anchor, self._second(level, cells)])] = torch.cat([halves, halves])
            passes = level.at("passes", cells.row, cells.column)
            for code in level.passes:
                halvings = self._halvings(number, level, cells.only(passes == code), state)
                state[torch.cat([halvings.first, halvings.second])] = torch.cat(outcome(halvings))
        return state.reshape(-1, self.stride)[:, :-1]

    def _nonzero_cells(
        self, state: Tensor, no_sums: Tensor, counts_at_first: Tensor | None
    ) -> tuple[_NonzeroCells, Tensor]:
        """Return the nonzero cells, and how many of them each event's coarse layers had at the start."""
        tables, anchor = self.tables, state.nonzero()[:, 0]
        event = torch.div(anchor, self.stride, rounding_mode="trunc")
        cell = anchor - event * self.stride
        layer = (cell[:, None] >= tables.get_buffer("starts")).long().sum(1) - 1
        within, width = cell - tables.at("starts", layer), tables.at("widths", layer).long()
        row, before = torch.div(within, width, rounding_mode="trunc"), tables.at("lines_before", layer)

        energy = state.index_select(0, anchor)
        own = energy.to(no_sums.dtype)
        owner = event * len(self.geometry.coarse.layers) + tables.at("coarse_layer", layer)
        counts = no_sums.scatter_add(0, owner, torch.ones_like(own))
        counts_at_first = counts if counts_at_first is None else counts_at_first
        totals, peaks = no_sums.scatter_add(0, owner, own), no_sums.scatter_reduce(0, owner, own, "amax")
        sums = (counts, counts_at_first, totals, peaks)
        count, count_at_first, total, peak = (values.index_select(0, owner) for values in sums)
        features = [
            (own / self._faintest).log() / self._range,
            (self._faintest / own).sqrt(),
            count.log() / math.log(self.stride),
            (total / self._faintest).log() / self._range,
            1 - count_at_first / count,
            (own / total).sqrt(),
            peak / total,
        ]
        rows, columns = before[:, 0] + row, before[:, 1] + within - row * width
        stacked = torch.stack(features, dim=1).clamp(0, 1)
        return _NonzeroCells(anchor, event, rows, columns, energy, stacked), counts_at_first

    def _second(self, level: _LevelTables, cells: _NonzeroCells) -> Tensor:
        return level.at("second", cells.row, cells.column) + cells.event * self.stride

    def _halvings(self, number: int, level: _LevelTables, cells: _NonzeroCells, state: Tensor) -> Halvings:
        """Compute a pass's features. Windows are mirrored to put the brighter sides first, by symmetry."""
        sides, slots = self.tables.get_buffer("sides"), (cells.row, cells.column)
        window = level.at("window", *slots).clamp(max=self.stride - 1) + (cells.event * self.stride)[:, None]
        near = state.index_select(0, window.flatten()).reshape(-1, len(WINDOW)).to(sides.dtype)
        near = root(near / (near + cells.energy[:, None].to(sides.dtype)))
        is_turned = near @ sides > _LEAST_LEAN
        turned = is_turned.to(sides.dtype)
        mirroring = (2 * turned[:, 0] + turned[:, 1]).long()
        near = near.gather(1, self.tables.get_buffer("turned").long().index_select(0, mirroring))
        position = (level.at("position", *slots) - turned).abs()
        features = torch.cat([near, cells.features, position, turned, level.at("marks", *slots)], dim=1)
        second = self._second(level, cells)
        return Halvings(number, features, is_turned[:, 0], cells.energy, cells.event, cells.anchor, second)
