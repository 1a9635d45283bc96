"""The energy-conserving network: softmax shares of each coarse cell's energy, computed on lit cells only."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.events import Images, flatten
from tune_sr.data.facts import Facts
from tune_sr.data.layout import Layout, blocks
from tune_sr.models.layers import perceptron
from tune_sr.spec.trial import SharesSettings

FLIPS = ((1, 1), (-1, 1), (1, -1), (-1, -1))


def _window(own: int, other: int, radius: int, periodic: bool) -> np.ndarray:
    """For each of `own` positions along an axis, the positions seen in a layer of `other`; −1 is outside.

    A layer that is a whole number of times finer is seen over the same distance, at its full resolution.
    Any other is seen over the same number of cells, around the one that holds this cell's centre.
    """
    here = np.arange(own)[:, None]
    if other % own == 0:
        ratio = other // own
        seen = here * ratio + np.arange(-radius * ratio, (radius + 1) * ratio)
    else:
        seen = (2 * here + 1) * other // (2 * own) + np.arange(-radius, radius + 1)
    return seen % other if periodic else np.where(seen < other, np.maximum(seen, -1), -1)


class Head(nn.Module):
    """The perceptron of one coarse layer, and the tables of what each cell sees and fills.

    The tables have one part for the row and one for the column, whose sum is a position in the flat event.
    That keeps an exported graph small. Positions from `cells` on stand for the zero outside the image.
    """

    seen_by_row: Tensor
    seen_by_column: Tensor
    filled_by_row: Tensor
    filled_by_column: Tensor
    feature_flips: Tensor
    share_flips: Tensor

    def __init__(self, layer: int, settings: SharesSettings, facts: Facts, periodic: Sequence[str]) -> None:
        super().__init__()
        coarse = facts.inputs
        self.start, self.stop = coarse.layer_starts[layer : layer + 2]
        self.cells, self.log_mean, self.log_std = coarse.size, facts.log_mean, facts.log_std
        tables = self._seen(layer, settings, coarse, periodic) | self._filled(layer, coarse, facts.targets)
        for name, table in tables.items():
            kind = torch.int32 if name.startswith("seen") else torch.int64
            self.register_buffer(name, torch.tensor(np.array(table), dtype=kind), persistent=False)
        widths = [self.feature_flips.shape[1], *[settings.width] * settings.depth, self.share_flips.shape[1]]
        self.net = perceptron(widths, settings.activation)

    def _seen(
        self, layer: int, settings: SharesSettings, coarse: Layout, periodic: Sequence[str]
    ) -> dict[str, np.ndarray]:
        layers, starts = coarse.layers, coarse.layer_starts
        by_row, by_column, numbers, count = [], [], [], 0
        for other in range(max(0, layer - settings.reach), min(len(layers), layer + settings.reach + 1)):
            rows = _window(layers[layer][0], layers[other][0], settings.radius, "rows" in periodic)
            columns = _window(layers[layer][1], layers[other][1], settings.radius, "columns" in periodic)
            down, across = rows.shape[1], columns.shape[1]
            by_row.append(
                np.where(rows < 0, self.cells, starts[other] + rows * layers[other][1]).repeat(across, 1)
            )
            by_column.append(np.tile(np.where(columns < 0, self.cells, columns), down))
            numbers.append(count + np.arange(down * across).reshape(down, across))
            if other == layer:
                centre = count + down * across // 2
            count += down * across
        # The cell itself comes last among the features, as its logarithm, and is not looked up.
        order = np.append(np.delete(np.arange(count), centre), centre)
        flips = np.array([np.concatenate([part[::a, ::b].ravel() for part in numbers]) for a, b in FLIPS])
        return {
            "seen_by_row": np.concatenate(by_row, axis=1)[:, order[:-1]],
            "seen_by_column": np.concatenate(by_column, axis=1)[:, order[:-1]],
            "feature_flips": np.argsort(order)[flips[:, order]],
        }

    def _filled(self, layer: int, coarse: Layout, fine: Layout) -> dict[str, np.ndarray]:
        (rows, columns), block = coarse.layers[layer], (blocks(coarse, fine) or [])[layer]
        depth, down, across = block
        start = fine.layer_starts[layer * depth]
        cells = np.arange(rows * columns * math.prod(block)).reshape(depth, rows, down, columns, across)
        places = np.arange(math.prod(block)).reshape(block)
        return {
            "filled_by_row": start + cells[:, :, :, 0].transpose(1, 0, 2, 3).reshape(rows, -1),
            "filled_by_column": np.arange(columns)[:, None] * across,
            "share_flips": np.array([places[:, ::a, ::b].ravel() for a, b in FLIPS]),
        }

    def features(self, sizes: Tensor, event: Tensor, cell: Tensor) -> Tensor:
        """One row for each given cell of this layer. `sizes` comes from `padded_sizes`.

        A neighbour counts by its size relative to the cell's own, so that one pattern serves all energies.
        """
        seen = (self.seen_by_row[:, None] + self.seen_by_column).flatten(0, 1).clamp(max=self.cells)
        base = event * (self.cells + 1)
        flat = sizes.flatten()
        own = flat.index_select(0, base + cell + self.start)[:, None].clamp(min=1e-30)
        where = seen.index_select(0, cell) + base.int()[:, None]
        near = flat.index_select(0, where.flatten()).view_as(where)
        # The offset keeps the root's gradient finite at empty cells.
        relative = 2 * torch.sqrt(near / (near + own) + 1e-12)
        return torch.cat([relative, (own.log() - self.log_mean) / self.log_std - 1], dim=1)

    def filled(self, cell: Tensor) -> Tensor:
        """The fine cells of each given cell, in the order of the shares."""
        return (self.filled_by_row[:, None] + self.filled_by_column).flatten(0, 1).index_select(0, cell)

    def shares(self, features: Tensor, flip: int = 0) -> Tensor:
        """(fine cells, rows): softmax(net(features)) transposed, which is the quicker way round to train.

        A flip reorders the first and last weights, which equals mirroring the image and mirroring it back.
        """
        layers = [layer for layer in self.net if isinstance(layer, nn.Linear)]
        values = features.t()
        for layer in layers:
            weight: Tensor = layer.weight
            bias: Tensor = layer.bias
            if flip and layer is layers[0]:
                weight = weight.index_select(1, self.feature_flips[flip])
            if flip and layer is layers[-1]:
                weight, bias = (part.index_select(0, self.share_flips[flip]) for part in (weight, bias))
            values = torch.addmm(bias[:, None], weight, values)
            if layer is not layers[-1]:
                values = self.net[1](values)
        return values.float().softmax(0)


def padded_sizes(cells: Tensor) -> Tensor:
    """The cells' absolute values, and after each event the zero that stands for the outside."""
    return nn.functional.pad(cells.abs(), (0, 1))


class Shares(nn.Module):
    """A layer that is already fine has no head, and is copied."""

    def __init__(self, settings: SharesSettings, facts: Facts, periodic: Sequence[str]) -> None:
        super().__init__()
        self.coarse, self.fine = facts.inputs, facts.targets
        self.geometry = (settings.radius, settings.reach)
        self.ratios = [math.prod(block) for block in blocks(self.coarse, self.fine) or []]
        self.heads = nn.ModuleDict(
            {
                f"L{n + 1}": Head(n, settings, facts, periodic)
                for n, ratio in enumerate(self.ratios)
                if ratio > 1
            }
        )

    def all_heads(self) -> list[Head]:
        return [head for head in self.heads.values() if isinstance(head, Head)]

    def forward(self, images: Images) -> Images:
        cells = flatten(images).float()
        sizes, places, energies = padded_sizes(cells), [], []
        for head in self.all_heads():
            layer = cells[:, head.start : head.stop].flatten()
            lit = layer.nonzero().flatten()
            event = torch.div(lit, head.stop - head.start, rounding_mode="trunc")
            cell = lit - event * (head.stop - head.start)
            shares = head.net(head.features(sizes, event, cell)).float().softmax(1)
            energies.append((shares * layer.index_select(0, lit)[:, None]).flatten())
            places.append((head.filled(cell) + (event * self.fine.size)[:, None]).flatten())
        starts = self.coarse.layer_starts
        copied = [
            cells[:, start:stop] if ratio == 1 else cells.new_zeros(cells.shape[0], (stop - start) * ratio)
            for start, stop, ratio in zip(starts, starts[1:], self.ratios, strict=False)
        ]
        fine = torch.cat(copied, dim=1).flatten().scatter(0, torch.cat(places), torch.cat(energies))
        return self.fine.shaped(fine.view(cells.shape[0], self.fine.size))
