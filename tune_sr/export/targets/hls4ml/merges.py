"""The layers that join tensors or reduce a set of particles: what Deep Sets and skip connections need."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tune_sr.export.targets.hls4ml.layers import (
    HlsLayer,
    HlsValue,
    flattened,
    grown,
    on_each_row,
    pooling,
    reshaped,
    window_sizes,
)
from tune_sr.graph.nodes import UnsupportedError
from tune_sr.graph.types import FixedType


def _common(*kinds: FixedType) -> FixedType:
    """Return the narrowest type that holds the values of all these."""
    integer_bits, last_bit = max(float(x.integer_bits) for x in kinds), min(float(x.last_bit) for x in kinds)
    return FixedType.spanning(integer_bits, last_bit, any(x.signed for x in kinds))


def gathered(parts: Sequence[HlsValue], indices: np.ndarray, is_vector: bool) -> HlsValue:
    """Return these features of the parts. Each must be taken once at most, and in every row or in none."""
    if len(parts) == 1 and np.array_equal(np.sort(indices), np.arange(len(parts[0].order))):
        return replace(parts[0], order=np.argsort(indices)[parts[0].order])
    parts = [flattened(part) if is_vector else part for part in parts]
    refusal = UnsupportedError("slicing, upsampling or periodic padding between its layers")
    if len({part.layer.shape[:-1] for part in parts}) > 1 or len(np.unique(indices)) < len(indices):
        raise refusal
    whole = parts[0]
    for part in parts[1:]:
        whole = _concatenated(whole, part)
    places = np.full(len(whole.order), -1)
    places[indices] = np.arange(len(indices))
    rows = places[whole.rows]
    is_taken = rows[0] >= 0
    if ((rows >= 0) != is_taken).any():
        raise refusal
    layer = whole.layer
    if not is_taken.all():  # hls4ml cannot slice, and a product with ones and zeros is only wiring.
        layer = on_each_row(whole, np.eye(len(is_taken))[:, is_taken], np.zeros(is_taken.sum()), whole.type)
    return HlsValue(layer, rows[:, is_taken].ravel())


def _concatenated(first: HlsValue, second: HlsValue) -> HlsValue:
    rows = np.hstack([first.rows, second.rows + len(first.order)])
    shape, types = (*first.layer.shape[:-1], rows.shape[1]), {"result": _common(first.type, second.type)}
    attributes = {"op": f"Concatenate{len(shape)}d", "axis": len(shape)}
    return HlsValue(
        HlsLayer("Concatenate", [first.layer, second.layer], shape, types, attributes), rows.ravel()
    )


def added(value: HlsValue, other: HlsValue, indices: np.ndarray) -> HlsValue:
    """Add these features of `other`, which has the value's size or is one row for all of its rows."""
    places = np.argsort(other.order)[indices[value.order]]
    is_row = len(value.layer.shape) == 3 and len(other.order) == value.layer.shape[2]
    if not np.array_equal(places, np.arange(len(places)) % (len(other.order) if is_row else len(places))):
        raise UnsupportedError("a sum of two tensors whose elements lie in different orders")
    if len(other.order) < len(places):  # hls4ml compares the two shapes as text, so both need three axes.
        other = reshaped(other, (1, 1, len(other.order)))
    total = value.then("Merge", grown(_common(value.type, other.type), 1), op="add")
    total.layer.sources.append(other.layer)
    return total


def scaled(value: HlsValue, exponent: float) -> HlsValue:
    """Multiply by 2^exponent."""
    ones, result = (
        np.ones(len(value.order)),
        replace(value.type, integer_bits=value.type.integer_bits + exponent),
    )
    data = {
        "gamma_data": ones * 2**exponent,
        "beta_data": ones * 0,
        "mean_data": ones * 0,
        "variance_data": ones,
    }
    value = value.then("BatchNormalization", result, n_in=len(ones), n_filt=-1, epsilon=0, **data)
    value.layer.types |= {"scale": FixedType.spanning(exponent + 1, exponent), "bias": result}
    return value


def masked(value: HlsValue, mask: HlsLayer) -> HlsValue:
    """Multiply each row by its flag."""
    return replace(value, layer=_einsum("ab,abc->abc", mask, value, value.layer.shape, value.type))


def reduced(value: HlsValue, op: str, mask: HlsLayer | None) -> HlsValue:
    """Return the sum or the maximum over the rows. A sum takes only the rows that a mask flags."""
    rows, shape = value.rows, value.layer.shape
    order = rows // len(rows)
    if len(shape) != 3 or (order != order[0]).any():
        raise UnsupportedError("a sum or a maximum that does not run over all particles or pixels")
    halvings = math.ceil(math.log2(len(rows)))
    if mask:
        return HlsValue(_einsum("ab,abc->c", mask, value, shape[2:], grown(value.type, halvings)), order[0])
    result = (1, 1, shape[2])
    sizes = window_sizes(shape, result, pool=shape, stride=shape)
    vector = flattened(HlsValue(pooling(value, op == "sum", result, sizes), order[0]))
    return scaled(vector, halvings) if op == "sum" else vector


def _einsum(
    equation: str, mask: HlsLayer, value: HlsValue, shape: tuple[int, ...], kind: FixedType
) -> HlsLayer:
    shapes = {"inp0_shape": mask.shape, "inp1_shape": value.layer.shape, "out_shape": shape}
    types = {"accum": kind, "result": kind}
    return HlsLayer("Einsum", [mask, value.layer], shape, types, {"equation": equation, **shapes})
