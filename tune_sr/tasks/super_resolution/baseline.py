"""The baseline: split each coarse cell evenly, after a calibration and a noise threshold where needed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.layout import Layout, parents
from tune_sr.data.loading.events import Images, flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.calibration import Calibration, calibrations_of
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.data.storage.cache import block_sums
from tune_sr.models.even_split import even_split
from tune_sr.tasks.super_resolution.details import NOISE_ABOVE, NOISE_BELOW

_EVENTS = 2000
# Sizes are binned by the leading bits of their float32, which gives 32 bins in each octave.
_SHIFT = 18
_BINS = int(np.float32(np.inf).view(np.int32)) >> _SHIFT
_FACTORS = np.append(0, np.geomspace(2**-4, 2**10, 14 * 32 + 1))  # on a layer's mean absolute noise
_LEAST_NOISE = 1e-3  # of a layer's energy


class EvenSplit(nn.Module):
    """Calibrates the cells, drops those within the run's noise thresholds, and divides the others equally."""

    above: Tensor
    below: Tensor

    def __init__(self, summary: DataSummary) -> None:
        super().__init__()
        self.coarse, self.fine = summary.inputs.image, summary.targets
        self._calibrations = calibrations_of(summary)
        for name, key in (("above", NOISE_ABOVE), ("below", NOISE_BELOW)):
            thresholds = np.array(summary.fitted.get(key, [0] * len(self.coarse.layers)), np.float32)
            self.register_buffer(name, torch.from_numpy(self.coarse.of_each_cell(thresholds)))

    def forward(self, images: Images) -> Images:
        cells = torch.cat(_measured(flatten(images).float(), self.coarse, self._calibrations), dim=1)
        kept = cells.masked_fill((cells < self.above) & (cells > -self.below), 0)
        return self.fine.shaped(even_split(kept, self.coarse, self.fine))


def _measured(inputs: Any, coarse: Layout, calibrations: Sequence[Calibration]) -> list[Any]:
    """Return each layer's measured energies as (events, cells), from an array or a tensor of inputs."""
    starts = coarse.layer_starts
    return [one.measured(inputs[:, starts[n] : starts[n + 1]]) for n, one in enumerate(calibrations)]


def noise_thresholds(
    train: Split, coarse: Layout, fine: Layout, calibrations: Sequence[Calibration]
) -> dict[str, list[float]]:
    """Return each layer's noise thresholds, fitted so that the even split misplaces the least energy.

    The cut is a multiple of each layer's noise, with one factor above zero and one below. A layer is noisy if
    its inputs miss its true energy, and a cut brings them closer to the sums of their fine cells. Without a
    noisy layer, nothing is returned.
    """
    layers = len(coarse.layers)
    gains, sums = np.zeros((2, layers * 2 * _BINS)), np.zeros((4, layers))
    for bins, own_gains, own_sums in _gains(train.sample(_EVENTS), coarse, fine, calibrations):
        for total, own in zip(gains, own_gains, strict=True):
            np.add.at(total, bins, own)
        sums += own_sums
    by_bin = gains.reshape(2, layers, 2, _BINS)  # grid, layer, sign, size
    on_coarse, on_fine = by_bin.cumsum(3) - by_bin  # the gain from dropping all smaller values
    missed, energy, residual, cells = sums
    is_noisy = np.minimum(missed, on_coarse.max(2).sum(1)) > _LEAST_NOISE * energy
    if not is_noisy.any():
        return {}
    noise = np.divide(residual, cells, out=np.zeros(layers), where=is_noisy)
    tried = _bin(np.outer(noise, _FACTORS))
    found = {}
    for sign, key in enumerate((NOISE_ABOVE, NOISE_BELOW)):
        gain = np.take_along_axis(on_fine[:, sign], tried, axis=1).sum(0)
        best = np.flatnonzero(gain == gain.max())
        found[key] = (tried[:, best[len(best) // 2]] << _SHIFT).view(np.float32).tolist()
    return found


def _bin(sizes: np.ndarray) -> np.ndarray:
    return np.minimum(sizes, np.finfo(np.float32).max).astype(np.float32).view(np.int32) >> _SHIFT


def _gains(
    sample: Split, coarse: Layout, fine: Layout, calibrations: Sequence[Calibration]
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield three arrays for each batch.

    They hold each input cell's bin; how much error is saved by dropping that cell, on the coarse and
    on the fine grid; and four sums for each layer: the error of its energy, that energy, the errors of its
    nonzero input cells, and their number.
    """
    parent, starts = parents(coarse, fine)[0], coarse.layer_starts[:-1]
    children, layer_of = np.bincount(parent), coarse.of_each_cell(np.arange(len(starts)))
    for positions in sample.chunks(most=32):
        (inputs, targets), weights = sample.cells_and_hits(positions), sample.weights(positions)
        cells = np.hstack(_measured(inputs, coarse, calibrations))
        sums = block_sums(targets, parent, *cells.shape).astype(np.float32)
        share = cells[targets.event, parent[targets.cell]] / children[parent[targets.cell]]
        overlap = np.abs(share) + np.abs(targets.value) - np.abs(share - targets.value)
        overlap = block_sums(targets._replace(value=overlap), parent, *cells.shape)
        errors, sizes = np.abs(cells - sums), np.abs(cells)
        terms = (cells - sums, sums, errors * (cells != 0), cells != 0)
        yield (
            ((2 * layer_of + (cells < 0)) * _BINS + _bin(sizes)).ravel(),
            (np.stack([errors - np.abs(sums), sizes - overlap]) * weights[:, None]).reshape(2, -1),
            np.abs(weights) @ np.abs([np.add.reduceat(one, starts, axis=1, dtype=float) for one in terms]),
        )
