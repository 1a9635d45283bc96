"""The types of tensors: their shapes, their number types and their fixed-point ranges."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

FLOAT32_BITS, FLOAT64_BITS = 24, 53  # the significant bits that each type holds


def quantize(values: Tensor, step: Tensor, low: Tensor, high: Tensor) -> Any:
    """Return the nearest multiple of `step` within the bounds. A tie goes to the even multiple."""
    if has_torch_function((values,)):  # The recorder then sees one operation.
        return handle_torch_function(quantize, (values,), values, step, low, high)
    return torch.round(torch.clamp(values, low, high) / step) * step


@dataclass(frozen=True)
class FixedType:
    """The multiples of 2^(integer_bits − bits) whose sizes lie below 2^integer_bits.

    Neither width counts the sign, and a type without bits holds only zero. The widths are whole numbers in
    float tensors, with one value for all elements or one for each channel.
    """

    bits: Tensor
    integer_bits: Tensor
    signed: bool = True

    @classmethod
    def spanning(cls, integer_bits: float, last_bit: float, signed: bool = True) -> "FixedType":
        """Return the type with the step 2^last_bit."""
        return cls(torch.tensor(float(integer_bits - last_bit)), torch.tensor(float(integer_bits)), signed)

    @classmethod
    def holding(cls, sizes: Tensor, last_bits: Tensor) -> "FixedType":
        """Return the narrowest type for values up to these sizes, with bits down to these exponents."""
        integer_bits = math.frexp(float(sizes.max()) or 1)[1]
        return cls.spanning(integer_bits, min(float(last_bits.min()), integer_bits - 1))

    @classmethod
    def of_values(cls, values: Tensor) -> "FixedType":
        """Return the narrowest type that holds all of these values exactly."""
        return cls.holding(values.abs(), last_bits(values))

    @property
    def last_bit(self) -> Tensor:
        return self.integer_bits - self.bits

    @property
    def step(self) -> Tensor:
        return torch.exp2(self.last_bit)

    @property
    def low(self) -> Tensor:
        return torch.exp2(self.integer_bits).neg().where((self.bits > 0) & self.signed, 0)

    @property
    def high(self) -> Tensor:
        return torch.exp2(self.integer_bits) - self.step

    @property
    def is_uniform(self) -> bool:
        """Whether all channels have the same widths."""
        return len(self.bits.unique()) == len(self.integer_bits.unique()) == 1

    def enclosing(self) -> "FixedType":
        """Return one type that holds the values of every channel."""
        used, integer_bits, last = torch.broadcast_tensors(self.bits > 0, self.integer_bits, self.last_bit)
        if not used.any():
            return FixedType.spanning(1, 0)
        return FixedType.spanning(float(integer_bits[used].max()), float(last[used].min()), self.signed)

    def rounded(self, values: Tensor) -> Tensor:
        return quantize(values, self.step, self.low, self.high)

    def rounded_weights(self, values: Tensor) -> Tensor:
        """Round weights. They leave out the lowest value, whose size would take one more bit."""
        return quantize(values, self.step, -self.high, self.high)


def last_bits(values: Tensor) -> Tensor:
    """Return the exponent of the lowest set bit of each value. That of zero is infinite."""
    fractions, exponents = torch.frexp(values.double())
    digits = (fractions.abs() * 2.0**FLOAT64_BITS).long()
    lowest = torch.frexp((digits & -digits).double()).exponent - 1
    return (exponents - FLOAT64_BITS + lowest).double().where(values != 0, torch.inf)


@dataclass(frozen=True)
class TensorType:
    """The type of a node's tensor. An axis whose length depends on the batch has the length None."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    fixed: FixedType | None = field(default=None, compare=False)  # `passes.ranges` infers it.

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorType":
        return cls(() if tensor.is_nested else tuple(tensor.shape), tensor.dtype)

    @property
    def is_by_event(self) -> bool:
        """Whether the first axis, and no other, depends on the batch."""
        return self.shape[:1] == (None,) and None not in self.shape[1:]

    @property
    def size(self) -> int:
        """The number of elements, leaving out the axes that depend on the batch."""
        return math.prod(length for length in self.shape if length is not None)
