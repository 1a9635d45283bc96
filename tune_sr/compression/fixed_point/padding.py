"""Tell padding and markers of missing values, such as −999, from the real values of an input."""

from typing import Any

import torch
from torch import Tensor

from tune_sr.compression.fixed_point.sites import by_channel

MASKED_GAP = 2.0  # Padding that the model masks is left out of the range, even if that saves only one bit.
_MOST_MARKERS = 3  # One input may have this many different markers.
_SAME = 0.98  # Values above this share of the largest count as equal to it, since a model may shift them.
_BEYOND_ANY_GRID = 2.0**40
_REPEATS = 8  # This many copies of a value are no accident.
_ORDINARY_VALUES = 64  # Beside this many, a lone value can be seen to lie far out.
_LONE_GAP = 64


def possible_padding(layer: Any, values: Tensor) -> Tensor:
    """Return which of the values that a layer reads would count as padding if the model masked them."""
    if not values.numel():
        return values.bool()
    axis = 1 - layer.weight.ndim
    padding = find_padding(by_channel(layer, values).float().nan_to_num(0), MASKED_GAP)
    return padding.view(values.movedim(axis, -1).shape).movedim(-1, axis)


def find_padding(values: Tensor, gap: float) -> Tensor:
    """Return which of these finite values, as (rows, inputs), are padding.

    Padding is an input's largest value, if it repeats and is over `gap` times as large as all the others.
    The others must vary, or a flag would pass for padding. A marker that is rare must lie farther out, or
    be found in another input too.
    """
    padding = values.abs() >= _BEYOND_ANY_GRID
    markers = values.new_zeros(0)
    for _ in range(_MOST_MARKERS):
        sizes = values.abs().masked_fill_(padding, 0)
        largest, rows = sizes.max(0)
        is_extreme = (sizes > _SAME * largest).logical_and_(~padding)
        rest = sizes.masked_fill_(is_extreme, 0).amax(0)
        inputs = (largest > gap * rest).nonzero()[:, 0]
        extremes = values[rows[inputs], inputs]
        others = values[:, inputs].masked_fill_((is_extreme | padding)[:, inputs], torch.nan)
        varying = ((others - others.nanmedian(0).values).abs() > 0).sum(0)
        is_repeated = (is_extreme[:, inputs].sum(0) >= _REPEATS) & (varying > 0)
        is_far = (varying >= _ORDINARY_VALUES) & (largest > _LONE_GAP * rest)[inputs]
        markers = torch.cat([markers, extremes[is_repeated | is_far]])
        inputs = inputs[torch.isin(extremes, markers)]
        if not len(inputs):
            break
        padding[:, inputs] |= is_extreme[:, inputs]
    return padding
