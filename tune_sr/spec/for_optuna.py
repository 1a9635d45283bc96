"""Convert our distributions to Optuna's, and draw from them with an Optuna trial."""

import math
from typing import Any

from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tune_sr.errors import InputError
from tune_sr.spec import distributions as dist


def optuna_distribution(found: dist.Distribution) -> BaseDistribution:
    """Return Optuna's form of a distribution. A choice is among its options' indices, as in a point."""
    if isinstance(found, dist.Choice):
        return CategoricalDistribution(range(len(found.options)))
    if found.step:
        return IntDistribution(int(found.low), int(found.high), step=found.step)
    return FloatDistribution(found.low, found.high, log=found.log)


def startup_trials(tree: Any) -> int:
    """Return how many trials must end before a sampler learns. Optuna's ten could be a whole round."""
    return max(3, min(10, 2 * len(list(dist.walk(tree)))))


def draw_point(trial: Trial, tree: Any) -> dist.Point:
    """Return the trial's point. It holds only the distributions that its choices make active."""
    point: dist.Point = {}
    dist.resolve(tree, lambda found: point.setdefault(found.name, _draw(trial, found)))
    return point


def _draw(trial: Trial, found: dist.Distribution) -> int | float:
    if isinstance(found, dist.Choice):
        return int(trial.suggest_categorical(found.name, range(len(found.options))))
    if found.step:
        trial.suggest_int(found.name, int(found.low), int(found.high), step=found.step)
    else:
        trial.suggest_float(found.name, found.low, found.high, log=found.log)
    value = float(trial.params[found.name])
    if not math.isclose(value, found.nearest(value)):
        raise InputError(f"draws {value:g} for {found.name}, which is not among its values.")
    return found.nearest(value)
