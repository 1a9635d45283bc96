"""Compare costs with a budget, and rank points by Pareto dominance."""

import math
from collections.abc import Callable, Mapping

import numpy as np


def excess(budget: Mapping[str, float], cost: Callable[[str], float]) -> float:
    """Return the largest ratio of a cost to its limit, or infinity if a cost is unknown (NaN)."""
    ratios = [cost(name) / limit for name, limit in budget.items()]
    return math.inf if any(map(math.isnan, ratios)) else max(ratios, default=0.0)


def dominators(points: np.ndarray) -> np.ndarray:
    """Count, for each row, the rows that are lower in one column and no higher in the rest."""
    return np.array([((points <= row).all(1) & (points < row).any(1)).sum() for row in points], int)
