"""The built-in losses of super-resolution, cell by cell and in physical units."""

import torch
from torch import Tensor

from tune_sr.spec.trial import Training


def cell_loss(residual: Tensor, training: Training) -> Tensor:
    if training.loss == "huber":
        zeros = torch.zeros_like(residual)
        return torch.nn.functional.huber_loss(residual, zeros, reduction="none", delta=training.huber_delta)
    return residual.abs() if training.loss == "l1" else residual.square()


def cell_slope(residual: Tensor, training: Training) -> Tensor:
    """The derivative of `cell_loss`."""
    if training.loss == "huber":
        return residual.clamp(-training.huber_delta, training.huber_delta)
    return residual.sign() if training.loss == "l1" else 2 * residual
