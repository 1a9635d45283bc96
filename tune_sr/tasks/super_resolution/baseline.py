"""The baseline: the even split, behind a threshold where the inputs are noisy."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.cache import block_sums
from tune_sr.data.events import Images, flatten
from tune_sr.data.layout import Layout, parents
from tune_sr.data.splits import Split
from tune_sr.data.summary import DataSummary
from tune_sr.models.even_split import even_split
from tune_sr.tasks.super_resolution.details import NOISE_ABOVE, NOISE_BELOW

_EVENTS = 2000
# Sizes are binned by the leading bits of their float32, which gives 32 bins in each octave.
_SHIFT = 18
_BINS = int(np.float32(np.inf).view(np.int32)) >> _SHIFT
_LEAST_NOISE = 1e-3  # of a layer's energy


class EvenSplit(nn.Module):
    """Drops the cells that lie within the run's noise thresholds, and divides the others equally."""

    above: Tensor
    below: Tensor

    def __init__(self, summary: DataSummary) -> None:
        super().__init__()
        self.coarse, self.fine = summary.inputs, summary.targets
        for name, key in (("above", NOISE_ABOVE), ("below", NOISE_BELOW)):
            thresholds = np.array(summary.fitted.get(key, [0] * len(self.coarse.layers)), np.float32)
            self.register_buffer(name, torch.from_numpy(thresholds[_layer_of_cells(self.coarse)]))

    def forward(self, images: Images) -> Images:
        cells = flatten(images).float()
        kept = cells.masked_fill((cells < self.above) & (cells > -self.below), 0)
        return self.fine.shaped(even_split(kept, self.coarse, self.fine))


def noise_thresholds(train: Split, coarse: Layout, fine: Layout) -> dict[str, list[float]]:
    """Fit the thresholds, above and below zero, at which the even split misplaces the least in each layer.

    A layer is noisy if its inputs miss the true energy of the layer, and a cut brings them closer to the
    sums of their fine cells. Other layers get no threshold, and without a noisy layer nothing is returned.
    """
    layers = len(coarse.layers)
    gains, errors = np.zeros((2, layers * 2 * _BINS)), np.zeros((2, layers))
    for bins, gain, error in _gains(train.sample(_EVENTS), coarse, fine):
        for total, own in zip(gains, gain, strict=True):
            np.add.at(total, bins, own)
        errors += error
    # What is gained by dropping the bins before each: (grid, layer, sign, bin).
    by_bin = gains.reshape(2, layers, 2, _BINS)
    on_coarse, on_fine = by_bin.cumsum(3) - by_bin
    missed, energy = errors
    is_noisy = np.minimum(missed, on_coarse.max(2).sum(1)) > _LEAST_NOISE * energy
    if not is_noisy.any():
        return {}
    middle = (on_fine.argmax(2) + _BINS - 1 - on_fine[..., ::-1].argmax(2)) // 2  # of the equally good ones
    best = middle * (on_fine.max(2) > 0) * is_noisy[:, None]
    above, below = (best.T << _SHIFT).astype(np.int32).view(np.float32).tolist()
    return {NOISE_ABOVE: above, NOISE_BELOW: below}


def _gains(sample: Split, coarse: Layout, fine: Layout) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield three arrays for each batch.

    They hold each nonzero input cell's bin; how much error is saved by dropping that cell, on the coarse and
    on the fine grid; and for each layer the error of its total energy, and that energy.
    """
    parent, layer_of, starts = parents(coarse, fine)[0], _layer_of_cells(coarse), coarse.layer_starts[:-1]
    children = np.bincount(parent)
    for positions in sample.chunks(most=32):
        (inputs, targets), weights = sample.hits(positions), sample.weights(positions)
        cells = np.zeros((len(positions), coarse.size))
        cells[inputs.event, inputs.cell] = inputs.value
        sums = block_sums(targets, parent, *cells.shape)
        share = (cells / children)[targets.event, parent[targets.cell]]
        overlap = np.abs(share) + np.abs(targets.value) - np.abs(share - targets.value)
        overlap = block_sums(targets._replace(value=overlap), parent, *cells.shape)
        gains = np.stack([np.abs(cells - sums) - np.abs(sums), np.abs(cells) - overlap])
        sizes = np.abs(inputs.value).astype(np.float32).view(np.int32) >> _SHIFT
        totals = np.abs(np.add.reduceat(np.stack([cells - sums, sums]), starts, axis=2))
        yield (
            (2 * layer_of[inputs.cell] + (inputs.value < 0)) * _BINS + sizes,
            gains[:, inputs.event, inputs.cell] * weights[inputs.event],
            np.abs(weights) @ totals,
        )


def _layer_of_cells(layout: Layout) -> np.ndarray:
    return np.repeat(np.arange(len(layout.layers)), np.diff(layout.layer_starts))
