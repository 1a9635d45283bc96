"""Remove the units and the inputs that pruning has cut off. The outputs stay the same.

A unit is one position along an axis: a feature of a Linear layer, or a channel of a convolution. It is dead
if no nonzero weight reads it. A unit that reads nothing is constant, and moves into its readers' biases.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tune_sr.graph.nodes import Graph, Node, aten_node, constant
from tune_sr.graph.ops import Kind
from tune_sr.graph.passes.normalisation import with_parameters
from tune_sr.graph.passes.ranges import is_plain_layer, unit_axis, weight_and_bias


class _UnitMask(NamedTuple):
    """Some of a tensor's units."""

    axis: int  # It is counted from the end.
    flags: Tensor


def remove_dead_units(graph: Graph, gather_below: float = 1.0) -> Graph:
    """Return the smaller graph.

    Leaving out inputs takes a gather, which costs a general runtime time too. So it is done only where the
    share of the inputs that is needed lies below `gather_below`.
    """
    graph = _without_constant_units(graph)
    needed, hidden = _needed_units(graph), graph.after(lambda node: node.kind is Kind.LAYER)
    new: dict[Node, Node] = {}
    held: dict[Node, _UnitMask] = {}  # A node that is missing here keeps all of its units.
    for node in (*graph.inputs, *graph.nodes):
        wanted = needed.get(node) if node in hidden or gather_below else None
        new[node], kept = (node, None) if not node.sources else _narrowed(node, wanted, new, held)
        if wanted and node not in hidden and not node.is_constant:
            present = kept.flags if kept else torch.ones_like(wanted.flags)
            if wanted.flags.sum() < gather_below * present.sum():
                new[node], kept = _gathered(new[node], kept, wanted), wanted
        if kept:
            held[node] = kept
    return Graph.between(graph.inputs, [new[output] for output in graph.outputs], graph.escapes)


def _without_constant_units(graph: Graph) -> Graph:
    known: dict[Node, Tensor] = {}  # Each holds one event, with NaN where a value depends on the inputs.

    def fold(_: Node, node: Node) -> Node:
        if is_plain_layer(node):
            node = _absorbing(node, known[node["input"]]) if node["input"] in known else node
            weight, bias = weight_and_bias(node)
            values = bias.where(~weight.flatten(1).any(1), torch.nan).view(-1, *[1] * (weight.ndim - 2))
            if not values.isnan().all():
                known[node] = values.to(node.type.dtype).expand([length or 1 for length in node.shape])
        elif _stays_constant(node, known):
            given = {one: one.value if one.is_constant else known[one] for one in node.sources}
            known[node] = node.compute(given, 1)
            for source in node.sources if node.kind is Kind.ELEMENTWISE else ():
                known[node] = known[node].where(~given[source].isnan(), torch.nan)
        return node

    return graph.rewritten(fold)


def _stays_constant(node: Node, known: dict[Node, Tensor]) -> bool:
    """Return whether the node's constant units can be computed from those of its sources."""
    variable = [one for one in node.sources if not one.is_constant]
    if not variable or not all(one in known and one.type.is_by_event for one in variable):
        return False
    is_simple = node.kind in (Kind.ELEMENTWISE, Kind.POOLING) or node.op == "reshape"
    is_simple |= node.op in ("slice", "cat") and node.shape[node["dim"]] is not None
    return is_simple and node.type.is_by_event and node.type.dtype.is_floating_point


def _absorbing(layer: Node, read: Tensor) -> Node:
    """Return the layer with its constant inputs moved into its bias."""
    weight, bias = weight_and_bias(layer)
    rows = read.movedim(unit_axis(layer), 0).reshape(weight.shape[1], -1).double()
    # With zero padding, a constant channel is not constant to a convolution, unless it is zero.
    is_constant = (rows == (rows[:, :1] if layer.op == "linear" else 0)).all(1) & rows[:, 0].isfinite()
    if layer.op == "linear":
        bias = bias + weight[:, is_constant] @ rows[is_constant, 0]
    return with_parameters(layer, weight * ~is_constant.view(-1, *[1] * (weight.ndim - 2)), bias)


def _links(node: Node, axis: int) -> list[tuple[Node, int, Tensor]]:
    """Return the sources whose units pass through this node to its units along the axis.

    Each comes with its own axis, and with its unit for each of the node's units, or −1 where it gives none.
    """
    length, rank = node.shape[axis], len(node.shape)
    same = torch.arange(length)
    if node.kind is Kind.ELEMENTWISE or node.op == "take":
        sources = [node["index"]] if node.op == "take" else node.sources
        return [(one, axis, same) for one in sources if len(one.shape) >= -axis and one.shape[axis] == length]
    if node.op == "reshape" and None not in node.shape[axis:] and node.shape.count(None) <= 1:
        source = node["self"]
        for own in range(-1, -len(source.shape) - 1, -1):
            if source.shape[own:] == node.shape[axis:]:
                return [(source, own, same)]
        channels = source.shape[1:]
        if (rank, axis) == (2, -1) and channels and None not in channels and math.prod(channels) == length:
            return [(source, -len(channels), same // (length // channels[0]))]  # It flattens the channels.
    if node.op == "cat" and all(len(one.shape) == rank for one in node.sources):
        if node["dim"] % rank != axis % rank:
            return [(one, axis, same) for one in node.sources]
        links, start = [], 0
        for one in node.sources:
            units = same - start
            links.append((one, axis, units.where((units >= 0) & (units < one.shape[axis]), -1)))
            start += one.shape[axis]
        return links
    if node.op in ("slice", "index_select") and node["dim"] % rank != axis % rank:
        return [(node["self"], axis, same)]
    return [(node.sources[0], axis, same)] if node.kind is Kind.POOLING and -axis > int(node.op[-2]) else []


def _in_source(flags: Tensor, source: Node, axis: int, places: Tensor) -> _UnitMask:
    """Return the units of a linked source that give these units of the node."""
    own = torch.zeros(source.shape[axis], dtype=torch.bool)
    return _UnitMask(axis, own.index_fill_(0, places[flags & (places >= 0)], True))


def _needed_units(graph: Graph) -> dict[Node, _UnitMask | None]:
    """Return the units of each node on which the outputs depend, or None if all of them count."""
    needed: dict[Node, _UnitMask | None] = dict.fromkeys(graph.outputs)
    for node in reversed([*graph.inputs, *graph.nodes]):
        wanted = needed.get(node)
        if wanted and (wanted.flags.all() or (is_plain_layer(node) and wanted.axis != unit_axis(node))):
            wanted = needed[node] = None
        if wanted and not wanted.flags.any():
            wanted.flags[0] = True  # No tensor is left empty.
        asked = []
        if is_plain_layer(node):
            weight = node["weight"].value[wanted.flags if wanted else slice(None)]
            is_read = weight.transpose(0, 1).flatten(1).any(1)
            asked.append((node["input"], _UnitMask(unit_axis(node), is_read)))
        if wanted:
            asked += [(link[0], _in_source(wanted.flags, *link)) for link in _links(node, wanted.axis)]
        linked = {source for source, _ in asked}
        for source, units in (*asked, *((one, None) for one in node.sources if one not in linked)):
            before = needed.get(source, units)
            needed[source] = None
            if before and units and before.axis == units.axis:
                needed[source] = _UnitMask(units.axis, before.flags | units.flags)
    return needed


def _gathered(node: Node, held: _UnitMask | None, wanted: _UnitMask) -> Node:
    """Return a node with only the wanted units, from one that holds at least those."""
    flags = wanted.flags[held.flags] if held else wanted.flags
    if flags.all():
        return node
    shape, index = list(node.shape), constant(flags.nonzero()[:, 0])
    shape[wanted.axis] = int(flags.sum())
    return aten_node("index_select", node, shape, self=node, dim=wanted.axis, index=index)


def _narrowed(
    node: Node, wanted: _UnitMask | None, new: dict[Node, Node], held: dict[Node, _UnitMask]
) -> tuple[Node, _UnitMask | None]:
    """Return the node on its narrowed sources, and the units that it then holds."""
    if is_plain_layer(node) and (wanted or node["input"] in held):
        weight, bias = (part[wanted.flags if wanted else slice(None)] for part in weight_and_bias(node))
        weight = weight[:, held[node["input"]].flags] if node["input"] in held else weight
        return with_parameters(node.reading(new), weight, bias), wanted
    if not wanted or not (links := _links(node, wanted.axis)):
        return node.reading(new), None
    kept = torch.ones_like(wanted.flags)
    for source, _, places in links:
        if source in held:
            kept &= held[source].flags[places] | (places < 0)
        if not (wanted.flags & (places >= 0)).any():  # This part of a concatenation is left out.
            kept &= places < 0
    if all(source.op == "constant" for source, *_ in links):
        kept = wanted.flags
    masks = [(link[0], _in_source(kept, *link)) for link in links]
    parts = [(one, _gathered(new[one], held.get(one), mask)) for one, mask in masks if mask.flags.any()]
    shape = list(node.shape)
    shape[wanted.axis] = int(kept.sum())
    if node.op == "cat":
        narrowed = node.changed(shape, tensors=[part for _, part in parts])
    else:
        narrowed = node.reading({one: new[one] for one in node.sources} | dict(parts)).changed(shape)
    if node.op == "reshape":
        narrowed = narrowed.changed(shape=[-1 if length is None else length for length in shape])
    return narrowed, None if kept.all() else _UnitMask(wanted.axis, kept)
