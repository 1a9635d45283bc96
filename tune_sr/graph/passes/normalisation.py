"""Fold batch normalisation, and other scalings by constants, into the weights of the layers beside them."""

import torch
from torch import Tensor

from tune_sr.graph.nodes import Graph, Node, PerEvent, aten_node, constant
from tune_sr.graph.passes.ranges import infer_ranges, is_plain_layer, sum_bounds, unit_axis, weight_and_bias
from tune_sr.graph.types import FLOAT32_BITS

LARGE_SHIFT = 16.0  # Folded into a bias, a larger shift would cancel digits of a float32.
STATISTICS = ("running_mean", "running_var", "weight", "bias")


def scale_and_shift(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return what a batch normalisation multiplies each channel by and then adds, outside training."""
    scale = (variance.to(dtype) + eps).rsqrt()
    if weight is not None:
        scale = scale * weight.detach()
    shift = -mean * scale
    return scale, shift if bias is None else shift + bias.detach()


def as_affine(node: Node) -> tuple[Node, Tensor, Tensor] | None:
    """Return the source, the scale and the shift in float64, if the node is `source * scale + shift`."""
    if node.op == "batch_norm" and not node["training"] and all(one.is_constant for one in node.sources[1:]):
        mean, variance, weight, bias = (node[name] and node[name].value for name in STATISTICS)
        parts = scale_and_shift(mean, variance, weight, bias, node["eps"], torch.float64)
        scale, shift = (part.view(-1, *[1] * (len(node.shape) - 2)) for part in parts)
        return node["input"], scale, shift
    variable = [source for source in node.sources if not source.is_constant]
    if node.op not in ("add", "sub", "mul", "div") or len(variable) != 1:
        return None
    is_first = node["self"] is variable[0]
    if node.op == "div" and (not is_first or node.arguments.get("rounding_mode")):
        return None
    other = node["other" if is_first else "self"]
    if isinstance(other, PerEvent):
        return None
    other = torch.as_tensor(other.value if isinstance(other, Node) else other, dtype=torch.float64).detach()
    if node.op in ("mul", "div"):
        return variable[0], other if node.op == "mul" else 1 / other, other.new_zeros(())
    signs = (1, 1) if node.op == "add" else (1, -1) if is_first else (-1, 1)
    return variable[0], other.new_tensor(signs[0]), signs[1] * other


def fold_normalisation(graph: Graph) -> Graph:
    """Fold each scaling into a layer beside it. In a quantised network, do so only where no bit changes."""
    graph = infer_ranges(graph)
    uses = graph.uses()
    shared: set[Node] = set()  # Several nodes read these new nodes, so they must stay as they are.

    def fold(old: Node, node: Node) -> Node:
        affine = as_affine(node) if node.type.dtype.is_floating_point else None
        if affine and affine[0].type == node.type:
            source, scale, shift = affine
            if (scale == 1).all() and not shift.any():
                node = source
            elif source not in shared and (layer := _scaling_outputs(source, scale, shift)):
                node = layer
            elif node.op == "batch_norm":
                factor, term = (constant(part.to(node.type.dtype)) for part in (scale, shift))
                scaled = aten_node("mul", node, self=source, other=factor)
                node = aten_node("add", node, self=scaled, other=term)
        while node.op == "linear" and node["input"] not in shared and (layer := _scaling_inputs(node)):
            node = layer
        if uses[old] > 1:
            shared.add(node)
        return node

    return graph.rewritten(fold)


def with_parameters(layer: Node, weight: Tensor, bias: Tensor) -> Node:
    """Return the layer with another weight and bias, in its own number type."""
    shape, dtype = list(layer.shape), layer.type.dtype
    shape[unit_axis(layer)] = len(weight)
    return layer.changed(shape, weight=constant(weight.to(dtype)), bias=constant(bias.to(dtype)))


def _by_unit(values: Tensor, axis: int, units: int) -> Tensor | None:
    """Return one value for each unit along the axis, unless the values also vary along another axis."""
    rows = (values * values.new_ones(units, *[1] * (-axis - 1))).movedim(axis, 0).reshape(units, -1)
    return rows[:, 0] if (rows == rows[:, :1]).all() and rows.isfinite().all() else None


def _scaling_outputs(layer: Node, scales: Tensor, shifts: Tensor) -> Node | None:
    """Return a layer whose outputs are those of this one, scaled and shifted, if there is such a layer."""
    if not is_plain_layer(layer):
        return None
    weight, bias = weight_and_bias(layer)
    scale, shift = (_by_unit(part, unit_axis(layer), len(weight)) for part in (scales, shifts))
    if scale is None or shift is None:
        return None
    weight, bias = weight * scale.view(-1, *[1] * (weight.ndim - 1)), bias * scale + shift
    if layer["input"].type.fixed is None:
        return with_parameters(layer, weight, bias) if shift.abs().max() <= LARGE_SHIFT else None
    largest, lowest = sum_bounds(layer.changed(weight=constant(weight), bias=constant(bias)))
    fits = (torch.frexp(largest).exponent - lowest <= FLOAT32_BITS).all()
    is_exact = fits and (torch.frexp(scale).mantissa.abs() == 0.5).all()
    return with_parameters(layer, weight, bias) if is_exact else None


def _scaling_inputs(layer: Node) -> Node | None:
    """Return a Linear layer that takes over the scaling which this one reads, if there is one."""
    read = layer["input"]
    if not is_plain_layer(layer) or not (affine := as_affine(read)):
        return None
    source, (weight, bias) = affine[0], weight_and_bias(layer)
    scale, shift = (_by_unit(part, -1, weight.shape[1]) for part in affine[1:])
    if scale is None or shift is None or source.type != read.type or source.type.fixed:
        return None
    if (shift.abs() * weight.abs().amax(0).clamp(min=1) > LARGE_SHIFT).any():
        return None
    return with_parameters(layer, weight * scale, bias + weight @ shift).changed(input=source)
