"""The built-in regression losses of a stack's trials."""

from typing import Any

import torch
from torch import Tensor

from tune_sr.models.losses import CellLoss, ModelWithLoss
from tune_sr.models.stacking import StackedLoss
from tune_sr.tasks.regression.scaling import Scaling
from tune_sr.tasks.regression.scoring import RegressorWithLoss


def stacked_loss(trainee: ModelWithLoss) -> StackedLoss | None:
    if type(trainee) is RegressorWithLoss and isinstance(trainee.loss, CellLoss):
        return StackedResidualLoss(trainee.loss, trainee.scaling)
    return None


class StackedResidualLoss(StackedLoss):
    """An event's truth is its scaled targets, and then its weight."""

    def __init__(self, loss: CellLoss, scaling: Scaling) -> None:
        self._loss, self._scaling = loss, scaling

    def truth(self, batch: Any) -> Tensor:
        weights = torch.ones_like(batch.targets[:, 0]) if batch.weights is None else batch.weights
        return torch.column_stack([self._scaling.scaled(batch.targets), weights])

    def grad(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return self._loss.grad(outputs - truth[:, :-1]).mul_(truth[:, -1:]).mul_(1 / outputs[0].numel())

    def sums(self, outputs: Tensor, truth: Tensor) -> list[Tensor]:
        losses = self._loss.of(outputs - truth[:, :-1]).mean(1).mul_(truth[:, -1])
        return [losses.sum(1)]
