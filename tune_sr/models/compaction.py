"""Drop the units of Linear and Conv2d layers that pruning has cut off. The outputs stay the same."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.weights import size


def until_stable(model: nn.Module, drop_units: Callable[[], None]) -> None:
    """A dropped unit can leave others unread."""
    while True:
        before = size(model.parameters())
        drop_units()
        if size(model.parameters()) == before:
            return


def _by_input(layer: Any, units: int | None = None) -> Tensor:
    """The weight as (outputs, input units, the rest). After a flatten, a unit is a whole channel."""
    return layer.weight.view(len(layer.weight), units or layer.weight.shape[1], -1)


def read_inputs(layer: Any, units: int | None = None) -> Tensor:
    return _by_input(layer, units).ne(0).any(2).any(0)


def at_least_one(kept: Tensor) -> Tensor:
    return kept if kept.any() else torch.arange(len(kept)) == 0


def keep_inputs(layer: Any, kept: Tensor) -> None:
    weight = _by_input(layer, len(kept))[:, kept]
    layer.weight = nn.Parameter(weight.reshape(len(weight), -1, *layer.weight.shape[2:]))
    setattr(layer, "in_features" if isinstance(layer, nn.Linear) else "in_channels", layer.weight.shape[1])


def keep_units(kept: Tensor, writers: Sequence[Any], readers: Sequence[Any]) -> None:
    kept = at_least_one(kept)
    for layer in writers:
        layer.weight, layer.bias = nn.Parameter(layer.weight[kept]), nn.Parameter(layer.bias[kept])
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", int(kept.sum()))
    for layer in readers:
        keep_inputs(layer, kept)


def drop_between(writer: Any, activation: nn.Module, reader: Any) -> None:
    units = len(writer.weight)
    constant, value = writer.weight.flatten(1).eq(0).all(1), activation(writer.bias.clone())
    if isinstance(reader, nn.Linear):  # a unit without inputs only adds to the next bias
        weight = _by_input(reader, units)
        reader.bias.add_(weight[:, constant].sum(2) @ value[constant])
        weight[:, constant] = 0
    else:  # with zero padding, a constant channel is not constant to a convolution, unless it is zero
        constant &= value == 0
    keep_units(read_inputs(reader, units) & ~constant, [writer], [reader])


def compact_chain(net: nn.Sequential) -> None:
    """For layers in a row, each but the last followed by its activation."""
    places = [n for n, layer in enumerate(net) if isinstance(layer, nn.Linear | nn.Conv2d)]

    def drop_units() -> None:
        for first, second in pairwise(places):
            drop_between(net[first], net[first + 1], net[second])

    until_stable(net, drop_units)
