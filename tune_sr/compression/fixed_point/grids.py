"""Signed fixed-point grids with power-of-two steps. Widths here count no sign."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

# The bits of a sum without its sign. One more fits a float32, and is left for the way that C shifts sums.
FLOAT32_BITS = 23
FLOAT64_BITS = 53
_MANTISSA = 23  # the bits that a float32 stores after its leading one
_TOPS = (-40, 40)  # products of two steps stay far inside float32's range
_CLIPPED_OCTAVES = 6  # how far below the largest value a range may end
_MOST_VALUES = 2**16  # on which a range is chosen
_WORTH_A_CHANGE = 0.8  # of the present range's error


@dataclass(frozen=True)
class Grid:
    """The multiples of 2^(top − bits) from −2^top to just below 2^top. With no bits, zero alone.

    Both are whole numbers in float32: each is one for a whole layer, or one for each input channel.
    """

    bits: Tensor
    top: Tensor

    @property
    def step(self) -> Tensor:
        return torch.exp2(self.top - self.bits)

    @property
    def low(self) -> Tensor:
        return torch.exp2(self.top).neg().where(self.bits > 0, 0)

    @property
    def high(self) -> Tensor:
        return torch.exp2(self.top) - self.step

    def rounded(self, values: Tensor) -> Tensor:
        return to_grid(values, self.step, self.low, self.high)

    def rounded_weights(self, values: Tensor) -> Tensor:
        """Without −2^top, whose size would take one more bit."""
        return to_grid(values, self.step, -self.high, self.high)


def to_grid(values: Tensor, step: Tensor, low: Tensor, high: Tensor) -> Any:
    """The nearest multiple of `step` within the bounds. A tie goes to the even one.

    An exporter's TorchFunctionMode sees this as one call.
    """
    if has_torch_function((values,)):
        return handle_torch_function(to_grid, (values,), values, step, low, high)
    return torch.round(torch.clamp(values, low, high) / step) * step


def top_above(sizes: Tensor) -> Tensor:
    """The least whole exponent with 2^top above each size."""
    return torch.frexp(sizes.float()).exponent.float().clamp(*_TOPS)


def best_grid(values: Tensor, bits: int, present: Grid | None = None) -> Grid:
    """The one with the least squared error. The present one stays unless another is clearly better."""
    values = values.detach().flatten().float().nan_to_num(0, 0, 0)
    largest = values.abs().max() if len(values) else values.new_zeros(())
    width = largest.new_tensor(bits)
    if len(values) > _MOST_VALUES:
        places = torch.randint(len(values), (_MOST_VALUES,), generator=torch.Generator().manual_seed(0))
        values = values[places.to(values.device)]
    grids = [Grid(width, top_above(largest) + 1 - octaves) for octaves in range(_CLIPPED_OCTAVES + 2)]
    errors = [_error(values, grid) for grid in grids]
    if present is not None and min(errors) >= _WORTH_A_CHANGE * _error(values, present):
        return present
    return grids[errors.index(min(errors))]


def best_tops(values: Tensor, bits: int) -> Tensor:
    """Return the `top` with the least squared error for each column of these finite values."""
    tops = top_above(values.abs().amax(0)) + 1 - torch.arange(_CLIPPED_OCTAVES + 2).to(values)[:, None]
    grids = (Grid(values.new_tensor(bits), top) for top in tops)
    errors = torch.stack([(grid.rounded(values) - values).double().square_().sum(0) for grid in grids])
    return tops.gather(0, errors.argmin(0)[None])[0]


def _error(values: Tensor, grid: Grid) -> float:
    return float((grid.rounded(values) - values).double().square().sum())


class Significant:
    """Rounds each float32 to its own number of significant bits, wherever they lie. With none, to zero."""

    def __init__(self, bits: Tensor) -> None:
        whole = bits.int()
        last = torch.ones_like(whole) << (_MANTISSA + 1 - whole.clamp(min=1))
        self._half, self._mask = last >> 1, -last * (whole > 0)

    def __call__(self, values: Tensor) -> Tensor:
        return (values.view(torch.int32) + self._half).bitwise_and_(self._mask).view(torch.float32)


def significant_bits(values: Tensor) -> Tensor:
    """From each float32's first one to its last: the zeros on either side are only a shift."""
    digits = values.view(torch.int32) | (1 << _MANTISSA)
    last = (digits & -digits).float().log2_().round_()
    return (_MANTISSA + 1 - last) * (values != 0)


def last_bit(values: Tensor) -> Tensor:
    """The exponent of the last one of each float32 that is not zero."""
    return torch.frexp(values).exponent - significant_bits(values)
