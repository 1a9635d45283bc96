"""Count the multiply-accumulates that a model spends on its weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tune_sr.data.events import Images, flatten

_FORWARD = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSED = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)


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
        return output


@torch.no_grad()
def multiply_accumulates(model: nn.Module, inputs: Images) -> Macs:
    with _Counter() as counter:
        model(inputs)
    events = len(flatten(inputs))
    return Macs(counter.dense / events, counter.effective / events)
