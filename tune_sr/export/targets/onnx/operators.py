"""The ONNX operators for each operation of the graph.

An entry is the name of one operator, or a function of the writer and the operation's arguments. It returns
the name of its result, or None for arguments that it does not serve.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tune_sr.graph.nodes import Node
from tune_sr.graph.ops import window

_LAST = 2**63 - 1
_SAME_NAME = "add sub mul pow where abs sign sqrt reciprocal exp log round sin cos asinh relu sigmoid tanh"
_REDUCTIONS = {"sum": "Sum", "mean": "Mean", "amax": "Max", "amin": "Min"}


def _gelu(w: Any, x: str, approximate: str) -> str:
    if approximate == "none":
        return w("Mul", w("Mul", x, w("Add", w("Erf", w("Div", x, math.sqrt(2))), 1)), 0.5)
    cubic = w("Add", x, w("Mul", w("Mul", w("Mul", x, x), x), 0.044715))
    return w("Mul", x, w("Sigmoid", w("Mul", cubic, math.sqrt(8 / math.pi))))


def _elu(w: Any, x: str, alpha: float, scale: float, rate: float) -> str | None:
    if scale == rate == 1:
        return w("Elu", x, alpha=float(alpha))
    return w("Selu", w("Mul", x, rate), alpha=float(alpha * rate), gamma=scale / rate) if rate > 0 else None


def _clamp(w: Any, x: str, low: Any, high: Any) -> str:
    # In float64, onnxruntime fuses a Relu and a Clip into an invalid graph.
    if w.dtype is torch.float32 and not any(bound.shape for bound in w.node.sources[1:]):
        return w("Clip", x, low, high)
    x = x if low is None else w("Max", x, low)
    return x if high is None else w("Min", x, high)


def round_to_grid(w: Any, x: str, step: str, low: str, high: str) -> str:
    return w("Mul", w("Round", w("Div", _clamp(w, x, low, high), step)), step)


def _divide(w: Any, x: Any, y: Any, rounding_mode: str | None = None) -> str | None:
    is_plain = rounding_mode == (None if w.dtype.is_floating_point else "trunc")
    return w("Div", x, y) if is_plain else None


def _softplus(w: Any, x: str, beta: float, _: float) -> str:
    return w("Softplus", x) if beta == 1 else w("Div", w("Softplus", w("Mul", x, beta)), beta)


def _linear(w: Any, x: Node, weight: Node, bias: Node | None) -> str | None:
    if len(weight.shape) != 2:
        return None
    matrix = w.parameter(weight.value.t()) if weight.op == "constant" else w("Transpose", weight)
    product = w("MatMul", x, matrix)
    return product if bias is None else w("Add", product, w.parameter(bias))


def _windowed(operator: str, w: Any, x: Node, *_: Any) -> str | None:
    """Write a convolution or a pooling."""
    given = w.node.arguments
    sizes, operands = window(w.node.op, given), [w.parameter(one) for one in w.node.sources[1:]]
    if given.get("ceil_mode") or given.get("divisor_override") or len(x.shape) != len(sizes["size"]) + 2:
        return None
    attributes = {"kernel_shape": sizes["size"], "strides": sizes["stride"]}
    attributes["pads"] = sizes["before"] + sizes["after"]
    if "dilation" in given:
        attributes["dilations"] = sizes["dilation"]
    attributes |= {key: given[key] for key in ("output_padding", "count_include_pad") if key in given}
    attributes |= {"group": given["groups"]} if "groups" in given else {}
    return w(operator, x, *operands, **attributes)


def _reduced(operator: str, w: Any, x: str) -> str:
    given = w.node.arguments
    axes = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or None
    return w(operator, x, axes, keepdims=int(bool(given.get("keepdim"))))


def _reduction(operator: str, w: Any, x: Node, *_: Any) -> str:
    return _reduced(operator, w, w.read(x, w.dtype))


def _of_flags(operator: str, w: Any, x: Node, *_: Any) -> str:
    """Write `any` or `all` as the largest or the smallest flag."""
    flags = w("Cast", w.read(x, torch.bool), to=w.element_type(torch.int32))
    return w("Cast", _reduced(operator, w, flags), to=w.element_type(w.dtype))


def _logical(operator: str, w: Any, *flags: Any) -> str | None:
    return w(operator, *flags) if w.dtype is torch.bool else None


def _concatenate(w: Any, parts: list[Node], dim: int) -> str:
    return w("Concat", *(w.read(part, w.dtype) for part in parts if 0 not in part.shape), axis=dim)


def _pad(w: Any, x: Node, sides: list[int], value: float) -> str:
    sides = [*sides, *[0] * (2 * len(x.shape) - len(sides))]
    return w("Pad", x, sides[-2::-2] + sides[::-2], value)


def _upsample(w: Any, x: Node, *_: Any) -> str:
    sizes = w("Concat", w("Shape", x, end=2), list(w.node.shape[2:]), axis=0)
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return w("Resize", x, None, None, sizes, mode="nearest", **modes)


def _index(w: Any, x: Node, indices: list[Node | None]) -> str | None:
    *skipped, index = indices
    is_plain = not any(skipped) and index is not None and index.type.dtype in (torch.int32, torch.int64)
    return w("Gather", x, index, axis=len(skipped)) if is_plain else None


def _index_put(w: Any, x: Node, indices: list[Any], values: Node, accumulate: bool) -> str | None:
    is_plain = len(x.shape) == len(values.shape) == 1 and indices[0].type.dtype is not torch.bool
    if accumulate or not is_plain:
        return None
    return w("ScatterElements", x, w.read(indices[0], torch.int64), values)


def _scatter(
    w: Any, x: Node, dim: int, index: Node, source: Any, how: str = "", itself: bool = True
) -> str | None:
    reduction = {"": "none", "sum": "add", "amax": "max", "amin": "min"}.get(how)
    if not (reduction and itself and isinstance(source, Node) and source.shape == index.shape):
        return None
    return w("ScatterElements", x, index, source, axis=dim, reduction=reduction)


def _take(w: Any, flat: Node, index: Node) -> str:
    """Write `flat[index]` with GatherElements, which is several times quicker than Gather here."""
    picked = w("GatherElements", flat, w("Reshape", index, [-1]))
    return w("Reshape", picked, w("Shape", index), allowzero=1)


def _layer_norm(w: Any, x: Node, shape: list[int], weight: Any, bias: Any, eps: float, _: bool) -> str:
    scale = weight or w.constant(torch.ones(shape, dtype=w.dtype))
    return w("LayerNormalization", x, scale, bias, axis=-len(shape), epsilon=eps)


def _select(w: Any, x: Node, dim: int, index: Any) -> str | None:
    return w("Gather", x, w.constant(torch.tensor(index)), axis=dim) if isinstance(index, int) else None


OPERATORS: dict[str, str | Callable[..., str | None]] = {
    **{name: name.title() for name in _SAME_NAME.split()},
    **{"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"},
    **{"maximum": "Max", "minimum": "Min", "hardswish": "HardSwish", "matmul": "MatMul", "bmm": "MatMul"},
    **{f"conv{n}d": partial(_windowed, "Conv") for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": partial(_windowed, "ConvTranspose") for n in (1, 2, 3)},
    **{f"max_pool{n}d": partial(_windowed, "MaxPool") for n in (1, 2, 3)},
    **{f"avg_pool{n}d": partial(_windowed, "AveragePool") for n in (1, 2, 3)},
    **{f"upsample_nearest{n}d": _upsample for n in (1, 2, 3)},
    **{name: partial(_reduction, f"Reduce{how}") for name, how in _REDUCTIONS.items()},
    **{f"bitwise_{name}": partial(_logical, name.title()) for name in ("and", "or", "not")},
    "any": partial(_of_flags, "ReduceMax"),
    "all": partial(_of_flags, "ReduceMin"),
    "ne": lambda w, x, y: w("Not", w("Equal", x, y)),
    "div": _divide,
    "clamp": _clamp,
    "quantize": round_to_grid,
    "square": lambda w, x: w("Mul", x, x),
    "expm1": lambda w, x: w("Sub", w("Exp", x), 1),
    "log1p": lambda w, x: w("Log", w("Add", x, 1)),
    "leaky_relu": lambda w, x, slope: w("LeakyRelu", x, alpha=float(slope)),
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda w, x: w("Mul", x, w("Sigmoid", x)),
    "mish": lambda w, x: w("Mul", x, w("Tanh", w("Softplus", x))),
    "log_sigmoid": lambda w, x: w("Neg", w("Softplus", w("Neg", x))),
    "softplus": _softplus,
    "hardsigmoid": lambda w, x: w("HardSigmoid", x, alpha=1 / 6),
    "linear": _linear,
    "layer_norm": _layer_norm,
    "softmax": lambda w, x, dim, _: w("Softmax", w.read(x, w.dtype), axis=dim),
    "log_softmax": lambda w, x, dim, _: w("LogSoftmax", w.read(x, w.dtype), axis=dim),
    "cumsum": lambda w, x, dim, _: w("CumSum", w.read(x, w.dtype), w.constant(torch.tensor(dim))),
    "reshape": lambda w, x, shape: w("Reshape", x, shape),
    "permute": lambda w, x, order: w("Transpose", x, perm=[axis % len(order) for axis in order]),
    "slice": lambda w, x, dim, start, end, step: w(
        "Slice", x, [start or 0], [_LAST if end is None else end], [dim], [step]
    ),
    "select": _select,
    "cat": _concatenate,
    "expand": lambda w, x, size, _: w("Expand", x, [1 if length == -1 else length for length in size]),
    "repeat": lambda w, x, times: w("Tile", x, times) if len(times) == len(x.shape) else None,
    "constant_pad_nd": _pad,
    "index": _index,
    "index_select": lambda w, x, dim, index: w("Gather", x, index, axis=dim) if index.shape else None,
    "embedding": lambda w, table, index, *_: w("Gather", table, index),
    "gather": lambda w, x, dim, index, _: w("GatherElements", x, index, axis=dim),
    "take": _take,
    "index_put": _index_put,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, how="sum"),
    "scatter_reduce": _scatter,
    "nonzero": lambda w, x: w("Transpose", w("NonZero", x)),
    "full": lambda w, size, value, *_: w.filled(size, value),
    "full_like": lambda w, x, value, *_: w.filled(w("Shape", x), value),
}
