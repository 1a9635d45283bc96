"""Percentile intervals of the bootstrap."""

import numpy as np


def central(resampled: np.ndarray) -> tuple[float, float]:
    """Return the ends of the central 95% of the finite values."""
    defined = resampled[np.isfinite(resampled)]
    low, high = np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else (np.nan, np.nan)
    return low, high


def interval_columns(name: str, resampled: np.ndarray) -> dict[str, object]:
    return dict(zip((f"{name}_low", f"{name}_high"), central(resampled), strict=True))
