"""Count the multiply-accumulates that a model spends on its weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import Images, flatten
from tune_sr.support.nested import map_tensors, tensors_in

_FORWARD = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSED = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)
_RECURRENT = (
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
)
_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_CONTRACTIONS = (torch.einsum, torch.tensordot, torch.bmm, Tensor.bmm)


class Macs(NamedTuple):
    """For each event."""

    dense: float  # with every weight
    effective: float  # with the nonzero ones alone


class _Counter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.dense = self.effective = 0

    def _add(self, weight: Tensor, positions: int) -> None:
        self.dense += weight.numel() * positions
        self.effective += int(weight.count_nonzero()) * positions

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if func in _FORWARD or func in _TRANSPOSED:
            given = dict(zip(("input", "weight"), args, strict=False)) | kwargs
            weight = given["weight"]  # its first axis is the output's channels, or the input's if transposed
            self._add(weight, (output if func in _FORWARD else given["input"]).numel() // len(weight))
        elif func is functional.multi_head_attention_forward:
            packed, last = args[5], args[11]
            projections = (
                packed.chunk(3) if packed is not None else [kwargs[f"{x}_proj_weight"] for x in "qkv"]
            )
            for weight, tokens in zip([*projections, last], [*args[:3], args[0]], strict=True):
                self._add(weight, tokens.numel() // tokens.shape[-1])
        elif func in _RECURRENT:
            self._add_recurrent(args)
        elif func in (torch.addmm, torch.baddbmm):
            self._add_contraction(torch.matmul, args[1:3], {})
        elif func in _CONTRACTIONS or (func in _PRODUCTS and any(_is_stack(one) for one in args[:2])):
            self._add_contraction(func, args, kwargs)
        elif func in _PRODUCTS:
            for weight, summed in zip(args, (-1, 0), strict=False):
                if weight.ndim == 2 and _is_parameter(weight):
                    self._add(weight, output.numel() * weight.shape[summed] // weight.numel())
        return output

    def _add_contraction(self, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Count the products of a weight with one other tensor, as the sum of the result for all ones."""
        operands = list(tensors_in(args))
        weight = next((one for one in operands if one.ndim > 1 and _is_parameter(one)), None)
        if weight is None or len(operands) != 2:
            return

        def products(counted: Tensor) -> int:
            ones = map_tensors(
                args, lambda one: (counted if one is weight else torch.ones_like(one)).double()
            )
            return int(func(*ones, **kwargs).sum())

        self.dense += products(torch.ones_like(weight))
        self.effective += products(weight != 0)

    def _add_recurrent(self, args: Any) -> None:
        """Each matrix meets each step of each sequence once. The weights follow the inputs and the state."""
        steps = args[0].numel() // args[0].shape[-1]
        for weight in tensors_in(args[2:]):
            if weight.ndim == 2 and _is_parameter(weight):
                self._add(weight, steps)


def _is_stack(tensor: Tensor) -> bool:
    """Return whether this is a parameter that holds several matrices."""
    return tensor.ndim > 2 and _is_parameter(tensor)


def _is_parameter(tensor: Tensor) -> bool:
    """Or a view of one, such as its transpose."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


@torch.no_grad()
def multiply_accumulates(model: nn.Module, inputs: Images) -> Macs:
    with _Counter() as counter:
        call(model, inputs)
    events = len(flatten(inputs))
    return Macs(counter.dense / events, counter.effective / events)
