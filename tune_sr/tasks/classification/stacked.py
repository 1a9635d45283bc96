"""The cross entropy of a stack's trials."""

from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.models.losses import ModelWithLoss
from tune_sr.models.stacking import StackedLoss
from tune_sr.tasks.classification.scoring import ClassifierWithLoss


def stacked_loss(trainee: ModelWithLoss) -> StackedLoss | None:
    if type(trainee) is not ClassifierWithLoss or trainee.is_own:
        return None
    return StackedCrossEntropy(
        len(trainee.codes), trainee.factors, is_weighted=trainee.mean_weight is not None
    )


class StackedCrossEntropy(StackedLoss):
    """An event's truth is its class in one-hot form, its weight in the loss, and its own weight."""

    def __init__(self, classes: int, factors: Tensor | None, *, is_weighted: bool) -> None:
        """`factors` are the weights of the classes."""
        self._classes, self._factors, self._is_weighted = classes, factors, is_weighted

    def truth(self, batch: Any) -> Tensor:
        own = torch.ones_like(batch.labels).float() if batch.weights is None else batch.weights
        in_loss = own if self._factors is None else own * self._factors[batch.labels]
        return torch.column_stack([nn.functional.one_hot(batch.labels, self._classes).float(), in_loss, own])

    def grad(self, outputs: Tensor, truth: Tensor) -> Tensor:
        grad = outputs.softmax(1).sub_(truth[:, :-2]).mul_(1 / outputs.shape[2])
        return grad.mul_(truth[:, -2:-1]) if self._is_weighted or self._factors is not None else grad

    def sums(self, outputs: Tensor, truth: Tensor) -> list[Tensor]:
        is_class, in_loss, own = truth[:, :-2], truth[:, -2], truth[:, -1]
        logarithms = outputs.log_softmax(1)
        largest, of_class = logarithms.amax(1), logarithms.mul_(is_class).sum(1)
        is_right = largest.eq_(of_class)  # an argmax would take longer than all of this
        sums = [of_class.mul_(in_loss).sum(1).neg_(), is_right.sum(1)]
        return [*sums, is_right.mul_(own).sum(1)] if self._is_weighted else sums
