"""Percentile intervals of the bootstrap."""

import numpy as np

from tune_sr.store.records import Scores


def central(resampled: np.ndarray) -> tuple[float, float]:
    """Return the ends of the central 95% of the finite values."""
    defined = resampled[np.isfinite(resampled)]
    low, high = np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else (np.nan, np.nan)
    return low, high


def interval_columns(name: str, resampled: np.ndarray) -> dict[str, object]:
    return dict(zip((f"{name}_low", f"{name}_high"), central(resampled), strict=True))


def paired_columns(name: str, metric: str, own: Scores, other: Scores) -> dict[str, object]:
    """Return the difference in the search metric on the test events, and its interval on shared resamples."""
    difference = own.test.get(metric, np.nan) - other.test.get(metric, np.nan)
    paired = np.array(own.resampled, float) - np.array(other.resampled, float)
    return {name: difference} | interval_columns(name, paired)
