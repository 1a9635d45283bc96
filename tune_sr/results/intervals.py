"""Percentile intervals of the bootstrap."""

import numpy as np


def central(resampled: np.ndarray) -> tuple[float, float]:
    """The central 95% of the values that are defined."""
    defined = resampled[np.isfinite(resampled)]
    low, high = np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else (np.nan, np.nan)
    return low, high


def interval_columns(name: str, resampled: np.ndarray) -> dict[str, object]:
    return dict(zip((f"{name}_low", f"{name}_high"), central(resampled), strict=True))
