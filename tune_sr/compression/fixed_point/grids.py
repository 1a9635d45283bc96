"""Choose fixed-point types for given values, and round floats to a number of significant bits."""

import torch
from torch import Tensor

from tune_sr.graph.types import FLOAT32_BITS, FixedType

SHORT_SUM_BITS = FLOAT32_BITS - 1  # A sum in float32 leaves one bit spare, for the way that C shifts sums.
_MANTISSA = 23  # A float32 stores this many bits after its leading one.
_INTEGER_BITS = (-40, 40)  # Within these bounds, products of two steps stay far inside float32's range.
_CLIPPED_OCTAVES = 6  # A range may end this far below the largest value.
_MOST_VALUES = 2**16  # A range is chosen on at most this many values.
_WORTH_A_CHANGE = 0.8  # A new range must bring the present one's error down to this share.


def integer_bits_for(sizes: Tensor) -> Tensor:
    """Return the fewest integer bits that hold each size."""
    return torch.frexp(sizes.float()).exponent.float().clamp(*_INTEGER_BITS)


def best_grid(values: Tensor, bits: int, present: FixedType | None = None) -> FixedType:
    """Return the type with the least squared error, or the present one unless another is clearly better."""
    values = values.detach().flatten().float().nan_to_num(0, 0, 0)
    largest = values.abs().max() if len(values) else values.new_zeros(())
    width = largest.new_tensor(bits)
    if len(values) > _MOST_VALUES:
        places = torch.randint(len(values), (_MOST_VALUES,), generator=torch.Generator().manual_seed(0))
        values = values[places.to(values.device)]
    widest = integer_bits_for(largest) + 1
    grids = [FixedType(width, widest - octaves) for octaves in range(_CLIPPED_OCTAVES + 2)]
    errors = [_error(values, grid) for grid in grids]
    if present is not None and min(errors) >= _WORTH_A_CHANGE * _error(values, present):
        return present
    return grids[errors.index(min(errors))]


def best_integer_bits(values: Tensor, bits: int) -> Tensor:
    """Return the integer bits with the least squared error for each column of these finite values."""
    widest = integer_bits_for(values.abs().amax(0)) + 1
    ranges = widest - torch.arange(_CLIPPED_OCTAVES + 2).to(values)[:, None]
    grids = (FixedType(values.new_tensor(bits), integer_bits) for integer_bits in ranges)
    errors = torch.stack([(grid.rounded(values) - values).double().square_().sum(0) for grid in grids])
    return ranges.gather(0, errors.argmin(0)[None])[0]


def _error(values: Tensor, grid: FixedType) -> float:
    return float((grid.rounded(values) - values).double().square().sum())


class Significant:
    """Round each float32 to its own number of significant bits. A value without bits becomes zero."""

    def __init__(self, bits: Tensor) -> None:
        whole = bits.int()
        last = torch.ones_like(whole) << (_MANTISSA + 1 - whole.clamp(min=1))
        self._half, self._mask = last >> 1, -last * (whole > 0)

    def __call__(self, values: Tensor) -> Tensor:
        return (values.view(torch.int32) + self._half).bitwise_and_(self._mask).view(torch.float32)


def significant_bits(values: Tensor) -> Tensor:
    """Count each float32's bits from its first set bit to its last. The zeros beside them are a shift."""
    digits = values.view(torch.int32) | (1 << _MANTISSA)
    last = (digits & -digits).float().log2_().round_()
    return (_MANTISSA + 1 - last) * (values != 0)
