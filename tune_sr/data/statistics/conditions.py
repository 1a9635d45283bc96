"""Measure the range of each condition on the training events, so that a model can scale it."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tune_sr.data.statistics.magnitudes import magnitudes
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.data.storage.cache import Hits

if TYPE_CHECKING:
    from tune_sr.data.splitting.splits import Split

# Keys of `DataSummary.fitted`. With the signed logarithm f(x) = sign(x) log(1 + |x|), a condition x becomes
# (f((x − origin) / size) − low) / span.
SCALE_KEYS = ("condition_origin", "condition_size", "condition_low", "condition_span")
_NARROW = 0.1  # A range under this fraction of the values counts from its own lower end.
_SIZES = np.logspace(0, -8, 17)  # as fractions of the largest value: from nearly linear to logarithmic
_EVEN = np.linspace(0, 1, 101)


def with_condition_scales(summary: DataSummary, train: "Split") -> DataSummary:
    """Add the conditions' scales to the summary, and their magnitudes, by which another unit shows."""
    if not summary.inputs.conditions:
        return summary
    values = np.concatenate([train.conditions(positions) for positions in train.chunks(most=2**16)])
    scales = np.array([_scale(column) for column in values.astype(np.float64).T])
    return replace(
        summary,
        fitted=summary.fitted | dict(zip(SCALE_KEYS, scales.T.tolist(), strict=True)),
        magnitudes=(summary.magnitudes or {}) | magnitudes(Hits.of(values), summary.inputs.of_conditions),
    )


def _scale(column: np.ndarray) -> tuple[float, float, float, float]:
    """Return the scale that spreads the values most evenly, such as a logarithm for an energy."""
    origin = column.min() if np.ptp(column) < _NARROW * np.abs(column).min() else 0.0
    if not np.ptp(column):
        return origin, 1.0, 0.0, 1.0
    sizes = _SIZES * np.abs(column - origin).max()
    scaled = np.quantile(column - origin, _EVEN) / sizes[:, None]
    tried = np.sign(scaled) * np.log1p(np.abs(scaled))
    lows, spans = tried[:, 0], np.ptp(tried, axis=1)
    best = np.square((tried - lows[:, None]) / spans[:, None] - _EVEN).sum(1).round(3).argmin()
    return origin, sizes[best], lows[best], spans[best]
