"""Drop the dead units and unused inputs of a built-in model. Its outputs stay the same."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.models.classifiers import ConvClassifier, Perceptron
from tune_sr.models.residual import Residual
from tune_sr.models.shares import Head, Shares
from tune_sr.pruning.weights import size


@torch.no_grad()
def compacted(model: nn.Module) -> nn.Module:
    """A smaller copy; a user's own model is returned as it is."""
    if not isinstance(model, Shares | Residual | Perceptron | ConvClassifier):
        return model
    model, before = copy.deepcopy(model), -1
    if isinstance(model, Perceptron) and model.centre is not None:
        first: Any = model.net[0]
        first.bias -= first.weight @ model.centre
        model.centre = None
    while before != (before := size(model.parameters())):  # a dropped unit can leave others unread
        if isinstance(model, Residual):
            _residual(model)
        else:
            for net in [head.net for head in model.all_heads()] if isinstance(model, Shares) else [model.net]:
                _chain(net)
    if isinstance(model, Perceptron):
        used = _at_least_one(_read(model.net[0]))
        if used.float().mean() < 0.5:  # above that, gathering costs more than it saves
            model.used = used.nonzero()[:, 0]
            _keep_inputs(model.net[0], used)
    for head in model.all_heads() if isinstance(model, Shares) else []:
        _head(head)
    return model


def _by_input(layer: Any, units: int | None = None) -> Tensor:
    """The weight as (outputs, input units, the rest). After a flatten, a unit is a whole channel."""
    return layer.weight.view(len(layer.weight), units or layer.weight.shape[1], -1)


def _read(layer: Any, units: int | None = None) -> Tensor:
    return _by_input(layer, units).ne(0).any(2).any(0)


def _at_least_one(kept: Tensor) -> Tensor:
    return kept if kept.any() else torch.arange(len(kept)) == 0


def _keep_inputs(layer: Any, kept: Tensor) -> None:
    weight = _by_input(layer, len(kept))[:, kept]
    layer.weight = nn.Parameter(weight.reshape(len(weight), -1, *layer.weight.shape[2:]))
    setattr(layer, "in_features" if isinstance(layer, nn.Linear) else "in_channels", layer.weight.shape[1])


def _keep(kept: Tensor, writers: Sequence[Any], readers: Sequence[Any]) -> None:
    kept = _at_least_one(kept)
    for layer in writers:
        layer.weight, layer.bias = nn.Parameter(layer.weight[kept]), nn.Parameter(layer.bias[kept])
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", int(kept.sum()))
    for layer in readers:
        _keep_inputs(layer, kept)


def _between(writer: Any, activation: nn.Module, reader: Any) -> None:
    units = len(writer.weight)
    constant, value = writer.weight.flatten(1).eq(0).all(1), activation(writer.bias.clone())
    if isinstance(reader, nn.Linear):  # a unit without inputs only adds to the next bias
        weight = _by_input(reader, units)
        reader.bias.add_(weight[:, constant].sum(2) @ value[constant])
        weight[:, constant] = 0
    else:  # with zero padding, a constant channel is not constant to a convolution, unless it is zero
        constant &= value == 0
    _keep(_read(reader, units) & ~constant, [writer], [reader])


def _chain(net: nn.Sequential) -> None:
    places = [n for n, layer in enumerate(net) if isinstance(layer, nn.Linear | nn.Conv2d)]
    for first, second in pairwise(places):
        _between(net[first], net[first + 1], net[second])


def _residual(model: Residual) -> None:
    blocks: list[Any] = list(model.blocks)
    for block in blocks:
        _between(block.first, block.activation, block.second)
    readers = [model.head, *(block.first for block in blocks)]
    _keep(
        torch.stack([_read(layer) for layer in readers]).any(0),
        [model.stem, *(block.second for block in blocks)],
        readers,
    )


def _head(head: Head) -> None:
    first: Any = head.net[0]
    first.weight[:, :-1] *= head.gain
    seen, head.gain = _at_least_one(_read(first)[:-1]), 1.0
    _keep_inputs(first, torch.cat([seen, torch.tensor([True])]))
    # As persistent buffers, the tables stay in two small parts. A tracer would sum constants out.
    for name in ("seen_by_row", "seen_by_column", "filled_by_row", "filled_by_column"):
        table = head.get_buffer(name)
        head.register_buffer(name, table[:, seen] if name.startswith("seen") else table)
