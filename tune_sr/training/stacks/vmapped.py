"""The pass of any other model, or of a user's loss, through torch.func."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tune_sr.compression.stacked.weights import StackedWeights
from tune_sr.models.trained_loss import own_losses
from tune_sr.support.nested import map_tensors, tensors_in
from tune_sr.training.job import CannotStack
from tune_sr.training.stacks.passes import StackedPass
from tune_sr.training.stacks.trial import StackedTrial
from tune_sr.training.stepper import running_statistics


class VmappedPass(StackedPass):
    """Runs the first trial's model and loss on each trial's parameters, buffers and events."""

    def __init__(self, members: Sequence[StackedTrial], weights: StackedWeights) -> None:
        self._trainee, self._train = members[0].trainee, members[0].splits.train
        if any(loss.state_dict() for loss in own_losses(self._trainee)):
            raise CannotStack("the loss has a state of its own")
        state, grads = dict(weights.constants), weights.parts(weights.grads)
        for name, values in weights.parts(weights.values).items():
            state[name] = values.detach().requires_grad_()
        self._trained, self._grads = [state[name] for name in grads], list(grads.values())
        self._state = {f"model.{name}": tensor for name, tensor in state.items()}

    def begin_stretch(self, positions: np.ndarray) -> None:
        self._positions, self._sums = positions, list[Tensor]()

    def backward(self, batch: slice) -> None:
        positions = self._positions[:, batch]
        joined = self._trainee.batch(self._train, positions.flatten())

        def of_one_trial(state: dict[str, Tensor], tensors: list[Tensor]) -> list[Tensor]:
            own: Any = iter(tensors)
            arguments = (map_tensors(joined, lambda _: next(own)),)
            return list(tensors_in(torch.func.functional_call(self._trainee, state, arguments)))

        events = positions.shape[1]
        statistics = running_statistics(self._trainee) if events < 2 else nullcontext()
        with torch.enable_grad(), statistics, warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the trials
            tensors = [tensor.unflatten(0, positions.shape) for tensor in tensors_in(joined)]
            losses, *counts = torch.func.vmap(of_one_trial)(self._state, tensors)
            grads = torch.autograd.grad(losses.sum(), self._trained, materialize_grads=True)
        for total, grad in zip(self._grads, grads, strict=True):
            total.add_(grad)
        self._sums.append(torch.stack([one.double() for one in (losses.detach() * events, *counts)], 1))

    def end_stretch(self) -> Tensor:
        return torch.stack(self._sums).sum(0)
