"""Measure how well a small classifier tells two samples of showers apart.

The classifier is a cross-validated logistic regression. Each event is scored by a fit that has seen neither
of its two showers, nor another entry of its group.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tune_sr.tasks.super_resolution.details import FEWEST_TO_CLASSIFY

_FOLDS = 5
_MOST_FITTED = 10_000  # events
_PENALTY = 1.0  # on the squared weights, for standardised features
_NEWTON_STEPS = 8
_FURTHEST = 4.0  # features are clipped at this many standard deviations
# Each fold's events also train the other folds' classifiers. That doubles the variance that resampling shows.
_WIDER = 2**0.5


@dataclass(frozen=True)
class Contest:
    ranks: np.ndarray | None  # of the scores, as (drawn or true, events); None if no fit was possible
    weights: np.ndarray

    @classmethod
    def between(
        cls,
        drawn: np.ndarray,
        true: np.ndarray,
        weights: np.ndarray | None,
        groups: np.ndarray | None = None,
        energies: int = 0,
    ) -> "Contest":
        """Score two samples of (events, features), whose last `energies` features are the layers' energies.

        Entries with one value in `groups` lie in one fold.
        """
        weights = np.ones(len(true)) if weights is None else weights
        pairs = np.stack([drawn, true])
        if np.count_nonzero(weights > 0) < FEWEST_TO_CLASSIFY or not np.isfinite(pairs).all():
            return cls(None, weights)
        candidates = _feature_sets(pairs, energies)
        folds = _folds(np.arange(len(true)) if groups is None else groups)
        scores = np.empty((2, len(true)))
        for number, held_out in enumerate(folds):
            others, best = folds[:number] + folds[number + 1 :], 0
            if len(candidates) > 1:
                judged, *fitted = folds[number + 1 :] + folds[:number]
                tried = (_scores(pairs, weights, judged, fitted) for pairs in candidates)
                best = int(np.argmax([cls(_ranks(own), weights[judged]).auc() for own in tried]))
            scores[:, held_out] = _scores(candidates[best], weights, held_out, others)
        return cls(_ranks(scores), weights)

    def auc(self, counts: np.ndarray | int = 1) -> float:
        """Return the area under the ROC curve, with each event taken `counts` times. A tie counts half."""
        weights = self.weights * counts
        if self.ranks is None or weights.sum() <= 0:
            return np.nan
        drawn, true = (np.bincount(ranks, weights, self.ranks.size) for ranks in self.ranks)
        return float(np.clip(drawn @ (true.cumsum() - true / 2) / weights.sum() ** 2, 0, 1))

    def resampled(self, draws: Iterable[np.ndarray]) -> np.ndarray:
        values = np.array([self.auc(np.bincount(indices, minlength=len(self.weights))) for indices in draws])
        return (self.auc() + _WIDER * (values - self.auc())).clip(0, 1)


def _feature_sets(pairs: np.ndarray, energies: int) -> list[np.ndarray]:
    """Return the standardised inputs of the regressions that compete in each fold.

    One takes all features and their squares. With few events its many weights would hide a fault in the
    layers' energies, so where those differ between the samples, another takes them alone.
    """
    pairs = (pairs - pairs.mean((0, 1), np.float64)) / pairs.std((0, 1), np.float64).clip(1e-6)
    pairs = pairs.clip(-_FURTHEST, _FURTHEST).astype(np.float32)
    sets, of_layers = [[pairs, (pairs**2 - 1) / 2]], pairs[..., pairs.shape[2] - energies :]
    if not np.allclose(of_layers[0], of_layers[1], atol=1e-3):
        sets.append([of_layers])
    return [np.concatenate([*features, np.ones_like(pairs[..., :1])], axis=2) for features in sets]


def _scores(
    pairs: np.ndarray, weights: np.ndarray, scored: np.ndarray, folds: list[np.ndarray]
) -> np.ndarray:
    """Fit a regression to these folds, and return its scores of other events' two showers."""
    seen = np.concatenate(folds)
    seen = seen[weights[seen] > 0][:_MOST_FITTED]
    fitted = _fit(pairs[:, seen], weights[seen] / weights[seen].mean()) if len(seen) else 0
    return (pairs[:, scored] * fitted).sum(2)


def _ranks(scores: np.ndarray) -> np.ndarray:
    return np.unique(scores.ravel(), return_inverse=True)[1].reshape(scores.shape)


def _folds(groups: np.ndarray) -> list[np.ndarray]:
    """Return the entries of each fold. The groups are dealt out in a fixed random order."""
    distinct, number = np.unique(groups, return_inverse=True)
    place = np.random.RandomState(0).permutation(len(distinct)).argsort()[number]
    order = place.argsort(kind="stable")
    firsts = np.cumsum([len(own) for own in np.array_split(distinct, _FOLDS)])[:-1]
    return np.split(order, np.searchsorted(place[order], firsts))


def _fit(pairs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the regression's coefficients, by Newton's method."""
    signed, weights = np.concatenate([pairs[0], -pairs[1]]).astype(np.float64), np.tile(weights, 2)
    fitted, penalty = np.zeros(signed.shape[1]), _PENALTY * np.eye(signed.shape[1])
    for _ in range(_NEWTON_STEPS):
        wrong = (1 - np.tanh(signed @ fitted / 2)) / 2
        scaled = signed * np.sqrt(weights * wrong * (1 - wrong))[:, None]
        hessian = scaled.T @ scaled + penalty
        step = np.linalg.solve(hessian, (weights * wrong) @ signed - _PENALTY * fitted)
        fitted += step
        if np.abs(step).max() < 1e-2:
            break
    return fitted
