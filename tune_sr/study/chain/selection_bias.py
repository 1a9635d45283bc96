"""Estimate how much luck flatters the validation score of the best of many trials (the winner's curse).

A trial's validation score is its true quality plus noise, and the winner tends to be a trial whose noise was
kind. That makes the dense round look better than a later round that was chosen from fewer trials.
"""

from collections.abc import Sequence

import numpy as np

FEW_TRIALS = 8  # the winner of so few gains less than the noise of one comparison, which is left alone
_DRAWS = 2000


def winners_luck(scores: Sequence[float], noise: float) -> float:
    """Return the mean noise in the best trial's favour, by a parametric bootstrap. Lower scores are better.

    It is near zero if one trial leads by much more than the noise. Since the recorded scores hold noise
    themselves, they seem further apart than they are, so for equally good trials it is 30% too low.
    """
    draws = noise * np.random.default_rng(0).standard_normal((_DRAWS // 2, len(scores)))
    draws = np.concatenate([draws, -draws])  # their mean is zero, so a lone trial has no luck
    winners = (np.sort(scores) + draws).argmin(1)
    return -float(draws[np.arange(_DRAWS), winners].mean())


def selection_bias(dense: Sequence[float], later: Sequence[float], differences: np.ndarray) -> float:
    """Return how much more luck the dense round's winner has had than a later round's, and at least zero.

    `dense` and `later` are the scores of the rounds' trials. `differences` are the two winners' paired
    differences on bootstrap resamples of the validation events. Only the noise that the winners do not share
    matters, since luck that the later one inherits with its weights flatters both alike.
    """
    differences = differences[np.isfinite(differences)]
    noise = float(differences.std()) / np.sqrt(2) if len(differences) else 0.0
    return max(0.0, winners_luck(dense, noise) - winners_luck(later, noise))
