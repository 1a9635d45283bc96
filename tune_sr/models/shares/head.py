"""One coarse layer of `shares`: softmax shares of each cell's energy, computed on hit cells only."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.layers import can_bypass, weight_of
from tune_sr.data.layout import Layout, blocks, fine_widths, parts_per_cell
from tune_sr.data.statistics.calibration import Calibration
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.graph.ops import take
from tune_sr.models.conditions import ScaledConditions
from tune_sr.models.layers import Preparation, perceptron, root
from tune_sr.models.program import ABSENT_LOGIT, RINGS, SMALLEST_CELL, AxisWindow, NeighbourWindow, Splitter
from tune_sr.models.shares import SharesSettings
from tune_sr.models.shares.energies import divided

FLIPS = ((1, 1), (-1, 1), (1, -1), (-1, -1))
_GAIN = 2.0  # The neighbours' features are multiplied by it.


def _axis_window(own: int, other: int, radius: int, periodic: bool) -> AxisWindow:
    """Return what each of `own` positions along an axis sees in a layer of `other` positions.

    A layer that is a whole number of times finer is seen over the same distance, at its full resolution.
    Any other is seen over the same number of cells, around the one that holds this cell's centre.
    """
    length = 2 * radius + 1
    if other % own == 0:
        ratio = other // own
        return AxisWindow(
            times=ratio, plus=0, over=1, back=radius * ratio, length=length * ratio, periodic=periodic
        )
    return AxisWindow(
        times=2 * other, plus=other, over=2 * own, back=radius, length=length, periodic=periodic
    )


def _windows(
    layer: int, settings: SharesSettings, coarse: Layout, periodic: Sequence[str], on_cylinder: bool
) -> list[NeighbourWindow]:
    """Return what a layer's cells see: the layers within reach, in every part of the inputs."""
    layers, depth, windows = coarse.layers, len(coarse.total.layers), []
    for other in [n for n in range(len(layers)) if abs(n % depth - layer % depth) <= settings.reach]:
        # Around a ring that is one cell, a window would only meet the same cells again.
        radius = 0 if on_cylinder and 1 in (layers[layer][0], layers[other][0]) else settings.radius
        rows = _axis_window(layers[layer][0], layers[other][0], radius, "rows" in periodic)
        columns = _axis_window(layers[layer][1], layers[other][1], settings.radius, "columns" in periodic)
        windows.append(NeighbourWindow(other, rows, columns))
    return windows


def _positions(span: AxisWindow, own: int, other: int) -> np.ndarray:
    """Return the positions in a layer of `other` that each of `own` positions sees, with −1 for outside."""
    seen = span.first(np.arange(own)[:, None]) + np.arange(span.length)
    return seen % other if span.periodic else np.where(seen < other, np.maximum(seen, -1), -1)


class SharesHead(Preparation):
    """The perceptron of one coarse layer, and the tables of what each cell sees and fills.

    The tables have one part for the row and one for the column, whose sum is a position in the flat event.
    That keeps an exported graph small. Positions from `cells` on stand for the zero outside the image.
    """

    seen_by_row: Tensor
    seen_by_column: Tensor
    filled_by_row: Tensor
    filled_by_column: Tensor
    neighbours: Tensor  # Each has its window, and its row and its column in that window.
    feature_flips: Tensor
    output_flips: Tensor
    ring_flags: Tensor  # Each cell of the layer has a row of them.
    absent_logits: Tensor | None  # A cell's outputs gain these times its last feature.

    def __init__(
        self,
        layer: int,
        settings: SharesSettings,
        summary: DataSummary,
        periodic: Sequence[str],
        calibration: Calibration,
    ) -> None:
        super().__init__()
        coarse = summary.inputs.image
        self.conditions = ScaledConditions(summary)
        self.start, self.stop = coarse.layer_starts[layer : layer + 2]
        self.cells, self.calibration = coarse.size, calibration
        self.log_mean, self.log_std = calibration.log_mean, calibration.log_std
        self._windows = _windows(layer, settings, coarse, periodic, RINGS in summary.fitted)
        rows, self._columns = coarse.layers[layer]
        # Rings differ in width and in how steeply a shower falls across them, so a cell is told its ring.
        self._rings = self._columns if RINGS in summary.fitted and self._columns > 1 else 0
        self.register_buffer("ring_flags", torch.eye(self._rings).repeat(rows, 1), persistent=False)
        self._across = (blocks(coarse, summary.targets) or [])[layer][2]
        self._width = fine_widths(coarse, summary.targets)[layer]
        tables = self._seen(layer, coarse) | self._filled(layer, coarse, summary.targets)
        for name, table in tables.items():
            kind = torch.int32 if name.startswith("seen") else torch.int64
            self.register_buffer(name, torch.tensor(np.array(table), dtype=kind), persistent=False)
        widths = [self.feature_flips.shape[1], *[settings.width] * settings.depth, self.output_flips.shape[1]]
        self.block = self.filled_by_row.shape[1]  # A coarse cell has this many fine ones.
        self._filled_cells = (self.stop - self.start) * self.block  # This counts every block as whole.
        rest = self._width % self._across
        self._absent = [place for place in range(self.block) if 0 < rest <= place % self._across]
        absent_logits = torch.zeros(widths[-1])
        absent_logits[self._absent] = ABSENT_LOGIT / _GAIN
        self.register_buffer("absent_logits", absent_logits if rest else None, persistent=False)
        self.net = perceptron(widths, settings.activation)

    def _seen(self, layer: int, coarse: Layout) -> dict[str, np.ndarray]:
        layers, starts = coarse.layers, coarse.layer_starts
        by_row, by_column, numbers, neighbours, count = [], [], [], [], 0
        for place, window in enumerate(self._windows):
            other = window.layer
            rows = _positions(window.rows, layers[layer][0], layers[other][0])
            columns = _positions(window.columns, layers[layer][1], layers[other][1])
            down, across = rows.shape[1], columns.shape[1]
            neighbours += [(place, row, column) for row, column in np.ndindex(down, across)]
            by_row.append(
                np.where(rows < 0, self.cells, starts[other] + rows * layers[other][1]).repeat(across, 1)
            )
            by_column.append(np.tile(np.where(columns < 0, self.cells, columns), down))
            numbers.append(count + np.arange(down * across).reshape(down, across))
            if other == layer:
                centre = count + down * across // 2
            count += down * across
        # The cell itself follows its neighbours among the features, as its logarithm, and is not looked up.
        order = np.append(np.delete(np.arange(count), centre), centre)
        flips = np.array([np.concatenate([part[::a, ::b].ravel() for part in numbers]) for a, b in FLIPS])
        unmirrored = np.tile(count + np.arange(self.conditions.count + self._rings), (len(FLIPS), 1))
        return {
            "seen_by_row": np.concatenate(by_row, axis=1)[:, order[:-1]],
            "seen_by_column": np.concatenate(by_column, axis=1)[:, order[:-1]],
            "neighbours": np.array(neighbours)[order[:-1]],
            "feature_flips": np.hstack([np.argsort(order)[flips[:, order]], unmirrored]),
        }

    def _filled(self, layer: int, coarse: Layout, fine: Layout) -> dict[str, np.ndarray]:
        (rows, columns), (depth, down, across) = coarse.layers[layer], (blocks(coarse, fine) or [])[layer]
        block = (parts_per_cell(coarse, fine) * depth, down, across)
        cells = np.arange(rows * columns * math.prod(block)).reshape(-1, rows, down, columns, across)
        places = np.arange(math.prod(block)).reshape(block)
        flips = np.array([places[:, ::a, ::b].ravel() for a, b in FLIPS])
        if self.calibration.is_estimated and places.size > 1:  # One more output corrects the energy.
            flips = np.pad(flips, ((0, 0), (0, 1)), constant_values=places.size)
        return {
            "filled_by_row": cells[:, :, :, 0].transpose(1, 0, 2, 3).reshape(rows, -1),
            "filled_by_column": np.arange(columns)[:, None] * across,
            "output_flips": flips,
        }

    def features(self, sizes: Tensor, conditions: Tensor | None, event: Tensor, cell: Tensor) -> Tensor:
        """Return one row for each given cell of this layer. `sizes` comes from `padded_sizes`.

        A neighbour counts by its size relative to the cell's own, so that one pattern serves all energies.
        """
        seen = (self.seen_by_row[:, None] + self.seen_by_column).flatten(0, 1).clamp(max=self.cells)
        base, flat = event * (self.cells + 1), sizes.flatten()
        own = take(flat, base + cell + self.start).to(self.dtype).clamp(min=SMALLEST_CELL)
        near = take(flat, seen.index_select(0, cell) + base.int()[:, None]).to(self.dtype)
        of_event = None if conditions is None else conditions.index_select(0, event)
        flags = self.ring_flags.index_select(0, cell).to(self.dtype) if self._rings else None
        return self._scaled(root(near / (near + own[:, None])), own.log(), of_event, flags)

    def _scaled(
        self, relative: Tensor, logarithm: Tensor, conditions: Tensor | None, ring_flags: Tensor | None
    ) -> Tensor:
        parts = [_GAIN * relative, ((logarithm - self.log_mean) / self.log_std - 1)[:, None]]
        if conditions is not None:
            parts.append(_GAIN * (2 * self.conditions(conditions) - 1))
        if ring_flags is not None:
            parts.append(_GAIN * ring_flags)
        return torch.cat(parts, dim=1)

    def without_absent(self, outputs: Tensor, features: Tensor, dim: int) -> Tensor:
        """Give no share to the fine cells that a short block lacks. A cell's outputs lie along `dim`."""
        if self.absent_logits is None:
            return outputs
        added = features[:, -1:].float() * self.absent_logits.float()
        return outputs + (added if dim else added.t())

    def splitter(self, inputs: Layout, layer: int, calibrations: tuple[Calibration, ...]) -> Splitter:
        own, count = len(self.neighbours), self.conditions.count

        def logits(features: Tensor) -> Tensor:
            conditions = features[:, own + 1 : own + 1 + count] if count else None
            flags = features[:, own + 1 + count :] if self._rings else None
            return self.net(self._scaled(features[:, :own], features[:, own], conditions, flags))

        return Splitter(
            windows=tuple(self._windows),
            neighbours=self.neighbours.numpy(),
            logits=logits,
            seen_by_row=self.seen_by_row.numpy(),
            seen_by_column=self.seen_by_column.numpy(),
            inputs=inputs,
            layer=layer,
            block=self.block,
            across=self._across,
            rings=self._rings,
            absent=self._absent,
            calibrations=calibrations,
        )

    def forward(self, cells: Tensor, sizes: Tensor, conditions: Tensor | None) -> Tensor:
        """Return the fine cells that this layer covers, part after part, as (events, cells)."""
        count, inputs = self.stop - self.start, cells[:, self.start : self.stop].flatten()
        hit = self.calibration.excess(inputs).nonzero().flatten()
        event = torch.div(hit, count, rounding_mode="trunc")
        cell = hit - event * count
        features = self.features(sizes, conditions, event, cell)
        outputs = self.without_absent(self.net(features).float(), features, dim=1)
        measured = self.calibration.measured(take(inputs, hit))[:, None]
        shares, energies = divided(outputs, measured, self.calibration, dim=1)
        filled = (self.filled_by_row[:, None] + self.filled_by_column).flatten(0, 1)
        places = filled.index_select(0, cell) + (event * self._filled_cells)[:, None]
        values = energies if shares is None else shares * energies
        fine = cells.new_zeros(cells.shape[0] * self._filled_cells).scatter(
            0, places.flatten(), values.flatten()
        )
        if self._absent:
            whole = self._columns * self._across
            return fine.view(cells.shape[0], self._filled_cells // whole, whole)[:, :, : self._width].flatten(
                1
            )
        return fine.view(cells.shape[0], self._filled_cells)

    def flipped(self, flip: int) -> list[Tensor]:
        """Return each layer's weight and bias, reordered as if the image were mirrored there and back."""
        found = []
        for layer in self.net:
            if isinstance(layer, nn.Linear):
                found += [weight_of(layer), layer.bias]
        if flip:
            found[0] = found[0].index_select(1, self.feature_flips[flip])
            found[-2:] = [part.index_select(0, self.output_flips[flip]) for part in found[-2:]]
        return found

    def outputs(self, features: Tensor, flip: int = 0) -> Tensor:
        """Return `net(features)` as (outputs, rows), since a short last axis is slow."""
        if not can_bypass(self.net):
            outputs = self.net(features.index_select(1, self.feature_flips[flip]) if flip else features)
            return outputs.t().index_select(0, self.output_flips[flip]).float()
        *hidden, weight, bias = self.flipped(flip)
        for pair in zip(hidden[::2], hidden[1::2], strict=True):
            features = self.net[1](nn.functional.linear(features, *pair))
        return torch.addmm(bias[:, None], weight, features.t()).float()
