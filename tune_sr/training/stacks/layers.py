"""A built-in model's layers for all trials of a stack, on (trials, channels, events).

A sequence of layers is one node for autograd, and its backward pass adds to the stack's gradients directly.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.fixed_point.sites import Summands
from tune_sr.compression.stacked.method import StackedMethod, StackedOperation
from tune_sr.compression.stacked.weights import StackedWeights
from tune_sr.models.dropout import STARTS, WindowDropout, windows
from tune_sr.training.job import CannotStack
from tune_sr.training.stacks.trial import StackedTrial

_ACTIVATIONS = {nn.ReLU, nn.SiLU}
_VECTOR_LENGTH = 16
_RELU_GRAD = torch.ops.aten.threshold_backward.grad_input
_NORM_GRAD = torch.ops.aten.native_batch_norm_backward.default
_SILU_GRAD = torch.ops.aten.silu_backward.grad_input


class _StackedLinear(StackedOperation):
    """A Linear layer."""

    learns = True

    def __init__(self, name: str, weights: StackedWeights, changed: Tensor | None) -> None:
        values, grads = weights.parts(weights.values), weights.parts(weights.grads)
        self._weight = values[f"{name}.weight"] if changed is None else changed
        self._transposed, self._weight_grad = self._weight.mT, grads[f"{name}.weight"]
        self._bias_grad = grads.get(f"{name}.bias")
        self._bias = None if self._bias_grad is None else values[f"{name}.bias"][:, :, None]
        # On a CPU, such a layer's gradient is quicker to compute as its transpose.
        self._narrows = _VECTOR_LENGTH <= self._weight.shape[1] < self._weight.shape[2]

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        sums = torch.bmm(self._weight, values)
        return sums if self._bias is None else sums.add_(self._bias), values

    def backward(self, grad: Tensor, saved: Tensor, *, passes_on: bool) -> Tensor:
        self._weight_grad.add_(torch.bmm(saved, grad.mT).mT if self._narrows else torch.bmm(grad, saved.mT))
        if self._bias_grad is not None:
            self._bias_grad.add_(grad.sum(2))
        return torch.bmm(self._transposed, grad) if passes_on else grad


class _StackedNorm(StackedOperation):
    """A batch normalisation, computed as one layer that has the channels of all trials."""

    learns = True

    def __init__(self, name: str, module: Any, weights: StackedWeights) -> None:
        self._module, self._steps = module, weights.constants[f"{name}.num_batches_tracked"]
        self._running = [weights.constants[f"{name}.running_{kind}"].view(-1) for kind in ("mean", "var")]
        self._values, self._grads = (
            [weights.parts(rows)[f"{name}.{kind}"] for kind in ("weight", "bias")]
            for rows in (weights.values, weights.grads)
        )

    def forward(self, values: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        module, channels = self._module, values.reshape(1, -1, values.shape[2])
        has_statistics = module.training and values.shape[2] > 1  # as in `Stepper`, one event has none
        self._steps.add_(int(has_statistics))
        gain, shift = (part.flatten() for part in self._values)
        mean, variance = self._running
        results, *moments = torch.native_batch_norm(
            channels, gain, shift, mean, variance, has_statistics, module.momentum, module.eps
        )
        return results.view_as(values), (channels, gain, *self._running, *moments, has_statistics, module.eps)

    def backward(self, grad: Tensor, saved: tuple[Any, ...], *, passes_on: bool) -> Tensor:
        passed, *own = _NORM_GRAD(grad.reshape(saved[0].shape), *saved, [True] * 3)
        for total, part in zip(self._grads, own, strict=True):
            total.add_(part.view_as(total))
        return passed.view(grad.shape)


class _Activations(StackedOperation):
    """Each trial's own activation. Neighbouring trials with the same one share its call."""

    in_place = True

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        runs = [(kind is nn.ReLU, len(list(same))) for kind, same in groupby(map(type, modules))]
        self._is_relu, self._lengths = [is_relu for is_relu, _ in runs], [length for _, length in runs]

    def _runs(self, values: Tensor) -> Sequence[Tensor]:
        return values.split(self._lengths) if len(self._lengths) > 1 else (values,)

    def forward(self, values: Tensor) -> tuple[Tensor, list[Tensor]]:
        saved = []
        for is_relu, run in zip(self._is_relu, self._runs(values), strict=True):
            saved.append(run.relu_() if is_relu else run.clone())
            if not is_relu:
                nn.functional.silu(run, inplace=True)
        return values, saved

    def backward(self, grad: Tensor, saved: list[Tensor], *, passes_on: bool) -> Tensor:
        for is_relu, run, values in zip(self._is_relu, self._runs(grad), saved, strict=True):
            if is_relu:
                _RELU_GRAD(run, values, 0, grad_input=run)
            else:
                _SILU_GRAD(run, values, grad_input=run)
        return grad


class _Dropouts(StackedOperation):
    """Each trial's own `WindowDropout`, with the masks that it would draw alone."""

    in_place = True

    def __init__(self, modules: Sequence[Any], members: Sequence[StackedTrial]) -> None:
        self._modules, self._generators = modules, [member.generator for member in members]

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self._modules[0].training:
            return values, None
        rates = [module.p for module in self._modules]  # pruning lowers them
        starts = torch.zeros(len(rates), dtype=torch.int64)
        for start, rate, generator in zip(starts.unbind(), rates, self._generators, strict=True):
            if rate:
                start.random_(STARTS, generator=generator)
        numbers = windows(values[0].numel(), values.device).index_select(0, starts.to(values.device))
        least, scales = values.new_tensor([rates, [1 / (1 - rate) for rate in rates]])[:, :, None]
        factors = numbers.ge_(least).mul_(scales).view(values.shape)
        return values.mul_(factors), factors

    def backward(self, grad: Tensor, saved: Tensor, *, passes_on: bool) -> Tensor:
        return grad.mul_(saved)


def _forward(operations: Sequence[StackedOperation], values: Tensor) -> tuple[Tensor, list[Any]]:
    values, saved = values.clone() if operations[0].in_place else values, []
    for operation in operations:
        values, own = operation.forward(values)
        saved.append(own)
    return values, saved


class _Sequence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, values: Tensor, operations: list[StackedOperation]) -> Tensor:
        """`anchor` needs a gradient, so that autograd calls `backward` even for the first layers."""
        results, context.saved = _forward(operations, values.detach())
        context.operations = operations
        return results.detach()  # another object than the saved one, which would else be in a cycle

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[None, Tensor | None, None]:
        operations, wanted = list(context.operations), context.needs_input_grad[1]
        grad = grads[0].clone(memory_format=torch.contiguous_format) if operations[-1].in_place else grads[0]
        passes_on = True
        while passes_on and operations:
            operation = operations.pop()
            passes_on = wanted or any(earlier.learns for earlier in operations)
            grad = operation.backward(grad, context.saved.pop(), passes_on=passes_on)
        return None, grad if wanted else None, None


class StackedLayers:
    """The `Apply` that a model's `stacked_forward` gets. It takes the modules of the first trial's model."""

    def __init__(
        self, members: Sequence[StackedTrial], weights: StackedWeights, methods: Sequence[StackedMethod[Any]]
    ) -> None:
        self._members, self._weights, self._methods = members, weights, methods
        self._names = {module: name for name, module in members[0].compressed.model.named_modules()}
        self._sequences: dict[nn.Module, list[StackedOperation]] = {}
        self._anchor = torch.zeros((), requires_grad=True)

    def __call__(self, module: nn.Module, values: Tensor) -> Tensor:
        if module not in self._sequences:
            self._sequences[module] = list(self._operations(module))
        if not (operations := self._sequences[module]):
            return values
        if torch.is_grad_enabled():
            return _Sequence.apply(self._anchor, values, operations)
        return _forward(operations, values)[0]

    def _operations(self, module: nn.Module) -> Iterator[StackedOperation]:
        name = self._names[module]
        modules = [member.compressed.model.get_submodule(name) for member in self._members]
        kinds = set(map(type, modules))
        if kinds == {nn.Sequential}:
            for child in module.children():
                yield from self._operations(child)
        elif kinds == {nn.Linear}:
            yield from filter(None, (method.layer_input(name) for method in self._methods))
            changed = (method.layer_weight(name) for method in self._methods)
            yield _StackedLinear(name, self._weights, next((one for one in changed if one is not None), None))
        elif kinds == {nn.BatchNorm1d}:
            yield _StackedNorm(name, module, self._weights)
        elif kinds == {Summands}:
            yield from filter(None, (method.layer_input(name) for method in self._methods))
        elif kinds <= _ACTIVATIONS:
            yield _Activations(modules)
        elif kinds <= {WindowDropout, nn.Dropout} and not any(one.p for one in modules):
            return
        elif kinds == {WindowDropout}:
            yield _Dropouts(modules, self._members)
        else:
            raise CannotStack(f"{name} is a {type(module).__name__}, which has no stacked form")
