"""Estimate which hyperparameters mattered in a round.

The trials are ranked, and their ranks are explained by one hyperparameter after another, for as long as the
next one explains more than chance would. A sampler's later trials are better, and cluster at arbitrary values
of what does not matter, so each hyperparameter is judged beside those that were found before it.
"""

import numpy as np
import pandas as pd

from tune_sr.tasks.metric import Metric

FEWEST_TRIALS = 6
_PERMUTATIONS = 400
_FALSE_ALARMS = 0.1  # the chance that a round in which nothing matters is said to have something that does
_TRIALS_PER_TERM = 8  # beyond a parabola, a number's curve gets a further term for this many trials
_MOST_TERMS = 4


def varied(trials: pd.DataFrame) -> list[str]:
    sections = ("model.", "training.", "quantization.")
    return [name for name in trials if name.startswith(sections) and trials[name].nunique() > 1]


def _terms(values: pd.Series) -> np.ndarray:
    """Return the columns that a hyperparameter's effect is fitted with. They are 0 where it is not active."""
    if values.dtype.kind not in "if":
        return pd.get_dummies(values.map(str)).to_numpy(float)
    places = 2 * values.rank(pct=True).to_numpy() - 1  # so that no scale has to be chosen
    degree = min(_MOST_TERMS, max(2, len(values) // _TRIALS_PER_TERM))
    return (
        np.nan_to_num(np.polynomial.legendre.legvander(places, degree)) * values.notna().to_numpy()[:, None]
    )


def _new_directions(terms: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of what these columns add to the orthonormal `known` ones."""
    directions, sizes, _ = np.linalg.svd(terms - known @ (known.T @ terms), full_matrices=False)
    return directions[:, sizes > 1e-8]


def _excess(residuals: np.ndarray, directions: np.ndarray, freedom: int) -> np.ndarray:
    """Return the share of each residual's variance in these directions, less what chance puts there."""
    share = np.square(residuals @ directions).sum(1) / np.square(residuals).sum(1).clip(min=1e-300)
    by_chance = directions.shape[1] / freedom
    return (share - by_chance) / (1 - by_chance)


def importances(trials: pd.DataFrame, metric: Metric) -> dict[str, float]:
    """Return the share of the variance of the trials' ranks that each searched hyperparameter explains.

    It is 0 for one that cannot be told from chance. Trials that diverged rank last, and those that failed are
    left out. With too few trials there are no values.
    """
    scores = trials[f"val_{metric.name}"].map(metric.score).mask(trials["status"] == "diverged", np.inf)
    scored = trials[scores.notna() & (trials["status"] != "running")]
    if len(scored) < FEWEST_TRIALS:
        return {}
    ranks, generator = scores[scored.index].rank().to_numpy(), np.random.default_rng(0)
    terms = {name: _terms(scored[name]) for name in varied(scored)}
    found, unexplained = dict.fromkeys(terms, 0.0), 1.0
    known = np.full((len(ranks), 1), len(ranks) ** -0.5)
    while True:
        freedom, residual = len(ranks) - known.shape[1], ranks - known @ (known.T @ ranks)
        new = {name: _new_directions(own, known) for name, own in terms.items()}
        new = {name: own for name, own in new.items() if 0 < own.shape[1] < freedom}
        if not new or np.allclose(residual, 0):
            return found
        shuffled = generator.permuted(np.tile(residual, (_PERMUTATIONS, 1)), axis=1)
        residuals = np.vstack([residual, shuffled - shuffled @ known @ known.T])
        shares = np.array([_excess(residuals, own, freedom) for own in new.values()])
        best = shares.max(0)
        if best[0] <= 0 or np.mean(best >= best[0] - 1e-9) > _FALSE_ALARMS:
            return found
        name = list(new)[shares[:, 0].argmax()]
        found[name] = unexplained * float(best[0])
        unexplained -= found[name]
        known = np.hstack([known, new[name]])
