"""Whether an image shows the peaks that the truth has. docs/comparing.md defines them."""

from collections.abc import Sequence
from itertools import product

import numpy as np

_FAINTEST = 0.2  # of an event's highest peak
_AROUND = [shift for shift in product((-1, 0, 1), repeat=2) if any(shift)]


def projected(layers: Sequence[np.ndarray]) -> np.ndarray:
    """The sum of these layers of (events, rows, columns), each spread over the finest grid among them."""
    rows, columns = (max(layer.shape[axis] for layer in layers) for axis in (1, 2))
    total = np.zeros((len(layers[0]), rows, columns), np.float32)
    for layer in layers:
        if layer.shape[1:] != (rows, columns):
            down, across = (
                np.arange(fine) * own // fine
                for fine, own in zip((rows, columns), layer.shape[1:], strict=True)
            )
            layer = layer[:, down][:, :, across] * np.float32(layer[0].size / (rows * columns))
        total += layer
    return total


def _peaks(images: np.ndarray, periodic: Sequence[str]) -> list[np.ndarray]:
    """Each event's, as rows of (row, column), the highest first.

    Of equal neighbours, the first is the peak.
    """
    highest = images.max((1, 2), keepdims=True)
    event, row, column = ((images >= _FAINTEST * highest) & (images > 0)).nonzero()
    height, is_peak = images[event, row, column], np.ones(len(event), bool)
    for shift in _AROUND:
        places, inside = [], np.ones(len(event), bool)
        for place, step, length, axis in zip(
            (row, column), shift, images.shape[1:], ("rows", "columns"), strict=True
        ):
            places.append((place + step) % length)
            inside &= (axis in periodic and length > 2) | (places[-1] == place + step)
        other = images[event, *places]
        is_peak &= ~inside | (height > other if shift < (0, 0) else height >= other)
    order = np.lexsort((-height[is_peak], event[is_peak]))
    found = np.column_stack([row, column])[is_peak][order]
    return np.split(found, np.cumsum(np.bincount(event[is_peak], minlength=len(images)))[:-1])


def compare_peaks(
    model: np.ndarray, truth: np.ndarray, periodic: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """For each event, the distance of its two highest true peaks in cells, and whether the model has its
    peaks.

    The distance is NaN where the truth has fewer than two.
    """
    lengths = np.array(
        [
            length if axis in periodic else np.inf
            for length, axis in zip(truth.shape[1:], ("rows", "columns"), strict=True)
        ]
    )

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
