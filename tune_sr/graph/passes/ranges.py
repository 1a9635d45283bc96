"""Infer the fixed-point type of each tensor of a quantised network, wide enough that nothing is rounded."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tune_sr.graph.nodes import Graph, Node
from tune_sr.graph.ops import Kind, window
from tune_sr.graph.types import FixedType, last_bits


def infer_ranges(graph: Graph) -> Graph:
    """Return the graph with `type.fixed` set wherever the values are known to lie on a grid."""
    return graph.rewritten(lambda _, node: replace(node, type=replace(node.type, fixed=_range(node))))


def _range(node: Node) -> FixedType | None:
    given = node.sources[0].type.fixed if node.sources else None
    if node.op == "quantize":
        step, low = node["step"].value, node["low"].value
        bits = (-low / step).clamp(min=1).log2().round()
        return FixedType(bits, step.log2().round() + bits, given is None or given.signed)
    if given is None:
        return None
    if node.op == "cast":
        return given
    if is_plain_layer(node):
        return FixedType.holding(*sum_bounds(node))
    given = given.enclosing()
    if node.op == "relu":
        return replace(given, signed=False)
    if node.op.startswith("avg_pool"):
        halvings = math.log2(math.prod(window(node.op, node.arguments)["size"]))
        return replace(given, bits=given.bits + halvings) if halvings.is_integer() else None
    is_moved = node.kind is Kind.POOLING or (node.kind is Kind.MOVEMENT and len(node.sources) == 1)
    return given if is_moved else None


def is_plain_layer(node: Node) -> bool:
    """Return whether this is a Linear layer or an ungrouped convolution, with a constant weight and bias."""
    if node.kind is not Kind.LAYER or "transpose" in node.op or node.arguments.get("groups", 1) != 1:
        return False
    return len(node["weight"].shape) > 1 and all(source.op == "constant" for source in node.sources[1:])


def unit_axis(layer: Node) -> int:
    """Return the axis, counted from the end, that holds the units of a layer's input and of its output."""
    return 1 - len(layer["weight"].shape)


def weight_and_bias(layer: Node) -> tuple[Tensor, Tensor]:
    """Return those of a plain layer in float64, with zeros for a bias that it lacks."""
    weight = layer["weight"].value.detach().double()
    bias = weight.new_zeros(len(weight))
    return weight, bias if layer["bias"] is None else bias + layer["bias"].value.detach()


def sum_bounds(layer: Node) -> tuple[Tensor, Tensor]:
    """Return the largest size and the lowest bit of each unit's sum, for a layer that reads fixed point."""
    (weight, bias), given = weight_and_bias(layer), layer["input"].type.fixed
    by_input = weight.reshape(*weight.shape[:2], -1)
    sizes = torch.exp2(given.integer_bits).where(given.bits > 0, 0)
    shape, axis = [length or 1 for length in layer["input"].shape], unit_axis(layer)
    sizes, lowest = (
        part.expand(shape).movedim(axis, 0).reshape(shape[axis], -1) for part in (sizes, given.last_bit)
    )
    largest = (by_input.abs() * sizes.amax(1, keepdim=True)).sum((1, 2)) + bias.abs()
    return largest, (last_bits(by_input) + lowest.amin(1, keepdim=True)).amin((1, 2)).minimum(last_bits(bias))
