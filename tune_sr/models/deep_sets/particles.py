"""Two ways to hold the particles of a batch: in padded lists, or with the real ones packed into rows."""

from typing import Any

import torch
from torch import Tensor, nn


def is_real(lists: Tensor, fill: float) -> Tensor:
    """Return 1 for each particle of (events, slots, features), and 0 for a slot that holds only `fill`."""
    return (lists != fill).float().amax(2, keepdim=True)


class Padded:
    """Every slot is computed, and the sums mask the padding. So exports have shapes that never change."""

    def __init__(self, lists: Tensor, fill: float) -> None:
        self.features, self._is_real = lists, is_real(lists, fill)

    def summed(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Return each event's sum over its real particles."""
        return (values * self._is_real.to(values.dtype)).to(dtype).sum(1)

    def spread(self, values: Tensor) -> Tensor:
        """Give each particle the values of its event."""
        return values[:, None]


class Packed:
    """Only the real particles are computed, as the rows of one matrix. The methods are those of `Padded`."""

    def __init__(self, lists: Tensor, fill: float) -> None:
        flags = is_real(lists, fill)[:, :, 0]
        self.events, slots = flags.nonzero().t().contiguous()
        self.features = lists[self.events, slots]
        self.offsets = nn.functional.pad(flags.sum(1).long().cumsum(0), (1, 0))

    def summed(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return _Sum.apply(values.to(dtype), self)

    def spread(self, values: Tensor) -> Tensor:
        return _Spread.apply(values, self)


class _Sum(torch.autograd.Function):
    """Sum the rows of each event as an embedding bag, which is quicker than `index_add`, and repeatable."""

    @staticmethod
    def forward(context: Any, values: Tensor, packed: Packed) -> Tensor:
        context.packed, rows = packed, torch.arange(len(values), device=values.device)
        return nn.functional.embedding_bag(
            rows, values.detach().contiguous(), packed.offsets, mode="sum", include_last_offset=True
        )

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Spread.apply(grads[0], context.packed), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, packed: Packed) -> Tensor:
        context.packed = packed
        return values.index_select(0, packed.events)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grads[0], context.packed), None
