"""Choose the scales of what a layer reads, and of its weights.

Inputs come in any units, so each has a scale of its own, and so have the weights that meet it. Inputs of
about the same size share one, which keeps the sums short. A layer's results all share one scale.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tune_sr.compression.fixed_point.grids import (
    SHORT_SUM_BITS,
    best_grid,
    best_integer_bits,
    integer_bits_for,
)
from tune_sr.compression.fixed_point.padding import MASKED_GAP, find_padding
from tune_sr.compression.fixed_point.sites import by_channel, by_input, sum_by_output, terms_in_bits
from tune_sr.graph.types import FLOAT64_BITS, FixedType

_FEWEST_REAL_BITS = 6  # Unmasked padding stays in range only if it leaves the real values this many bits.
_MARGIN = 24  # A range gains this many octaves, divided by the number of the input's unusual values.
_OCTAVES_OF_A_GROUP = 3  # The weights of inputs within this many octaves share a scale.
_OUTLIERS_MATTER = range(5, 12)  # Fewer bits cannot tell outliers from a tail, and more hold both.


def real_values(values: Tensor, bits: int, *, is_masked: bool) -> Tensor:
    """Return the values, as (rows, inputs), with zeros in place of what must not set a scale.

    A model that does not mask its padding may rely on its value. So that stays if the bits hold it cheaply.
    """
    finite = values.detach().float().nan_to_num(0, 0, 0)
    gap = MASKED_GAP if is_masked else 2.0 ** max(3, bits - _FEWEST_REAL_BITS)
    return finite.masked_fill_(find_padding(finite, gap), 0)


def input_grid(real: Tensor, bits: int) -> FixedType:
    """Return a grid of one width, with a scale for each column of `real_values`."""
    best = best_integer_bits(real, bits)
    common, own = best.where(real.any(0), best.min()).max(), _with_margins(best, real)
    is_small = own < common - bits // 3
    own = own + bits // 6  # A sample misses the far tail of each input, and spare bits may cover it.
    return FixedType(real.new_tensor(bits), own.where(is_small, common) if is_small.any() else common)


def learned_input_grid(real: Tensor, bits: int) -> FixedType:
    """Return where learned widths start: each range holds its column of `real_values`."""
    grid = _holding_columns(real, bits)
    return FixedType(grid.bits, _with_margins(grid.integer_bits, real).clamp(max=grid.integer_bits.max()))


def _with_margins(ranges: Tensor, real: Tensor) -> Tensor:
    """Widen the range of each input of which the sample shows little, such as a cell that is seldom hit."""
    varying = (real != real.median(0).values).sum(0)
    ranges = ranges + _MARGIN // varying.clamp(min=1) * (varying > 0)
    narrowest = ranges.where(varying > 0, ranges.max()).min() if varying.any() else ranges.min()
    return ranges.clamp(min=narrowest).where(real.any(0), torch.inf)


def learned_hidden_grid(layer: Any, values: Tensor, bits: int) -> FixedType:
    """Return where the learned widths of other layers' results start."""
    usual = _without_outliers(values, bits, best_grid(values, bits).step)
    return _holding_columns(by_channel(layer, usual), bits)


def _holding_columns(values: Tensor, bits: int) -> FixedType:
    sizes = values.detach().abs().nan_to_num(0, 0, 0)
    largest = torch.cat([sizes, sizes.new_zeros(1, sizes.shape[1])]).amax(0)
    integer_bits = integer_bits_for(largest.where(largest > 0, largest.max()))
    return FixedType(torch.full_like(integer_bits, bits), integer_bits)


def hidden_grid(values: Tensor, bits: int, present: FixedType | None) -> FixedType:
    """Return one grid for the results of other layers."""
    grid = best_grid(values, bits, present)
    usual = _without_outliers(values, bits, grid.step)
    return grid if usual is values else best_grid(usual, bits)


def _without_outliers(values: Tensor, bits: int, step: Tensor) -> Tensor:
    """Leave out the events with huge values, if this step would leave nearly nothing of the others.

    Those are a few events with huge inputs, or events of padding alone, as after a masked maximum.
    """
    if not values.numel():
        return values
    sizes = values.detach().reshape(len(values), -1).abs().amax(1).float().nan_to_num(0, 0, 0)
    is_kept = ~find_padding(sizes[:, None], 2.0 ** max(bits - 1, _FEWEST_REAL_BITS))[:, 0]
    ordered = sizes[is_kept & (sizes > 0)].sort().values
    if bits in _OUTLIERS_MATTER and len(ordered) and (usual := ordered[int(0.9 * len(ordered))]) < 2 * step:
        is_kept &= sizes <= 4 * usual
    return values if is_kept.all() else values[is_kept]


def weight_grid(
    layer: Any, weight: Tensor, bits: int, present: FixedType | None, inputs: FixedType | None
) -> FixedType:
    """Return one grid for all weights, or one for the weights of each group of `inputs` of a like size."""
    if inputs is None or not (groups := _groups(inputs)).any():
        before = present if present and not present.integer_bits.ndim else None
        return best_grid(weight[weight != 0], bits, before)
    ranges = torch.zeros_like(groups)
    for group in groups.unique():
        chosen = by_input(layer, groups == group).expand_as(weight)
        before = present and FixedType(present.bits, present.integer_bits.expand_as(weight)[chosen].max())
        ranges[groups == group] = best_grid(weight[chosen & (weight != 0)], bits, before).integer_bits
    grid = FixedType(ranges.new_tensor(bits), ranges)
    ranges = ranges + _octaves_to_shorten_sums(layer, weight, grid, inputs)
    return FixedType(ranges.new_tensor(bits), by_input(layer, ranges))


def _groups(inputs: FixedType) -> Tensor:
    """Number each input by how far its range lies below the largest."""
    is_alive = (inputs.bits > 0).expand_as(inputs.integer_bits)
    largest = inputs.integer_bits.where(is_alive, inputs.integer_bits.min()).max()
    return ((largest - inputs.integer_bits) // _OCTAVES_OF_A_GROUP) * is_alive


def _octaves_to_shorten_sums(layer: Any, weight: Tensor, weights: FixedType, inputs: FixedType) -> Tensor:
    """Return how much coarser each input's weights must be, for sums in float32 if that costs little."""
    lasts = weights.last_bit + inputs.last_bit
    largest = sum_by_output(layer, weight.abs().double() * by_input(layer, -inputs.low)).max()
    integer_bits = math.frexp(float(largest))[1] + 1  # There is room for the bias, and for growth.
    octaves = (min(integer_bits - SHORT_SUM_BITS, float(lasts.max())) - lasts).clamp(min=0)
    if octaves.max() <= weights.bits // 2:
        return octaves
    longest = (weights.integer_bits + inputs.integer_bits).max() + terms_in_bits(layer)
    return (longest - FLOAT64_BITS - lasts).clamp(min=0)
