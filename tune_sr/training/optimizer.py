"""torch's optimisers, made from the `training` section."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from tune_sr.spec.training import Training


def make_optimizer(parameters: Sequence[Tensor], training: Training) -> Optimizer:
    """Fused kernels walk a tensor's memory in order, so only contiguous real parameters get them."""
    groups = []
    for fused in (True, False):
        members = [parameter for parameter in parameters if _can_be_fused(parameter) == fused]
        if members:
            groups.append({"params": members, "fused": fused})
    settings, lr, decay = training.optimizer, training.lr, training.weight_decay
    optimizer: Optimizer
    if settings.name == "sgd":
        optimizer = torch.optim.SGD(
            groups, lr, settings.momentum, weight_decay=decay, nesterov=settings.nesterov
        )
        # The fused kernel cannot start one parameter's momentum later than the others'. Zero is the same.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    else:
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        optimizer = kind(groups, lr, (settings.momentum, settings.beta2), weight_decay=decay)
    return optimizer


def _can_be_fused(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and parameter.is_contiguous()


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def densify_gradients(parameters: Sequence[Tensor]) -> None:
    """An embedding may give a sparse gradient, which most optimisers refuse."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()


def optimizer_state(optimizer: Optimizer, parameters: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    """By parameter, and so the same however they are grouped. The groups follow from the settings."""
    return [dict(optimizer.state.get(parameter, {})) for parameter in parameters]


def load_optimizer_state(
    optimizer: Optimizer, parameters: Sequence[Tensor], states: list[dict[str, Tensor]]
) -> None:
    saved = dict(zip(parameters, states, strict=True))
    grouped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    by_index = {index: saved[parameter] for index, parameter in enumerate(grouped) if saved[parameter]}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_index})
