"""Learning-rate schedules."""

import math

from tune_sr.compression.method import Progress
from tune_sr.spec.training import Training

_PEAK = 0.3  # of one_cycle, as a fraction of the training


def learning_rate(training: Training, progress: Progress) -> float:
    warmed = min(1.0, progress.end / training.warmup) if training.warmup else 1.0
    return training.lr * _factor(training, progress.start) * warmed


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
