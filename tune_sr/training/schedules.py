"""Learning-rate schedules."""

import math
from collections.abc import Callable
from functools import partial

from tune_sr.compression.method import Progress
from tune_sr.errors import InputError
from tune_sr.spec.base import is_code
from tune_sr.spec.functions import name_of
from tune_sr.spec.training import Training
from tune_sr.spec.usercode import Code, bound

_PEAK = 0.3  # of one_cycle, as a fraction of the training
_CHECKED_POINTS = 200


def make_schedule(training: Training, code: Code) -> Callable[[Progress], float]:
    """Return the learning rate of a step, as a function of its place in the training."""
    is_own = is_code(name_of(training.schedule))
    factor = _own_factor(training, code) if is_own else partial(_factor, training)

    def learning_rate(progress: Progress) -> float:
        warmed = min(1.0, progress.end / training.warmup) if training.warmup else 1.0
        return training.lr * factor(progress.start) * warmed

    return learning_rate


def check_schedule(training: Training, code: Code) -> None:
    """Refuse a user's schedule that fails, never trains, or would give other rates after a resume."""
    if not is_code(name := name_of(training.schedule)):
        return
    factor, points = _own_factor(training, code), [n / _CHECKED_POINTS for n in range(_CHECKED_POINTS)]
    factors = list(map(factor, points))
    if not any(factors):
        raise InputError(f"training.schedule: {name} is 0 throughout. Its argument rises from 0 to 1.")
    if factors[::-1] != list(map(factor, points[::-1])):
        raise InputError(
            f"training.schedule: {name} gives different factors for the same fraction of the training, so a "
            "trial could not resume. Let it depend on its arguments alone."
        )


def _own_factor(training: Training, code: Code) -> Callable[[float], float]:
    name, function = name_of(training.schedule), bound(training.schedule, code)

    def factor(progress: float) -> float:
        try:
            value = float(function(progress))
        except (TypeError, ValueError, ArithmeticError, LookupError) as error:
            raise InputError(
                f"training.schedule: {name} fails at {progress:g} with {error!r}. It gets the fraction of "
                "the training that is done, and must return a factor on the learning rate."
            ) from error
        if not 0 <= value < math.inf:
            raise InputError(
                f"training.schedule: {name} returns {value:g} at {progress:g}. A factor on the learning rate "
                "must be finite, and 0 or more."
            )
        return value

    return factor


def _factor(training: Training, progress: float) -> float:
    if training.schedule == "constant":
        return 1.0
    if training.schedule == "one_cycle":  # up from 1/25 of the rate, then down to nothing
        if progress < _PEAK:
            return 0.04 + 0.96 * _falling_cosine(1 - progress / _PEAK)
        return _falling_cosine((progress - _PEAK) / (1 - _PEAK))
    after_warmup = max(0.0, progress - training.warmup) / (1 - training.warmup)
    return 1 - after_warmup if training.schedule == "linear" else _falling_cosine(after_warmup)


def _falling_cosine(fraction: float) -> float:
    return (1 + math.cos(math.pi * fraction)) / 2
