"""Users' models and losses in a stack, through torch.func."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tune_sr.compression.stacked.weights import StackedWeights
from tune_sr.data.loading.events import Images
from tune_sr.models.losses import BatchLoss, ModelWithLoss
from tune_sr.models.stacking import StackedLoss
from tune_sr.support.nested import map_tensors, tensors_in
from tune_sr.training.stacks.passes import StackedPass
from tune_sr.training.stacks.trial import StackedTrial
from tune_sr.training.stepper import running_statistics


def _for_each_trial(
    loss: Callable[..., BatchLoss], wanted: Sequence[Tensor], events: int, *arguments: Any
) -> tuple[Sequence[Tensor], Tensor]:
    """Map a loss over its arguments' first axes. Return the gradients, and the sums as (trials, fields)."""
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the trials
        losses, *counts = torch.func.vmap(lambda *own: list(tensors_in(loss(*own))))(*arguments)
        grads = torch.autograd.grad(losses.sum(), wanted, materialize_grads=True)
    return grads, torch.stack([one.double() for one in (losses.detach() * events, *counts)], 1)


class VmappedPass(StackedPass):
    """Runs the first trial's model and loss on each trial's parameters, buffers and events."""

    def __init__(self, members: Sequence[StackedTrial], weights: StackedWeights) -> None:
        self._trainee, self._train = members[0].trainee, members[0].splits.train
        trained = {name: one.detach().requires_grad_() for name, one in weights.parts(weights.values).items()}
        self._trained, self._grads = list(trained.values()), weights.parts(weights.grads).values()
        self._state = {f"model.{name}": tensor for name, tensor in (weights.constants | trained).items()}
        self._dropout = _OwnDropoutMasks([member.generator for member in members])

    def begin_stretch(self, positions: np.ndarray) -> None:
        self._positions, self._sums = positions, list[Tensor]()

    def backward(self, batch: slice) -> None:
        positions = self._positions[:, batch]
        joined, events = self._trainee.batch(self._train, positions.flatten()), positions.shape[1]

        def loss(state: dict[str, Tensor], tensors: list[Tensor]) -> BatchLoss:
            own = iter(tensors)
            with self._dropout:
                return torch.func.functional_call(
                    self._trainee, state, (map_tensors(joined, lambda _: next(own)),)
                )

        tensors = [tensor.unflatten(0, positions.shape) for tensor in tensors_in(joined)]
        with running_statistics(self._trainee) if events < 2 else nullcontext():
            grads, sums = _for_each_trial(loss, self._trained, events, self._state, tensors)
        for total, grad in zip(self._grads, grads, strict=True):
            total.add_(grad)
        self._sums.append(sums)

    def end_stretch(self) -> Tensor:
        return torch.stack(self._sums).sum(0)


class _OwnDropoutMasks(TorchFunctionMode):
    """Gives each trial the masks that torch's dropout would draw for it alone. vmap refuses other draws."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators = generators

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            factors = _DropoutFactors.apply(args[0].detach(), 1 - kwargs["p"], self._generators)
            return args[0].mul_(factors) if kwargs["inplace"] else args[0] * factors
        return function(*args, **kwargs or {})


class _DropoutFactors(torch.autograd.Function):
    """Only `vmap` is ever called. It sees all trials' values at once."""

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """Save nothing: the factors need no gradient."""

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
        values, kept, generators = arguments
        pairs = zip(values.unbind(axes[0]), generators, strict=True)
        masks = [torch.empty_like(own).bernoulli_(kept, generator=generator) for own, generator in pairs]
        return torch.stack(masks).div_(kept), 0


class Computed(nn.Module):
    """Stands in for a model whose outputs the stack has computed, so that the task can score them."""

    outputs: Tensor

    def forward(self, images: Images) -> Tensor:
        return self.outputs


class VmappedLoss(StackedLoss):
    """Any loss of a built-in model. An event's truth is all of its batch but the inputs."""

    def __init__(self, trainee: ModelWithLoss) -> None:
        """The trainee's model is a `Computed`."""
        self._trainee, self._sums = trainee, list[Tensor]()

    def truth(self, batch: Any) -> Tensor:
        self._example = map_tensors(batch._replace(inputs=None), lambda tensor: tensor[:1].clone())
        return torch.cat([one.reshape(len(one), -1).float() for one in tensors_in(batch[1:])], 1)

    def grad(self, outputs: Tensor, truth: Tensor) -> Tensor:
        outputs = outputs.detach().requires_grad_()
        (grad,), sums = _for_each_trial(self._loss, [outputs], outputs.shape[2], outputs, truth)
        self._sums.append(sums)
        return grad.contiguous()

    def _loss(self, outputs: Tensor, truth: Tensor) -> BatchLoss:
        rows = truth.t()
        parts = iter(rows.split([one.numel() for one in tensors_in(self._example)], 1))
        batch = map_tensors(self._example, lambda one: next(parts).reshape(-1, *one.shape[1:]).to(one.dtype))
        self._trainee.model.outputs = outputs.t().contiguous()
        return self._trainee(batch._replace(inputs=rows))

    def sums(self, outputs: Tensor, truth: Tensor) -> list[Tensor]:
        """Return the sums that `grad` has noted, since a user's loss may depend on the batches' bounds."""
        sums, self._sums = self._sums, []
        return list(torch.stack(sums).sum(0).unbind(1))
