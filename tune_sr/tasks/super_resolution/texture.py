"""The high-level features by which a classifier judges a shower. Only occupied cells are used."""

from collections.abc import Sequence

import numpy as np

from tune_sr.data.layout import Layout

_THRESHOLDS = 5
_BRIGHTEST_CELLS = 3
_MOST_GROUPS = 6  # of adjacent layers, whose features are averaged


def texture(
    layout: Layout, cells: np.ndarray, occupied: np.ndarray, spectrum: np.ndarray, layers: Sequence[int]
) -> np.ndarray:
    """Return (events, features) of these layers. `occupied` holds flat indices, `spectrum` energy edges."""
    sizes, starts, flat = np.array(layout.layers), np.array(layout.layer_starts), cells.reshape(-1)
    event, cell = np.divmod(occupied, cells.shape[1])
    layer = np.searchsorted(starts, cell, side="right") - 1
    rows, columns = sizes[layer].T
    row, column = np.divmod(cell - starts[layer], columns)
    owner, energy = event * len(sizes) + layer, flat[occupied].astype(np.float64)

    def summed(values: np.ndarray) -> np.ndarray:
        return np.bincount(owner, values, len(cells) * len(sizes))

    def beside(step: np.ndarray | int, is_inside: np.ndarray) -> np.ndarray:
        values = flat[occupied + step * is_inside]
        return np.where(is_inside & (values >= np.float32(spectrum[0])), values, 0)

    total, count = summed(energy), summed(np.ones(len(energy))).clip(1)
    share, contacts = energy / total[owner], np.zeros(len(energy))
    features = [np.log1p(total / spectrum[0]), summed(share**2)]
    for threshold in np.geomspace(spectrum[0], spectrum[-1], 2 * _THRESHOLDS)[:_THRESHOLDS]:
        features.append(np.log1p(summed(energy >= np.float32(threshold))))
    features += _brightest(share, owner, len(total))
    for place, length, step in ((row, rows, columns), (column, columns, 1)):
        mean = summed(share * place)
        features.append(np.log1p(np.sqrt(summed(share * (place - mean[owner]) ** 2))))
        before, after = beside(-step, place > 0), beside(step, place < length - 1)
        features.append(summed(share * (np.abs(1 - after / energy) + (before == 0))))  # roughness
        features.append(summed(after > 0) / count)
        contacts += before + after
    features.append(summed(contacts == 0) / count)
    by_layer = np.stack(features, axis=1).reshape(len(cells), len(sizes), len(features))
    groups = np.array_split(np.array(layers), min(len(layers), _MOST_GROUPS))
    return np.hstack([by_layer[:, group].mean(1) for group in groups]).astype(np.float32)


def _brightest(share: np.ndarray, owner: np.ndarray, owners: int) -> list[np.ndarray]:
    """Return the energy fractions of the brightest cells. An owner is one layer of one event."""
    found, left = [], share.copy()
    for _ in range(_BRIGHTEST_CELLS):
        found.append(np.zeros(owners))
        np.maximum.at(found[-1], owner, left)
        tied = np.flatnonzero(left == found[-1][owner])
        left[tied[np.diff(owner[tied], prepend=-1) > 0]] = 0
    return found
