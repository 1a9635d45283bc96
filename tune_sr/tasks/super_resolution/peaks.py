"""Check whether a predicted image has the same peaks as the true one. docs/comparing.md defines a peak."""

from collections.abc import Sequence
from itertools import product

import numpy as np

_FAINTEST = 0.2  # of an event's highest peak
_AROUND = [shift for shift in product((-1, 0, 1), repeat=2) if any(shift)]


def projected(layers: Sequence[np.ndarray]) -> np.ndarray:
    """Sum layers of (events, rows, columns), after spreading each over the finest grid among them."""
    rows, columns = (max(layer.shape[axis] for layer in layers) for axis in (1, 2))
    total = np.zeros((len(layers[0]), rows, columns), np.float32)
    for layer in layers:
        if layer.shape[1:] != (rows, columns):
            down = np.arange(rows) * layer.shape[1] // rows
            across = np.arange(columns) * layer.shape[2] // columns
            layer = layer[:, down][:, :, across] * np.float32(layer[0].size / (rows * columns))
        total += layer
    return total


def _peaks(images: np.ndarray, periodic: Sequence[str]) -> list[np.ndarray]:
    """Return each event's peaks as rows of (row, column), the highest first.

    Adjacent equal cells form one peak at their centre, unless any of them has a higher neighbour.
    """
    is_bright = (images >= _FAINTEST * images.max((1, 2), keepdims=True)) & (images > 0)
    cells = np.flatnonzero(is_bright)
    event, *places = np.unravel_index(cells, images.shape)
    height, lengths = images.reshape(-1)[cells], np.array(images.shape[1:])
    place, wraps = np.column_stack(places), np.array([axis in periodic for axis in ("rows", "columns")])
    is_below, ties = np.zeros(len(cells), bool), []
    for shift in _AROUND:
        beside = np.where(wraps, (place + shift) % lengths, (place + shift).clip(0, lengths - 1))
        other = np.ravel_multi_index((event, *beside.T), images.shape)
        is_below |= images.reshape(-1)[other] > height
        tied = np.flatnonzero(images.reshape(-1)[other] == height)
        ties.append((tied, np.searchsorted(cells, other[tied])))
    first = _first_linked(len(cells), *np.hstack(ties))
    peaks = np.flatnonzero((first == np.arange(len(cells))) & ~np.isin(first, first[is_below]))
    peaks = peaks[np.lexsort((-height[peaks], event[peaks]))]
    offsets = place - place[first]
    offsets = np.where(wraps, (offsets + lengths // 2) % lengths - lengths // 2, offsets)
    middles = np.column_stack([np.bincount(first, own)[peaks] for own in offsets.T])
    found = (place[peaks] + middles / np.bincount(first)[peaks, None]) % lengths
    return np.split(found, np.cumsum(np.bincount(event[peaks], minlength=len(images)))[:-1])


def _first_linked(count: int, cell: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the lowest index in each cell's connected component. The links must go both ways."""
    first = np.arange(count)
    while (first[cell] != first[other]).any():
        np.minimum.at(first, cell, first[other])
        first = first[first]
    return first


def compare_peaks(
    model: np.ndarray, truth: np.ndarray, periodic: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance of each event's two highest true peaks, and whether the model has all its peaks.

    The distance is in cells, and is NaN where the truth has fewer than two peaks.
    """
    lengths = np.where([axis in periodic for axis in ("rows", "columns")], truth.shape[1:], np.inf)

    def apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        gaps = np.abs(first[:, None] - second)
        return np.minimum(gaps, lengths - gaps)

    distance, is_found = np.full(len(truth), np.nan), np.zeros(len(truth), bool)
    for event, (own, true) in enumerate(zip(_peaks(model, periodic), _peaks(truth, periodic), strict=True)):
        if len(true) > 1:
            distance[event] = np.hypot(*apart(true[:1], true[1:2])[0, 0])
            is_near = apart(own, true).max(2) <= 1 if len(own) == len(true) else None
            is_found[event] = is_near is not None and is_near.any(0).all() and is_near.any(1).all()
    return distance, is_found
