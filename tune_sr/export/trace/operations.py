"""The torch functions that can be exported, each as nodes. The arguments have torch's names and order.

A tensor that depends on the inputs arrives as an Operand, and any other as an array.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tune_sr.export.trace import nodes
from tune_sr.export.trace.nodes import Function, Node, UnsupportedError

_MOST_ROWS = 512  # of one event that share a layer: each is written out

# These read no values.
QUERIES = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "len", "stride", "dtype", "device", "layout"}
    | {"is_contiguous", "is_floating_point", "is_cpu", "is_cuda", "is_nested", "is_sparse", "requires_grad"}
    | {"new_zeros", "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like", "full_like"}
)
_COPIES = ("clone", "contiguous", "detach", "data", "cpu", "float", "double", "to", "type", "type_as")
_REARRANGEMENTS = (
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "movedim", "t", "T", "mT", "flip", "roll", "expand", "expand_as"),
    *("getitem", "index_select", "narrow", "select", "split", "chunk", "unbind", "repeat"),
    *("cat", "concat", "concatenate", "stack", "hstack", "column_stack"),
)
# These change no values. For each: whether the elements also stay in their places.
MOVEMENTS = dict.fromkeys(_COPIES, True) | dict.fromkeys(_REARRANGEMENTS, False)


@dataclass(frozen=True)
class Operand:
    node: Node
    shape: tuple[int, ...]  # of one event
    in_double: bool = False

    @property
    def places(self) -> np.ndarray:
        return np.arange(self.node.width).reshape(self.shape)

    def taken(self, places: np.ndarray) -> "Operand":
        if np.array_equal(places.ravel(), self.places.ravel()):
            return Operand(self.node, places.shape)
        return Operand(nodes.Select(places.size, (self.node,), places.ravel()), places.shape)

    def axis(self, dim: int, operation: str) -> int:
        """The axis of one event that is this axis of the batch."""
        axis = dim % (len(self.shape) + 1) - 1
        if axis < 0:
            raise UnsupportedError(f"{operation} across the events of a batch")
        return axis

    def affine(self, scale: Any, shift: Any, *, normalises: bool = False) -> "Operand":
        scale, shift = _for_one_event(scale, self), _for_one_event(shift, self)
        shape = np.broadcast_shapes(self.shape, scale.shape, shift.shape)
        source = self.taken(np.broadcast_to(self.places, shape)).node
        scale, shift = np.broadcast_to(scale, shape).ravel(), np.broadcast_to(shift, shape).ravel()
        return Operand(nodes.Affine(source.width, (source,), scale, shift, normalises), shape)

    def apply(self, name: str, *parameters: float) -> "Operand":
        if any(np.size(parameter) != 1 or isinstance(parameter, Operand) for parameter in parameters):
            raise UnsupportedError(f"{name} with a tensor as its parameter")
        function = Function(name, tuple(np.asarray(parameter, float).item() for parameter in parameters))
        return Operand(nodes.Activation(self.node.width, (self.node,), function), self.shape)

    def along(self, axis: int, layer: Callable[[Node], Node]) -> "Operand":
        """With the layer applied to each row along this axis."""
        places = np.moveaxis(self.places, axis, -1)
        rows = places.reshape(-1, places.shape[-1])
        if len(rows) > _MOST_ROWS:
            raise UnsupportedError(f"one layer on more than {_MOST_ROWS} rows of an event")
        results = tuple(layer(self.taken(row).node) for row in rows)
        width = len(results) * results[0].width
        joined = results[0] if len(results) == 1 else nodes.Select(width, results, np.arange(width))
        output = Operand(joined, (*places.shape[:-1], results[0].width))
        return output.taken(np.moveaxis(output.places, -1, axis))


def _for_one_event(constant: Any, beside: Operand) -> np.ndarray:
    values = np.asarray(constant, float)
    if values.ndim <= len(beside.shape):
        return values
    if values.ndim > len(beside.shape) + 1 or (values != values[:1]).any():
        raise UnsupportedError("a constant that differs between the events of a batch")
    return values[0]


def _pair(kind: type[Node], left: Operand, right: Operand) -> Operand:
    if len(left.shape) != len(right.shape):
        raise UnsupportedError("broadcasting across the events of a batch")
    shape = np.broadcast_shapes(left.shape, right.shape)
    sources = tuple(side.taken(np.broadcast_to(side.places, shape)).node for side in (left, right))
    return Operand(kind(math.prod(shape), sources), shape)


def _mul(input: Any, other: Any) -> Any:
    if not isinstance(input, Operand):
        return other.affine(input, 0) if isinstance(other, Operand) else input * other
    return _pair(nodes.Product, input, other) if isinstance(other, Operand) else input.affine(other, 0)


def _add(input: Any, other: Any, *, alpha: float = 1) -> Operand:
    other = other if alpha == 1 else _mul(other, alpha)
    if not isinstance(input, Operand):
        return other.affine(1, input)
    return _pair(nodes.Sum, input, other) if isinstance(other, Operand) else input.affine(1, other)


def _sub(input: Any, other: Any, *, alpha: float = 1) -> Operand:
    return _add(input, other, alpha=-alpha)


def _div(input: Any, other: Any) -> Operand:
    with np.errstate(divide="ignore"):
        inverse = other.apply("reciprocal") if isinstance(other, Operand) else 1 / np.asarray(other, float)
    return _mul(input, inverse)


def _pow(input: Any, exponent: Any) -> Operand:
    names = {2: "square", 0.5: "sqrt", -1: "reciprocal"}
    if not isinstance(exponent, int | float) or exponent not in names:
        raise UnsupportedError("pow with an exponent other than 2, 0.5 or -1")
    return input.apply(names[exponent])


def _linear(input: Any, weight: Any, bias: Any = None) -> Operand:
    if isinstance(weight, Operand) or isinstance(bias, Operand) or weight.ndim != 2 or not input.shape:
        raise UnsupportedError("a matrix product other than a Linear layer's")
    biases = np.zeros(len(weight)) + (0 if bias is None else bias)
    return input.along(-1, lambda row: nodes.Linear(len(weight), (row,), weight, biases))


def _matmul(input: Any, other: Any) -> Operand:
    return _linear(input, other if isinstance(other, Operand) else other.T)


def _batch_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = 1,
    bias: Any = 0,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operand:
    statistics = (running_mean, running_var, weight, bias)
    if training or any(value is None or isinstance(value, Operand) for value in statistics):
        raise UnsupportedError("batch_norm without running statistics")
    by_channel = (-1, *[1] * (len(input.shape) - 1))
    scale = weight / np.sqrt(running_var + eps)
    return input.affine(
        scale.reshape(by_channel), (bias - running_mean * scale).reshape(by_channel), normalises=True
    )


def _dropout(input: Operand, p: float = 0.5, training: bool = True) -> Operand:
    if training and p:
        raise UnsupportedError("dropout outside training")
    return input


def _softmax(logarithm: bool) -> Callable[..., Operand]:
    def softmax(input: Operand, dim: int, _stacklevel: int = 3) -> Operand:
        return input.along(
            input.axis(dim, "softmax"), lambda row: nodes.Softmax(row.width, (row,), logarithm)
        )

    return softmax


def _sum(input: Operand, dim: int | Sequence[int] = 0, keepdim: bool = False) -> Operand:
    axes = tuple(input.axis(one, "a sum or a mean") for one in np.ravel(dim).tolist() or [0])
    places = np.moveaxis(input.places, axes, range(len(axes)))
    terms = places.reshape(-1, *places.shape[len(axes) :])
    sources = tuple(input.taken(term).node for term in terms)
    shape = input.places.sum(axes, keepdims=keepdim).shape
    return Operand(nodes.Sum(sources[0].width, sources), shape)


def _mean(input: Operand, dim: int | Sequence[int] = 0, keepdim: bool = False) -> Operand:
    total = _sum(input, dim, keepdim)
    return total.affine(total.node.width / input.node.width, 0)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Operand:
    if not isinstance(input, Operand):
        raise UnsupportedError("clamp with a tensor as its bound")
    if min is not None and np.any(min != -math.inf):
        input = input.apply("at_least", min)
    if max is not None and np.any(max != math.inf):
        input = input.apply("at_most", max)
    return input


def _prelu(input: Any, weight: Any) -> Operand:
    if isinstance(weight, Operand):
        raise UnsupportedError("prelu with computed slopes")
    if weight.size == 1:
        return input.apply("leaky_relu", weight)
    slopes = weight.reshape(-1, *[1] * (len(input.shape) - 1))
    return _add(input.apply("relu"), input.apply("at_most", 0).affine(slopes, 0))


def _to_grid(input: Operand, step: np.ndarray, low: np.ndarray, high: np.ndarray) -> Operand:
    step, low, high = (np.broadcast_to(values, input.shape).ravel() for values in (step, low, high))
    return Operand(
        nodes.Round(input.node.width, (input.node,), step, low, high, input.in_double), input.shape
    )


def _interpolate(input: Operand, *, mode: str, antialias: bool = False, **sizes: Any) -> Operand:
    if mode != "nearest":
        raise UnsupportedError(f"interpolate with the mode {mode}")
    places = torch.nn.functional.interpolate(torch.from_numpy(input.places)[None].double(), **sizes)
    return input.taken(places[0].long().numpy())


def _two(value: Any, axes: int, missing: int) -> tuple[int, ...]:
    """For the rows and the columns, from one number or one for each axis."""
    return (*[missing] * (2 - axes), *np.broadcast_to(value, axes).tolist())


def _image(input: Operand, axes: int, name: str) -> tuple[int, ...]:
    if len(input.shape) != axes + 1:
        raise UnsupportedError(f"{name} across the events of a batch")
    return (input.shape[0], *_two(input.shape[1:], axes, 1))


def _convolution(axes: int) -> Callable[..., Operand]:
    name = f"conv{axes}d"

    def convolution(
        input: Operand,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Operand:
        if isinstance(weight, Operand) or isinstance(bias, Operand) or groups != 1 or np.max(dilation) != 1:
            raise UnsupportedError(f"{name} with groups, dilation or computed weights")
        image, size, steps = _image(input, axes, name), _two(weight.shape[2:], axes, 1), _two(stride, axes, 1)
        if padding == "same":
            added = tuple(length - 1 for length in size)
        else:
            added = tuple(2 * side for side in _two(0 if padding == "valid" else padding, axes, 0))
        lengths = (np.add(image[1:], added) - size) // steps + 1
        shape = (len(weight), *lengths.tolist())
        node = nodes.Convolution(
            *(math.prod(shape), (input.node,), name, image, shape, size, steps),
            weight=weight.reshape(*weight.shape[:2], *size),
            bias=np.zeros(len(weight)) + (0 if bias is None else bias),
            padding=tuple(side for total in added for side in (total // 2, total - total // 2)),
        )
        return Operand(node, (shape[0], *shape[-axes:]))

    return convolution


def _pooled(input: Operand, axes: int, name: str, size: tuple[int, ...]) -> Operand:
    image = _image(input, axes, name)
    shape = (image[0], image[1] // size[0], image[2] // size[1])
    node = nodes.Pooling(math.prod(shape), (input.node,), name, image, shape, size, size, "avg" in name)
    return Operand(node, (shape[0], *shape[-axes:]))


def _pooling(name: str, axes: int) -> Callable[..., Operand]:
    def pooling(
        input: Operand, kernel_size: Any, stride: Any = None, padding: Any = 0, *rest: Any, **named: Any
    ) -> Operand:
        keys = (
            ("ceil_mode", "count_include_pad", "divisor_override")
            if "avg" in name
            else ("dilation", "ceil_mode")
        )
        options = dict(zip(keys, rest, strict=False)) | named
        size = _two(kernel_size, axes, 1)
        is_tiled = _two(stride or kernel_size, axes, 1) == size and np.max(options.get("dilation", 1)) == 1
        if not is_tiled or np.any(padding) or options.get("ceil_mode") or options.get("divisor_override"):
            raise UnsupportedError(f"{name} with padding, or with windows that are not side by side")
        return _pooled(input, axes, name, size)

    return pooling


def _adaptive_pooling(name: str, axes: int) -> Callable[..., Operand]:
    def pooling(input: Operand, output_size: Any, return_indices: bool = False) -> Operand:
        size, left = np.divmod(
            _image(input, axes, name)[1:], [one or 1 for one in _two(output_size, axes, 1)]
        )
        if left.any():
            raise UnsupportedError(f"{name} with windows that overlap")
        return _pooled(input, axes, name, tuple(size.tolist()))

    return pooling


def _plain(name: str) -> Callable[[Operand], Operand]:
    return lambda input: input.apply(name)


_PLAIN = (
    *("relu", "silu", "sigmoid", "tanh", "mish", "softsign", "hardswish", "hardsigmoid", "log_sigmoid"),
    *("abs", "sign", "sqrt", "square", "reciprocal", "exp", "expm1", "log", "log1p"),
)
_POOLINGS = {"max_pool1d": 1, "max_pool2d": 2, "avg_pool1d": 1, "avg_pool2d": 2}
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

OPERATIONS: dict[str, Callable[..., Operand]] = {
    **{name: _plain(name) for name in _PLAIN},
    **dict.fromkeys(("add", "radd", "iadd"), _add),
    **dict.fromkeys(("sub", "isub", "subtract"), _sub),
    **dict.fromkeys(("mul", "rmul", "imul", "multiply"), _mul),
    **dict.fromkeys(("div", "idiv", "truediv", "itruediv", "divide", "true_divide"), _div),
    **dict.fromkeys(("matmul", "mm"), _matmul),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"), _dropout),
    **{f"conv{axes}d": _convolution(axes) for axes in (1, 2)},
    **{name: _pooling(name, axes) for name, axes in _POOLINGS.items()},
    **{f"adaptive_{name}": _adaptive_pooling(f"adaptive_{name}", axes) for name, axes in _POOLINGS.items()},
    "interpolate": _interpolate,
    "to_grid": _to_grid,
    "linear": _linear,
    "batch_norm": _batch_norm,
    "softmax": _softmax(logarithm=False),
    "log_softmax": _softmax(logarithm=True),
    "sum": _sum,
    "mean": _mean,
    "pow": _pow,
    "prelu": _prelu,
    "rsub": lambda input, other: _sub(other, input),
    "rdiv": lambda input, other: _div(other, input),
    "rtruediv": lambda input, other: _div(other, input),
    "neg": lambda input: input.affine(-1, 0),
    "log10": lambda input: input.apply("log").affine(1 / math.log(10), 0),
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "relu6": lambda input: _clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: _clamp(input, min_val, max_val),
    "leaky_relu": lambda input, negative_slope=0.01: input.apply("leaky_relu", negative_slope),
    "elu": lambda input, alpha=1.0: input.apply("elu", alpha, 1),
    "celu": lambda input, alpha=1.0: input.apply("elu", alpha, 1 / alpha),
    "selu": lambda input: input.apply("elu", _SELU_ALPHA, 1).affine(_SELU_SCALE, 0),
    "gelu": lambda input, approximate="none": input.apply("gelu" if approximate == "none" else "gelu_tanh"),
    "softplus": lambda input, beta=1.0, threshold=20.0: input.apply("softplus", beta, threshold),
}
