"""hls4ml's layers, each with types that hold every value exactly, so that only a `quantize` node rounds.

hls4ml keeps an image's channels last, and torch keeps them first. A set of particles is an image of one row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tune_sr.graph.nodes import Node, UnsupportedError
from tune_sr.graph.ops import window
from tune_sr.graph.passes.ranges import is_plain_layer, weight_and_bias
from tune_sr.graph.types import FixedType


@dataclass(eq=False)
class HlsLayer:
    kind: str  # It is the name of hls4ml's class.
    sources: list["HlsLayer"]
    shape: tuple[int, ...]  # It is that of the layer's result.
    types: dict[str, FixedType]
    attributes: dict[str, Any] = field(default_factory=dict)  # They have hls4ml's names.
    rounds: bool = False  # Its result is rounded to the nearest value, with a tie to even, and saturates.
    name: str = ""  # The network names it.

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The numbers of inputs and outputs of the matrix product, which a convolution has at each pixel."""
        *inputs, outputs = self.attributes["weight_data"].shape
        return math.prod(inputs), outputs

    def width(self, name: str) -> int:
        """Return the bits of one of the layer's types, with its sign."""
        return self.types[name].signed + int(self.types[name].bits)

    def precision(self, name: str) -> str:
        """Return one of the layer's types in C++."""
        kind, modes = self.types[name], ",AP_RND_CONV,AP_SAT" if self.rounds else ""
        integer = kind.signed + int(kind.integer_bits)
        return f"ap_{'' if kind.signed else 'u'}fixed<{self.width(name)},{integer}{modes}>"


@dataclass(frozen=True)
class HlsValue:
    """A node's tensor in the firmware. `order` has the node's feature for each place of the result."""

    layer: HlsLayer
    order: np.ndarray

    @property
    def type(self) -> FixedType:
        return self.layer.types["result"]

    @property
    def rows(self) -> np.ndarray:
        """The order, with a row for each pixel or particle."""
        return self.order.reshape(-1, self.layer.shape[-1])

    def then(self, kind: str, result: FixedType, **attributes: Any) -> "HlsValue":
        """Return the result of a layer that treats each place by itself."""
        return replace(
            self, layer=HlsLayer(kind, [self.layer], self.layer.shape, {"result": result}, attributes)
        )


def image_of(node: Node) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the shape and the order of a tensor as hls4ml's image. An image with one axis has one row."""
    shape = (node.shape[1], *[1] * (4 - len(node.shape)), *node.shape[2:])
    return (*shape[1:], shape[0]), np.arange(node.type.size).reshape(shape).transpose(1, 2, 0).ravel()


def grown(kind: FixedType, bits: float) -> FixedType:
    """Return the type with so many more integer bits."""
    return replace(kind, bits=kind.bits + bits, integer_bits=kind.integer_bits + bits)


def flattened(value: HlsValue) -> HlsValue:
    return reshaped(value, (len(value.order),))


def reshaped(value: HlsValue, shape: tuple[int, ...]) -> HlsValue:
    if value.layer.shape == shape:
        return value
    types = {"result": value.type}
    layer = HlsLayer(
        "Reshape", [value.layer], shape, types, {"target_shape": list(shape)}, value.layer.rounds
    )
    return replace(value, layer=layer)


def rounded(value: HlsValue, node: Node, may_fuse: bool) -> HlsValue:
    """Return the value on a `quantize` node's grid. With `may_fuse`, a ReLU ahead does the rounding."""
    kind = node.type.fixed
    assert kind is not None
    _widen(value.layer, float(kind.last_bit.max()) + 1)
    if not kind.is_uniform or not (kind.bits > 0).all():
        return rounded_by_feature(value, node)
    if not (may_fuse and value.layer.kind == "Activation" and not value.layer.rounds):
        value = value.then("Activation", kind.enclosing(), activation="linear")
    value.layer.types, value.layer.rounds = {"result": kind.enclosing()}, True
    return value


def rounded_by_feature(value: HlsValue, node: Node) -> HlsValue:
    kind = node.type.fixed
    assert kind is not None
    bits, integer_bits = (
        part.expand(node.shape[1:]).flatten().long().numpy() for part in (kind.bits, kind.integer_bits)
    )
    kbi = ((bits > 0) * kind.signed, (bits > 0) * (kind.signed + bits), kind.signed + integer_bits)
    mask = tuple(part[value.order].reshape(1, *value.layer.shape) for part in kbi)
    modes: dict[str, Any] = {"RND": "RND_CONV", "SAT": "SAT", "overrides": None, "fusible": False}
    return value.then("FixedPointQuantizer", kind.enclosing(), mask_kbi=mask, **modes)


def _widen(layer: HlsLayer, integer_bits: float) -> None:
    """Widen the results since the last sum, since ap_fixed aborts if it rounds above all its bits."""
    while not layer.rounds:
        result = layer.types["result"]
        layer.types = layer.types | {
            "result": grown(result, max(0, integer_bits - float(result.integer_bits)))
        }
        if layer.kind not in ("Activation", "Reshape", "MaxPooling2D", "AveragePooling2D"):
            return
        (layer,) = layer.sources


def weighted(value: HlsValue, node: Node) -> HlsValue:
    """Return the result of a Linear layer or a convolution."""
    if not is_plain_layer(node):
        raise UnsupportedError(node.called_as + (" with groups" if node["groups"] > 1 else ""))
    if node["input"].op != "quantize" or node.type.fixed is None:
        raise UnsupportedError("a product that is no Linear or convolution layer's own")
    weight, bias = (part.numpy() for part in weight_and_bias(node))
    outputs, inputs = weight.shape[:2]
    if node.op != "linear":
        kernel = weight.reshape(outputs, inputs, -1, weight.shape[-1]).transpose(2, 3, 1, 0)
        (shape, order), sizes = image_of(node), _window(value, node, "filt")
        return HlsValue(_product("Conv2D", value, shape, kernel, bias, node.type.fixed, sizes), order)
    value = flattened(value) if node.type.size == outputs else value
    row, column = np.divmod(value.rows, inputs)
    if column.shape[1] != inputs or (column != column[0]).any() or (row != row[:, :1]).any():
        raise UnsupportedError("a reshaping ahead of a Linear layer on several rows of an event")
    layer = on_each_row(value, weight[:, column[0]].T, bias, node.type.fixed)
    return HlsValue(layer, (row[:, :1] * outputs + np.arange(outputs)).ravel())


def on_each_row(value: HlsValue, matrix: np.ndarray, bias: np.ndarray, sums: FixedType) -> HlsLayer:
    """Return the layer that multiplies a vector, or all rows at once, by a matrix of (inputs, outputs)."""
    (inputs, outputs), shape = matrix.shape, (*value.layer.shape[:-1], matrix.shape[1])
    if len(shape) == 1:
        return _product("Dense", value, shape, matrix, bias, sums, {"n_in": inputs, "n_out": outputs})
    sizes = window_sizes(shape, shape, filt=(1, 1), stride=(1, 1)) | {
        "parallelization_factor": len(value.rows)
    }
    return _product("Conv2D", value, shape, matrix[None, None], bias, sums, sizes)


def _product(
    kind: str,
    value: HlsValue,
    shape: tuple,
    weight: np.ndarray,
    bias: np.ndarray,
    sums: FixedType,
    sizes: dict,
) -> HlsLayer:
    types = {
        name: FixedType.of_values(torch.tensor(part)) for name, part in (("weight", weight), ("bias", bias))
    }
    attributes = sizes | {"n_chan": weight.shape[-2], "weight_data": weight.copy(), "bias_data": bias}
    return HlsLayer(kind, [value.layer], shape, types | {"accum": sums, "result": sums}, attributes)


def window_sizes(source: Sequence[int], result: Sequence[int], **pairs: Sequence[int]) -> dict[str, int]:
    """Return hls4ml's attributes for a window without padding, between images of these shapes."""
    found = dict.fromkeys(("pad_top", "pad_bottom", "pad_left", "pad_right"), 0) | {"n_filt": result[2]}
    for key, pair in ({"in": source, "out": result} | pairs).items():
        found[f"{key}_height"], found[f"{key}_width"] = pair[:2]
    return found


def _window(value: HlsValue, node: Node, prefix: str) -> dict[str, int]:
    """Return hls4ml's attributes for a convolution's or a pooling's window."""
    sizes = window(node.op, node.arguments)
    if max(sizes["dilation"]) > 1 or len(sizes["size"]) not in (1, 2):
        raise UnsupportedError(f"{node.called_as} with dilation, or with three axes")
    shape, order = image_of(node.sources[0])
    if value.layer.shape != shape or not np.array_equal(value.order, order):
        raise UnsupportedError(f"a reshaping ahead of {node.called_as}")
    size, stride = ([1, *sizes[key]][-2:] for key in ("size", "stride"))
    (top, left), (bottom, right) = ([0, *sizes[key]][-2:] for key in ("before", "after"))
    padding = {"pad_top": top, "pad_bottom": bottom, "pad_left": left, "pad_right": right}
    return window_sizes(shape, image_of(node)[0], stride=stride, **{prefix: size}) | padding


def pooled(value: HlsValue, node: Node) -> HlsValue:
    sizes = window(node.op, node.arguments)
    options = node.arguments.get("ceil_mode") or node.arguments.get("divisor_override")
    if sizes["stride"] != sizes["size"] or any(sizes["before"]) or options:
        raise UnsupportedError(f"{node.called_as} with padding, or with windows not side by side")
    shape, order = image_of(node)
    return HlsValue(pooling(value, "avg" in node.op, shape, _window(value, node, "pool")), order)


def pooling(value: HlsValue, is_mean: bool, shape: tuple[int, ...], sizes: dict[str, int]) -> HlsLayer:
    cells = sizes["pool_height"] * sizes["pool_width"]
    halvings = math.log2(cells) if is_mean else 0.0
    if not halvings.is_integer():
        raise UnsupportedError(f"a sum or a mean over {cells} values (a power of two would be exact)")
    result = replace(value.type, bits=value.type.bits + halvings)
    types = {"accum": grown(result, halvings), "result": result}
    return HlsLayer("AveragePooling2D" if is_mean else "MaxPooling2D", [value.layer], shape, types, sizes)
