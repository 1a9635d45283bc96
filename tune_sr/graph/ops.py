"""The table of the operations that passes and export targets know.

An operation has the name and the arguments of its operator in `torch.ops.aten`, which also computes it and
so decides its shape and its number type. Its kind says what it costs, what range its values have, and how
dead units pass through it. The recorder breaks any other operator into known ones where torch or `REWRITES`
says how, and otherwise keeps it as an opaque node.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

aten = torch.ops.aten


class Kind(Enum):
    ELEMENTWISE = auto()  # Each element follows from the same element of each source, after broadcasting.
    MOVEMENT = auto()  # Elements change their places, and keep their values.
    LAYER = auto()  # It multiplies `input` by `weight` and adds `bias`.
    PRODUCT = auto()  # It is a matrix product, which counts as a cost if one factor is a parameter.
    RECURRENT = auto()  # Each matrix in `params` meets each step of each sequence once.
    POOLING = auto()  # A window moves over the last one, two or three axes.
    OTHER = auto()  # Only the targets know what it does.
    OPAQUE = auto()  # It is not in the table.


_NAMES = {
    Kind.ELEMENTWISE: """
        add sub mul div maximum minimum clamp where eq ne gt ge lt le cast quantize affine
        bitwise_and bitwise_or bitwise_xor bitwise_not round floor ceil trunc
        abs sign sqrt square reciprocal exp expm1 log log1p asinh pow erf sin cos tan asin acos atan atan2
        relu leaky_relu elu gelu silu mish sigmoid log_sigmoid tanh softplus hardswish hardsigmoid
    """,
    Kind.MOVEMENT: """
        reshape permute slice select cat expand repeat flip roll index index_select overwrite gather_features
        upsample_nearest1d upsample_nearest2d upsample_nearest3d
        reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
        pixel_shuffle pixel_unshuffle channel_shuffle diagonal unfold
    """,
    Kind.LAYER: "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    Kind.PRODUCT: "matmul mm bmm addmm baddbmm",
    Kind.RECURRENT: "lstm gru rnn_tanh rnn_relu",
    Kind.POOLING: "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d",
    Kind.OTHER: """
        input constant full full_like take batch_norm layer_norm softmax log_softmax sum mean amax amin
        embedding gather lookup topk
    """,
}
OPS = {name: kind for kind, names in _NAMES.items() for name in names.split()}

# The recorder leaves out the copies, and writes the operators that only change a shape as `reshape`.
COPIES = {"clone", "alias", "detach", "lift_fresh"}
RESHAPES = {"reshape", "view", "_unsafe_view", "flatten", "squeeze", "unsqueeze"}


def take(flat: Tensor, index: Tensor) -> Any:
    """Return `flat[index]` for a tensor with one axis, several times quicker than indexing does."""
    if has_torch_function((flat,)):  # The recorder then sees one operation.
        return handle_torch_function(take, (flat,), flat, index)
    return flat.index_select(0, index.flatten()).view_as(index)


def cast(self: Tensor, dtype: torch.dtype) -> Tensor:
    return self.to(dtype)


def overwrite(self: Tensor, src: Tensor, place: Sequence[Any], written: Sequence[Any], size: int) -> Tensor:
    """Return `self` after a write into its memory of this size. The two layouts are those of `as_strided`."""
    memory, positions = self.new_zeros(size), torch.arange(size, device=self.device)
    memory[positions.as_strided(*place)] = self
    memory[positions.as_strided(*written)] = src
    return memory[positions.as_strided(*place)]


def _transpose(x: Tensor, first: int = 0, second: int = -1) -> Any:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _stack(parts: list[Tensor], dim: int) -> Tensor:
    shape, dim = parts[0].shape, dim % (parts[0].ndim + 1)
    if dim == len(shape):
        return torch.cat([part.unsqueeze(dim) for part in parts], dim)
    return torch.cat(parts, dim).reshape(*shape[:dim], len(parts), *shape[dim:])


def _split(x: Tensor, sizes: int | list[int], dim: int) -> list[Tensor]:
    sizes = [sizes] * max(1, math.ceil(x.shape[dim] / (sizes or 1))) if isinstance(sizes, int) else sizes
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _pow(x: Any, exponent: Any) -> Any:
    known = {2: torch.square, 0.5: torch.sqrt, -1: torch.reciprocal}
    return known[exponent](x) if not isinstance(exponent, Tensor) and exponent in known else NotImplemented


def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    if slopes.numel() == 1:
        return aten.leaky_relu(x, slopes.item())
    return x.relu() + x.clamp(max=0) * slopes.view(-1, *[1] * (x.ndim - 2))


def _adaptive(pool: Callable[..., Any]) -> Callable[..., Any]:
    def rewrite(x: Tensor, sizes: list[int]) -> Any:
        pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
        return NotImplemented if any(a % b for a, b in pairs) else pool(x, [a // b for a, b in pairs])

    return rewrite


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, *rest: Any
) -> Any:
    is_causal, scale, shares_keys = rest
    if dropout or shares_keys or query.is_nested:
        return NotImplemented
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores.softmax(-1) @ value
    is_open = mask if mask.dtype is torch.bool else mask != -math.inf
    scores = torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask
    # torch gives zeros for a query whose keys are all masked.
    return torch.where(is_open.to(scores.dtype).amax(-1, keepdim=True) > 0, scores.softmax(-1) @ value, 0)


def _full(
    like: Tensor | None, size: list[int], value: Any, dtype: Any, _: Any, device: Any, *rest: Any
) -> Any:
    dtype = dtype or (torch.get_default_dtype() if like is None else like.dtype)
    return torch.full(size, value, dtype=dtype, device=device or (None if like is None else like.device))


# Each computes an operator from known ones, given all of its arguments. NotImplemented keeps the operator.
REWRITES: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha: NotImplemented if alpha == 1 else x + y * alpha,
    "sub": lambda x, y, alpha: NotImplemented if alpha == 1 else x - y * alpha,
    "rsub": lambda x, y, alpha: x * -alpha + y,
    "neg": lambda x: x * -1,
    "pow": _pow,
    "log10": lambda x: x.log() * (1 / math.log(10)),
    "clamp_min": lambda x, low: x.clamp(min=low),
    "clamp_max": lambda x, high: x.clamp(max=high),
    "hardtanh": lambda x, low, high: x.clamp(low, high),
    "celu": lambda x, alpha: aten.elu(x, alpha, 1, 1 / alpha),
    "prelu": _prelu,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "max": lambda x, *axis: (x.amax(*axis), x.argmax(*axis)) if len(axis) == 2 else NotImplemented,
    "min": lambda x, *axis: (x.amin(*axis), x.argmin(*axis)) if len(axis) == 2 else NotImplemented,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "logical_xor": lambda x, y: x.bool() ^ y.bool(),
    "logical_not": lambda x: ~x.bool(),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "_unsafe_index": aten.index,
    "scaled_dot_product_attention": _attention,
    "t": _transpose,
    "transpose": _transpose,
    "stack": _stack,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda x, dim: [x.select(dim, n) for n in range(x.shape[dim])],
    "copy": lambda x, source, _: source.to(x).expand(x.shape).clone(),
    "fill": lambda x, value: (value.to(x) if isinstance(value, Tensor) else x.new_tensor(value)).expand_as(x),
    "adaptive_avg_pool1d": _adaptive(aten.avg_pool1d),
    "adaptive_avg_pool2d": _adaptive(aten.avg_pool2d),
    "adaptive_max_pool1d": _adaptive(lambda *a: (aten.max_pool1d(*a), aten.max_pool1d_with_indices(*a)[1])),
    "adaptive_max_pool2d": _adaptive(lambda *a: (aten.max_pool2d(*a), aten.max_pool2d_with_indices(*a)[1])),
    "zeros": lambda size, *rest: _full(None, size, 0, *rest) if len(rest) == 4 else NotImplemented,
    "ones": lambda size, *rest: _full(None, size, 1, *rest) if len(rest) == 4 else NotImplemented,
    "new_zeros": lambda x, size, *rest: _full(x, size, 0, *rest),
    "new_ones": lambda x, size, *rest: _full(x, size, 1, *rest),
    "new_empty": lambda x, size, *rest: _full(x, size, 0, *rest),
    "new_full": _full,
    "empty_like": lambda x, dtype, *_: torch.full_like(x, 0, dtype=dtype),
    "zeros_like": lambda x, dtype, *_: torch.full_like(x, 0, dtype=dtype),
    "ones_like": lambda x, dtype, *_: torch.full_like(x, 1, dtype=dtype),
}


def window(op: str, arguments: dict[str, Any]) -> dict[str, list[int]]:
    """Return a convolution's or a pooling's `size`, `stride`, `dilation` and padding `before` and `after`."""
    axes = int(op[-2])

    def each(values: Sequence[int]) -> list[int]:
        return list(values) * (axes // len(values))

    size = each(arguments["weight"].shape[2:] if "weight" in arguments else arguments["kernel_size"])
    stride, dilation = each(arguments["stride"] or size), each(arguments.get("dilation", [1]))
    padding = arguments["padding"]
    if isinstance(padding, str):
        added = [gap * (length - 1) * (padding == "same") for gap, length in zip(dilation, size, strict=True)]
    else:
        added = [2 * side for side in each(padding)]
    before, after = [total // 2 for total in added], [total - total // 2 for total in added]
    return {"size": size, "stride": stride, "dilation": dilation, "before": before, "after": after}
