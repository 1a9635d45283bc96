"""Costs against their limits, and against quality."""

import math
from collections.abc import Callable, Mapping

import numpy as np


def excess(budget: Mapping[str, float], cost: Callable[[str], float]) -> float:
    """The largest ratio of a cost to its limit. A cost that is not known fits no limit."""
    ratios = [cost(name) / limit for name, limit in budget.items()]
    return math.inf if any(map(math.isnan, ratios)) else max(ratios, default=0.0)


def dominators(points: np.ndarray) -> np.ndarray:
    """For each row, how many others are lower in one column and no higher in the rest."""
    return np.array([((points <= row).all(1) & (points < row).any(1)).sum() for row in points], int)
