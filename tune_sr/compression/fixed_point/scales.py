"""Choose the scales of what a layer reads, and of its weights.

Inputs come in any units, so each has a scale of its own, and so have the weights that meet it. Inputs of
about the same size share one, which keeps the sums short. A layer's results all share one scale.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tune_sr.compression.fixed_point.grids import (
    FLOAT32_BITS,
    FLOAT64_BITS,
    Grid,
    best_grid,
    best_tops,
    top_above,
)
from tune_sr.compression.fixed_point.padding import MASKED_GAP, find_padding
from tune_sr.compression.fixed_point.sites import by_channel, by_input, sum_by_output, terms_in_bits

_FEWEST_REAL_BITS = 6  # that unmasked padding must leave to the real values, if it is to stay in range
_MARGIN = 24  # octaves, divided by the number of an input's values that differ from its usual one
_OCTAVES_OF_A_GROUP = 3  # of inputs whose weights share a scale
_OUTLIERS_MATTER = range(5, 12)  # the bits: fewer cannot tell outliers from a tail, and more hold both


def real_values(values: Tensor, bits: int, *, is_masked: bool) -> Tensor:
    """Return the values, as (rows, inputs), with zeros in place of what must not set a scale.

    A model that does not mask its padding may rely on its value. So that stays if the bits hold it cheaply.
    """
    finite = values.detach().float().nan_to_num(0, 0, 0)
    gap = MASKED_GAP if is_masked else 2.0 ** max(3, bits - _FEWEST_REAL_BITS)
    return finite.masked_fill_(find_padding(finite, gap), 0)


def input_grid(real: Tensor, bits: int) -> Grid:
    """Return a grid of one width, with a scale for each column of `real_values`."""
    best = best_tops(real, bits)
    common, own = best.where(real.any(0), best.min()).max(), _with_margins(best, real)
    is_small = own < common - bits // 3
    own = own + bits // 6  # a sample misses the far tail of each input, and spare bits may as well cover it
    return Grid(real.new_tensor(bits), own.where(is_small, common) if is_small.any() else common)


def learned_input_grid(real: Tensor, bits: int) -> Grid:
    """Return where learned widths start: each range holds its column of `real_values`."""
    grid = _holding_columns(real, bits)
    return Grid(grid.bits, _with_margins(grid.top, real).clamp(max=grid.top.max()))


def _with_margins(tops: Tensor, real: Tensor) -> Tensor:
    """Widen the range of each input of which the sample shows little, such as a cell that is seldom hit."""
    varying = (real != real.median(0).values).sum(0)
    tops = tops + _MARGIN // varying.clamp(min=1) * (varying > 0)
    narrowest = tops.where(varying > 0, tops.max()).min() if varying.any() else tops.min()
    return tops.clamp(min=narrowest).where(real.any(0), torch.inf)


def learned_hidden_grid(layer: Any, values: Tensor, bits: int) -> Grid:
    """Return where the learned widths of other layers' results start."""
    usual = _without_outliers(values, bits, best_grid(values, bits).step)
    return _holding_columns(by_channel(layer, usual), bits)


def _holding_columns(values: Tensor, bits: int) -> Grid:
    sizes = values.detach().abs().nan_to_num(0, 0, 0)
    largest = torch.cat([sizes, sizes.new_zeros(1, sizes.shape[1])]).amax(0)
    top = top_above(largest.where(largest > 0, largest.max()))
    return Grid(torch.full_like(top, bits), top)


def hidden_grid(values: Tensor, bits: int, present: Grid | None) -> Grid:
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


def weight_grid(layer: Any, weight: Tensor, bits: int, present: Grid | None, inputs: Grid | None) -> Grid:
    """Return one grid for all weights, or one for the weights of each group of `inputs` of a like size."""
    if inputs is None or not (groups := _groups(inputs)).any():
        return best_grid(weight[weight != 0], bits, present if present and not present.top.ndim else None)
    tops = torch.zeros_like(groups)
    for group in groups.unique():
        chosen = by_input(layer, groups == group).expand_as(weight)
        before = Grid(present.bits, present.top.expand_as(weight)[chosen].max()) if present else None
        tops[groups == group] = best_grid(weight[chosen & (weight != 0)], bits, before).top
    tops = tops + _octaves_to_shorten_sums(layer, weight, Grid(tops.new_tensor(bits), tops), inputs)
    return Grid(tops.new_tensor(bits), by_input(layer, tops))


def _groups(inputs: Grid) -> Tensor:
    """Number each input by how far its range lies below the largest."""
    is_alive = (inputs.bits > 0).expand_as(inputs.top)
    largest = inputs.top.where(is_alive, inputs.top.min()).max()
    return ((largest - inputs.top) // _OCTAVES_OF_A_GROUP) * is_alive


def _octaves_to_shorten_sums(layer: Any, weight: Tensor, weights: Grid, inputs: Grid) -> Tensor:
    """Return how much coarser each input's weights must be, for sums in float32 if that costs little."""
    lasts = weights.top - weights.bits + inputs.top - inputs.bits
    largest = sum_by_output(layer, weight.abs().double() * by_input(layer, -inputs.low)).max()
    top = math.frexp(float(largest))[1] + 1  # with room for the bias, and for the weights to grow
    octaves = (min(top - FLOAT32_BITS, float(lasts.max())) - lasts).clamp(min=0)
    if octaves.max() <= weights.bits // 2:
        return octaves
    longest = (weights.top + inputs.top).max() + terms_in_bits(layer)
    return (longest - FLOAT64_BITS - lasts).clamp(min=0)
