"""A layer to quantise, and how values for each of its channels line up with its weight."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Summands(nn.Module):
    """Pass on a layer's results that are about to be summed over particles. Fixed point rounds them here.

    Quantisation treats it as a Linear layer whose weights are all one, since that is what the sum costs.
    """

    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self._source = (source,)  # In a tuple it is no submodule. Structured pruning may narrow it.

    @property
    def weight(self) -> Tensor:
        return self._source[0].weight.new_ones(1, self._source[0].out_features)

    def forward(self, values: Tensor) -> Tensor:
        return values


@dataclass(frozen=True)
class Site:
    layer: str
    is_first: bool  # It reads the inputs, rather than another layer's results.
    positions: float  # An event uses each weight this often, on average.
    norm_before: str | None = None  # This batch normalisation and the next fold into it.
    norm_after: str | None = None
    # A checkpoint that lacks one of these was trained, and is deployed, as its default says.
    has_own_forward: bool = False  # Then the rounding is done at the product inside it.
    has_input_scales: bool = False  # Inputs reach it, and each has a scale that padding does not set.
    masks_padding: bool = False  # The model's outputs ignore the value of the padding that it reads.

    @property
    def reader(self) -> str:
        """The module whose input is rounded."""
        return self.layer if self.norm_before is None else self.norm_before


def named(layer: str) -> str:
    """Return how a message names the layer. A model that is a single layer has no name for it."""
    return f"the layer {layer}" if layer else "the model's only layer"


def by_input(layer: Any, values: Tensor) -> Tensor:
    """Shape one value for each input channel to broadcast over the weight."""
    return _along(layer, values, first_axis=getattr(layer, "transposed", False))


def by_output(layer: Any, values: Tensor) -> Tensor:
    return _along(layer, values, first_axis=not getattr(layer, "transposed", False))


def _along(layer: Any, values: Tensor, *, first_axis: bool) -> Tensor:
    weight, groups = layer.weight, getattr(layer, "groups", 1)
    kernel = [1] * (weight.ndim - 2)
    if not values.ndim:
        return values
    if first_axis:
        return values.view(-1, 1, *kernel)
    rows = values.view(groups, -1, *kernel)
    return rows if groups == 1 else rows.repeat_interleave(len(weight) // groups, 0)


def sum_by_input(layer: Any, values: Tensor) -> Tensor:
    """Sum values in the weight's shape to one for each input channel."""
    return _summed(layer, values, first_axis=getattr(layer, "transposed", False))


def sum_by_output(layer: Any, values: Tensor) -> Tensor:
    return _summed(layer, values, first_axis=not getattr(layer, "transposed", False))


def _summed(layer: Any, values: Tensor, *, first_axis: bool) -> Tensor:
    pairs = values.flatten(2).sum(2) if values.ndim > 2 else values
    if first_axis:
        return pairs.sum(1)
    return pairs.view(getattr(layer, "groups", 1), -1, pairs.shape[1]).sum(1).flatten()


def over_channels(layer: Any, values: Tensor) -> Tensor:
    """Shape one value for each channel to broadcast over what the layer reads."""
    return values.view(-1, *[1] * (layer.weight.ndim - 2)) if values.ndim else values


def input_channels(layer: Any) -> int:
    return layer.weight.shape[1] if layer.weight.ndim == 2 else layer.in_channels


def by_channel(layer: Any, values: Tensor) -> Tensor:
    """Reshape what the layer reads to (anything, channels)."""
    if values.ndim == 2 and layer.weight.ndim == 2:
        return values
    return values.movedim(1 - layer.weight.ndim, -1).reshape(-1, input_channels(layer))


def terms_in_bits(layer: Any) -> int:
    """Return how many bits a sum of the layer's products and its bias can be longer than one product."""
    return math.ceil(math.log2(1 + int(sum_by_output(layer, torch.ones_like(layer.weight)).max())))
