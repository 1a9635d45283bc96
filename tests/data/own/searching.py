"""A user's samplers, schedules and losses with arguments."""

import itertools
import random

import optuna
import torch
from torch import nn

CALLS = itertools.count(1)


class Annealing(optuna.samplers.BaseSampler):
    """Keeps its state in itself, as the sampler in Optuna's tutorial does."""

    def __init__(self, seed, reach=0.5):
        self.generator, self.reach, self.best = random.Random(seed), reach, (float("inf"), {})

    def infer_relative_search_space(self, study, trial):
        return {}

    def sample_relative(self, study, trial, search_space):
        return {}

    def sample_independent(self, study, trial, name, distribution):
        low, high = distribution.low, distribution.high
        centre = self.best[1].get(name, (low + high) / 2)
        return centre + self.reach * (self.generator.uniform(low, high) - centre)

    def after_trial(self, study, trial, state, values):
        self.reach *= 0.9
        if values and values[0] < self.best[0]:
            self.best = values[0], trial.params


class Wide(optuna.samplers.RandomSampler):
    def sample_independent(self, study, trial, name, distribution):
        return 7.0


class Late(optuna.samplers.RandomSampler):
    def sample_relative(self, study, trial, search_space):
        if trial.number > 4:
            import no_such_package  # noqa: F401
        return {}


class Passing(optuna.samplers.TPESampler):
    def __init__(self, **arguments):
        super().__init__(**arguments)


def unseeded():
    return optuna.samplers.RandomSampler()


def halving(fraction, steps=2):
    return 0.5 ** int(fraction * steps)


def falling_below_zero(fraction):
    return 0.5 - fraction


def counting(fraction):
    return 1 / next(CALLS)


def scaled(output, target, scale, reduction="mean"):
    return scale * nn.functional.cross_entropy(output, target, reduction=reduction)


class Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift
        self.register_buffer("again", torch.tensor(float(shift)))
        self.learned = nn.Parameter(torch.zeros(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output, target) + self.shift + self.again + (self.learned - 9) ** 2
