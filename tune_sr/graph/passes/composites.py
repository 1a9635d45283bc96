"""Formulas for the operations that `per_event` computes from simpler ones.

Unlike those of `ops.REWRITES`, they may differ from torch in the last digit, or be slower in a general
runtime. Each takes the operator's arguments in their order, and returns NotImplemented for those that it does
not serve.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
_MOST_FACTORS = 8  # A whole power up to this one is a product.

Axes = Sequence[int] | int | None


def _axes(x: Tensor, dim: Axes) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """Apply a normalisation's weight and bias, which lie ahead of so many trailing axes."""
    x = x if weight is None else x * weight.reshape(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.reshape(*bias.shape, *[1] * trailing)


def _standardised(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float, _: bool) -> Tensor:
    return _scaled(_standardised(x, list(range(-len(shape), 0)), eps), weight, bias)


def _group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
    *_, groups, eps = rest
    return _scaled(
        _standardised(x.reshape(len(x), groups, -1), [2], eps).view_as(x), weight, bias, x.ndim - 2
    )


def _batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """Serve instance normalisation, which torch computes as a batch of one."""
    _, _, uses_own_statistics, _, eps, _ = rest
    if not uses_own_statistics or len(x) > 1:
        return NotImplemented
    return _scaled(_standardised(x, list(range(2, x.ndim)), eps), weight, bias, x.ndim - 2)


def _variance(x: Tensor, dim: Axes, correction: float | None, keepdim: bool) -> Tensor:
    axes = _axes(x, dim)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return (x - x.mean(axes, keepdim=True)).square().sum(axes, keepdim) / count


def _variance_and_mean(x: Tensor, dim: Axes, correction: Any, keepdim: bool, *, root: bool) -> Any:
    variance = _variance(x, dim, correction, keepdim)
    return variance.sqrt() if root else variance, x.mean(_axes(x, dim), keepdim)


def _norm(x: Tensor, order: float, dim: Axes, keepdim: bool, *_: Any) -> Tensor:
    axes = _axes(x, dim)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), axes, keepdim)
    return (x != 0).sum(axes, keepdim) if order == 0 else (x.abs() ** order).sum(axes, keepdim) ** (1 / order)


def _log_sum_exp(x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    axes = _axes(x, dim)
    top = x.amax(axes, keepdim=True).nan_to_num(0, 0, 0)
    total = (x - top).exp().sum(axes, keepdim=True).log() + top
    return total if keepdim else total.squeeze(axes)


def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, *_: Any) -> Any:
    if dim is None:
        return NotImplemented
    return math.prod(x.split(1, dim) if keepdim else x.unbind(dim))


def _running_sum(x: Tensor, dim: int, _: Any) -> Tensor:
    earlier = torch.ones(x.shape[dim], x.shape[dim]).tril()
    return functional.linear(x.movedim(dim, -1).float(), earlier).movedim(-1, dim)


def _power(x: Any, exponent: Any) -> Any:
    if not isinstance(x, Tensor):
        return (exponent * math.log(x)).exp() if x > 0 else NotImplemented
    if isinstance(exponent, Tensor) or exponent % 1 or abs(exponent) > _MOST_FACTORS:
        return NotImplemented
    product = math.prod([x] * abs(int(exponent)), start=torch.ones(()))
    return product if exponent >= 0 else product.reciprocal()


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    return getattr(x / y, rounding_mode)() if rounding_mode else NotImplemented


def _clamp(x: Tensor, low: Any, high: Any) -> Any:
    if not any(isinstance(bound, Tensor) and bound.numel() > 1 for bound in (low, high)):
        return NotImplemented
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


def _finite(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    largest = torch.finfo(torch.float32).max
    x = torch.where(x == math.inf, largest if high is None else high, x)
    x = torch.where(x == -math.inf, -largest if low is None else low, x)
    return torch.where(x != x, nan or 0.0, x)


def _assigned(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool) -> Any:
    """Serve `x[mask] = value`. The value is the same for all places of the mask, or has a row for each."""
    *skipped, mask = indices
    if mask is None or mask.dtype is not torch.bool or any(one is not None for one in skipped):
        return NotImplemented
    behind = x.ndim - len(skipped) - mask.ndim
    if value.ndim > behind and value.shape[-1 - behind] > 1:
        if skipped or len(value) != mask.numel():
            return NotImplemented
        value = value.reshape(*mask.shape, *value.shape[1:])
    mask = mask.reshape(*mask.shape, *[1] * behind)
    return torch.where(mask, x + value if accumulate else value, x)


def _added_at(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    chosen = (index == torch.arange(x.shape[dim])[:, None]).to(source.dtype)
    return x + (source.movedim(dim, -1) @ chosen.t()).movedim(-1, dim) * alpha


def _distances(x: Tensor, y: Tensor, order: float = 2, *_: Any) -> Tensor:
    return _norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1, False)


def _adaptive_pooling(x: Tensor, sizes: list[int], *, reduce: Callable[..., Tensor]) -> Tensor:
    for axis, size in enumerate(sizes, -len(sizes)):
        length = x.shape[axis]
        bounds = [(place * length // size, -(-(place + 1) * length // size)) for place in range(size)]
        x = torch.cat([reduce(aten.slice(x, axis, *pair), axis, keepdim=True) for pair in bounds], axis)
    return x


def _bucket(x: Tensor, edges: Tensor, _: bool, right: bool) -> Tensor:
    return (x[..., None] >= edges if right else x[..., None] > edges).sum(-1)


def _is_among(x: Any, values: Any, _: bool, invert: bool) -> Tensor:
    found = (x[..., None] == torch.as_tensor(values).flatten()).any(-1)
    return ~found if invert else found


def _added_product(term: Tensor, x: Tensor, y: Tensor, beta: float, alpha: float) -> Tensor:
    return torch.add(term * beta, x @ y, alpha=alpha) if beta else (x @ y) * alpha


def _of_flags(function: Callable[[Tensor, Any], Tensor]) -> Callable[..., Any]:
    """Return the formula for a bitwise operation, which serves booleans only."""

    def formula(x: Tensor, y: Any = True) -> Any:
        y = torch.as_tensor(y)
        return function(x, y) if x.dtype is y.dtype is torch.bool else NotImplemented

    return formula


def _elementwise_loss(function: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    return lambda x, y, reduction: NotImplemented if reduction else function(x - y)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "var": _variance,
    "std": lambda *given: _variance(*given).sqrt(),
    "var_mean": partial(_variance_and_mean, root=False),
    "std_mean": partial(_variance_and_mean, root=True),
    "linalg_vector_norm": _norm,
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "logsumexp": _log_sum_exp,
    "logaddexp": lambda x, y: _log_sum_exp(torch.stack(torch.broadcast_tensors(x, y), -1), -1, False),
    "nansum": lambda x, dim, keepdim, _: torch.where(x != x, 0, x).sum(_axes(x, dim), keepdim),
    "prod": _product,
    "cumsum": _running_sum,
    "amin": lambda x, dim, keepdim: -(-x.float()).amax(dim, keepdim),
    "any": lambda x, dim=None, keepdim=False: x.bool().amax(_axes(x, dim), keepdim),
    "all": lambda x, dim=None, keepdim=False: ~(~x.bool()).amax(_axes(x, dim), keepdim),
    "count_nonzero": lambda x, dim: x.bool().sum(_axes(x, dim)),
    "bitwise_and": _of_flags(torch.mul),
    "bitwise_or": _of_flags(torch.maximum),
    "bitwise_xor": _of_flags(torch.ne),
    "bitwise_not": _of_flags(lambda x, _: 1 - x.float()),
    "index_put": _assigned,
    "index_add": _added_at,
    "nan_to_num": _finite,
    "isin": _is_among,
    "bucketize": _bucket,
    "clamp": _clamp,
    "threshold": lambda x, threshold, value: torch.where(x <= threshold, value, x),
    "softshrink": lambda x, width: x - x.clamp(-width, width),
    "glu": lambda x, dim: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    "pow": _power,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": lambda x, y: x - _divide(x, y, "floor") * y,
    "fmod": lambda x, y: x - _divide(x, y, "trunc") * y,
    "exp2": lambda x: _power(2, x),
    "log2": lambda x: x.log() * (1 / math.log(2)),
    "logit": lambda x, eps: (x := x if eps is None else x.clamp(eps, 1 - eps)).log() - (-x).log1p(),
    "acosh": lambda x: (x + ((x - 1) * (x + 1)).sqrt()).log(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "atanh": lambda x: (x.log1p() - (-x).log1p()) * 0.5,
    "copysign": lambda x, y: torch.where(torch.as_tensor(y).reciprocal() + y < 0, -x.abs(), x.abs()),
    "hypot": lambda x, y: (x.square() + y.square()).sqrt(),
    "addcmul": lambda x, y, z, factor: x + y * z * factor,
    "addcdiv": lambda x, y, z, factor: x + y / z * factor,
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "addmm": _added_product,
    "baddbmm": _added_product,
    "mse_loss": _elementwise_loss(torch.square),
    "_adaptive_avg_pool2d": partial(_adaptive_pooling, reduce=torch.mean),
    "_adaptive_avg_pool3d": partial(_adaptive_pooling, reduce=torch.mean),
    "adaptive_max_pool3d": partial(_adaptive_pooling, reduce=torch.amax),
    "adaptive_max_pool2d": partial(_adaptive_pooling, reduce=torch.amax),
}
