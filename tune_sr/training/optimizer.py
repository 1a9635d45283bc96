"""Adam, AdamW and SGD, and the learning-rate schedules.

The steps are torch's own fused kernels. They are called directly because making any `torch.optim` class
imports `torch._dynamo`, which costs every worker of every round two seconds. A test compares the two.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tune_sr.spec.trial import Training


def rate(training: Training, progress: float, step: float) -> float:
    """The learning rate of the step that starts at `progress` and is `step` long, as fractions of the run."""
    if training.schedule == "one_cycle":  # up from 1/25 over the first 30%, then down to nothing
        rising = progress < 0.3
        bend = (1 + math.cos(math.pi * (1 - progress / 0.3 if rising else (progress - 0.3) / 0.7))) / 2
        factor = 0.04 + 0.96 * bend if rising else bend
    else:
        after = max(0.0, progress - training.warmup) / (1 - training.warmup)
        factor = {"constant": 1.0, "linear": 1 - after, "cosine": (1 + math.cos(math.pi * after)) / 2}[
            training.schedule
        ]
    warmed = min(1.0, (progress + step) / training.warmup) if training.warmup else 1.0
    return training.lr * factor * warmed


class FusedOptimizer:
    def __init__(self, parameters: Iterable[Tensor], training: Training) -> None:
        self._training = training
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.param_groups = [{"params": self._parameters}]  # what torch's GradScaler reads
        self.lr = training.lr
        moments = ("first",) if training.optimizer.name == "sgd" else ("first", "second")
        self._state = {name: [torch.zeros_like(p) for p in self._parameters] for name in moments}
        self._state["steps"] = [torch.zeros((), device=p.device) for p in self._parameters]

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        active = [n for n, parameter in enumerate(self._parameters) if parameter.grad is not None]
        if not active:
            return
        state = {name: [tensors[n] for n in active] for name, tensors in self._state.items()}
        weights = [self._parameters[n] for n in active]
        gradients = [weight.grad.to_dense() for weight in weights if weight.grad is not None]
        optimizer = self._training.optimizer
        shared: dict[str, Any] = {
            "lr": self.lr,
            "weight_decay": self._training.weight_decay,
            "maximize": False,
        }
        if optimizer.name == "sgd":
            moments = state["first"] if optimizer.momentum else []
            shared |= {"momentum": optimizer.momentum, "nesterov": optimizer.nesterov}
            torch._fused_sgd_(weights, gradients, moments, dampening=0.0, is_first_step=False, **shared)
        else:
            torch._foreach_add_(state["steps"], 1)
            shared |= {"beta1": optimizer.momentum, "beta2": optimizer.beta2, "eps": 1e-8, "amsgrad": False}
            kernel = torch._fused_adamw_ if optimizer.name == "adamw" else torch._fused_adam_
            kernel(weights, gradients, state["first"], state["second"], [], state["steps"], **shared)

    def state_dict(self) -> dict[str, list[Tensor]]:
        return self._state

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for name, tensors in self._state.items():
            for own, saved in zip(tensors, state[name], strict=True):
                own.copy_(saved)
