"""The built-in optimisers for a stack, in which each trial has its own hyperparameters."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tune_sr.compression.stacked.weights import StackedWeights
from tune_sr.compression.weights import matrices
from tune_sr.spec.training import Optimizer
from tune_sr.training.stacks.trial import StackedTrial

_EPSILON = 1e-8  # torch's default for Adam
_CLIP_EPSILON = 1e-6  # that of torch's clip_grad_norm_


class StackedOptimizer:
    """Takes over the trials' optimiser states, and keeps them in the form that torch's optimisers save."""

    def __init__(self, members: Sequence[StackedTrial], weights: StackedWeights) -> None:
        trainings = [member.job.training for member in members]
        settings = [one.optimizer for one in trainings if isinstance(one.optimizer, Optimizer)]
        self._weights, self._name, self._nesterov = weights, settings[0].name, settings[0].nesterov
        self._betas = np.array([[one.momentum for one in settings], [one.beta2 for one in settings]])
        self._decays = np.array([one.weight_decay for one in trainings])
        self._momentum, self._decay = self._columns(self._betas[0]), self._columns(self._decays)
        self._shares = self._columns(1 - self._betas).unbind()  # of a new gradient in Adam's two moments
        self.clips = trainings[0].clip_norm is not None
        self._norms = self._columns(np.array([one.clip_norm or np.inf for one in trainings]))
        penalised = weights.row(dict.fromkeys(matrices(members[0].compressed.model), 1.0), 0)
        penalties = np.array([one.l1 for one in trainings])
        self._penalties = self._columns(penalties) * penalised if penalties.any() else None
        self._take_over(members)

    def _columns(self, values: np.ndarray) -> Tensor:
        """Shape values whose last axis is the trials to broadcast over the weights."""
        return torch.from_numpy(values[..., None]).to(self._weights.values)

    def _take_over(self, members: Sequence[StackedTrial]) -> None:
        weights = self._weights
        states = [member.moments or member.stepper.optimizer.state() for member in members]
        keys = ("momentum_buffer",) if self._name == "sgd" else ("exp_avg", "exp_avg_sq")
        self._moments = [torch.zeros_like(weights.values) for _ in keys]
        self._steps = torch.tensor(float(states[0][0].get("step", 0)))
        count = {} if self._name == "sgd" else {"step": self._steps}
        for row, (member, state) in enumerate(zip(members, states, strict=True)):
            member.moments = [dict(count) for _ in state]
            for key, moments in zip(keys, self._moments, strict=True):
                if key in state[0]:
                    moments[row] = weights.joined(own[key] for own in state)
                for own, part in zip(member.moments, weights.parts(moments[row]).values(), strict=True):
                    own[key] = part

    def factors(self, rates: np.ndarray) -> list[tuple[Tensor, ...]]:
        """Return the arguments of `step` for the next steps, from learning rates of (steps, trials)."""
        counts = float(self._steps) + np.arange(1, len(rates) + 1)[:, None]
        self._steps += len(rates)
        sizes, corrections = rates, np.ones_like(rates)
        if self._name != "sgd":
            corrections = np.sqrt(1 - self._betas[1] ** counts)
            sizes = rates * corrections / (1 - self._betas[0] ** counts)
        columns = map(self._columns, (sizes, 1 - rates * self._decays, _EPSILON * corrections))
        return list(zip(*(column.unbind() for column in columns), strict=True))

    def add_penalty(self) -> None:
        if self._penalties is not None:
            self._weights.grads.addcmul_(self._weights.values.sign(), self._penalties)

    def clip(self) -> None:
        grads = self._weights.grads
        grads.mul_((self._norms / (grads.norm(dim=1, keepdim=True) + _CLIP_EPSILON)).clamp_(max=1))

    def step(self, size: Tensor, shrinkage: Tensor, epsilon: Tensor) -> None:
        values, grads = self._weights.values, self._weights.grads
        if self._name == "adamw":
            values.mul_(shrinkage)
        else:
            grads = grads.addcmul(values, self._decay)
        if self._name == "sgd":
            velocity = self._moments[0].mul_(self._momentum).add_(grads)
            direction = grads.addcmul_(velocity, self._momentum) if self._nesterov else velocity
        else:
            mean, square = self._moments
            mean.lerp_(grads, self._shares[0])
            square.lerp_(grads * grads, self._shares[1])
            direction = mean / square.sqrt().add_(epsilon)
        values.addcmul_(direction, size, value=-1)
