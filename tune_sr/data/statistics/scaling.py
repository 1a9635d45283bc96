"""Fit the scale on which a built-in network sees an input, so that neither markers nor an offset spoil it."""

from dataclasses import dataclass

import numpy as np

from tune_sr.data.statistics.markers import find_markers

TRANSFORMS = ("log", "sqrt", "linear", "robust")
_LARGE_OFFSET = 100  # standard deviations between zero and the mean
_MARKER_DISTANCE = 2  # standard deviations beyond the last measurement
_REACH = 10  # times the range of the measurements, on a side that has no marker
_LARGEST = 1e37
_ROBUST_UNIT = 0.5  # of the median distance from the median


@dataclass(frozen=True)
class Scale:
    """A network sees (clamp(transform(value - origin), low, high) - mean) / spread.

    Every number is fitted without the markers. The clamp puts them just beyond the measurements, where a
    network can tell them from those. It also bounds the effect of a marker that training has never seen.
    """

    origin: float  # the median for `robust`; else zero, unless the values lie close together and far from it
    size: float  # the unit of the logarithm of `log` and `robust`; else 1
    signed: bool  # whether a value can lie below the origin
    low: float
    high: float
    mean: float
    spread: float


def transformed(values: np.ndarray, transform: str, size: float) -> np.ndarray:
    """Compress the range of the values, and keep their signs."""
    if transform == "linear":
        return values
    return np.copysign(
        np.sqrt(np.abs(values)) if transform == "sqrt" else np.log1p(np.abs(values) / size), values
    )


def fit_scale(distinct: np.ndarray, counts: np.ndarray, transform: str) -> Scale:
    """Fit the scale of the sorted distinct values of an input, which occur `counts` times."""
    is_marker = find_markers(distinct, counts)
    values, counts = distinct[~is_marker].astype(np.float64), counts[~is_marker]
    origin = float(np.float32(_origin(values, counts, transform)))
    values -= origin
    nonzero = values != 0
    size = _size(np.abs(values[nonzero]), counts[nonzero], transform)
    compressed = transformed(values, transform, size)
    mean, spread = mean_and_spread(compressed, counts)
    spread = spread if spread > 1e-30 else 1.0
    reach = _REACH * (values[-1] - values[0] or 1.0)
    beside_markers = compressed[[0, -1]] + np.array([-1, 1]) * _MARKER_DISTANCE * spread
    far_out = transformed(values[[0, -1]] + np.array([-1, 1]) * reach, transform, size)
    low, high = np.where(is_marker[[0, -1]], beside_markers, far_out).clip(-_LARGEST, _LARGEST).tolist()
    return Scale(origin, size, bool(distinct[0] < origin), low, high, mean, spread)


def _origin(values: np.ndarray, counts: np.ndarray, transform: str) -> float:
    if transform == "robust":
        return _median(values, counts)
    mean, spread = mean_and_spread(values, counts)
    return mean if abs(mean) > _LARGE_OFFSET * spread else 0.0


def _size(distances: np.ndarray, counts: np.ndarray, transform: str) -> float:
    """Return the logarithm's unit, given the values' nonzero distances from the origin."""
    if transform not in ("log", "robust") or not len(distances):
        return 1.0
    if transform == "robust":
        size = _ROBUST_UNIT * _median(distances, counts)
    else:
        size = np.exp(mean_and_spread(np.log(distances), counts)[0])
    return float(np.clip(size, 1e-30, 1e30))


def _median(values: np.ndarray, counts: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=counts, method="inverted_cdf"))


def mean_and_spread(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation of values that occur `counts` times."""
    total = counts.sum()
    mean = (values * counts).sum() / total
    return float(mean), float(np.sqrt((np.square(values - mean) * counts).sum() / total))
