"""Find where a function of one whole number changes its value, and describe it as a step function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

_ALL_POINTS = 2**16  # A function is evaluated at every point of a range of up to this size.
_POINTS_PER_OCTAVE = 256


@dataclass(frozen=True)
class StepFunction:
    """A function that is `levels[n]` from `breaks[n - 1]` on. All the numbers are whole."""

    breaks: np.ndarray
    levels: np.ndarray

    @classmethod
    def of(cls, function: Callable[[np.ndarray], np.ndarray], low: int, high: int) -> "StepFunction":
        """Describe a function between two bounds.

        A wide range is sampled, and each change is then found by bisection. Where the function is NaN, it
        takes the value of a neighbour.
        """
        points = _sample(low, high)
        values = function(points)
        while True:
            is_same = (values[:-1] == values[1:]) | (np.isnan(values[:-1]) & np.isnan(values[1:]))
            gaps = np.flatnonzero(~is_same & (np.diff(points) > 1))
            if not len(gaps):
                break
            middles = (points[gaps] + points[gaps + 1]) // 2
            points, values = (
                np.insert(points, gaps + 1, middles),
                np.insert(values, gaps + 1, function(middles)),
            )
        points, values = points[~np.isnan(values)], values[~np.isnan(values)].astype(np.int64)
        changes = np.flatnonzero(np.diff(values)) + 1
        return cls(points[changes], np.append(values[:1] if len(values) else 0, values[changes]))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.levels[np.searchsorted(self.breaks, points, side="right")]

    @property
    def is_rising(self) -> bool:
        return bool((np.diff(self.levels) > 0).all())

    def thresholds(self, lowest: int, highest: int, before: int, beyond: int) -> np.ndarray:
        """Return the first point at which a rising function reaches each level above `lowest`."""
        reached = np.searchsorted(self.levels, np.arange(lowest + 1, highest + 1))
        return np.concatenate([[before], self.breaks, [beyond]])[reached]

    def straight_line(self) -> tuple[float, float] | None:
        """Return the shortest slope and an intercept for which this is the line, rounded down and clipped."""
        points = np.concatenate([self.breaks - 1, self.breaks]).astype(float)
        levels = np.concatenate([self.levels[:-1], self.levels[1:]])
        is_above_first, is_below_last = levels > self.levels.min(), levels < self.levels.max()
        is_inside = is_above_first & is_below_last
        if len(np.unique(levels[is_inside])) < 2 or len(np.unique(np.sign(np.diff(self.levels)))) > 1:
            return None
        is_shallow = (np.abs(np.diff(self.levels)) == 1).all()
        x, y = (self.breaks, self.levels[1:]) if is_shallow else (points[is_inside], levels[is_inside])
        for slope, step in _short_numbers_near(float(np.polyfit(x, y, 1)[0])):
            lacking = levels - slope * points
            intercept = np.ceil(lacking[is_above_first].max() / step) * step
            if intercept < lacking[is_below_last].min() + 1:
                return slope, float(intercept)
        return None


def _short_numbers_near(value: float) -> Iterator[tuple[float, float]]:
    """Yield the binary fractions on either side of a value with their steps, the shortest first."""
    for bits in range(1, 23):
        step = 2.0 ** min(0, int(np.frexp(value)[1]) - bits)
        yield from ((float(side(value / step)) * step, step) for side in (np.floor, np.ceil))


def _sample(low: int, high: int) -> np.ndarray:
    if high - low < _ALL_POINTS:
        return np.arange(low, high + 1)
    octaves = max(-low, high).bit_length()
    sizes = np.exp2(np.arange(octaves * _POINTS_PER_OCTAVE) / _POINTS_PER_OCTAVE)
    points = np.concatenate([np.linspace(low, high, _ALL_POINTS // 4), sizes, -sizes, [0]])
    return np.unique(points.round().clip(low, high).astype(np.int64))
