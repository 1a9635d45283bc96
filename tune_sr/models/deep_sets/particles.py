"""The forms in which a batch's particles are held: in padded lists, packed into rows, or in a stack."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn


def is_real(lists: Tensor, fill: float) -> Tensor:
    """Return 1 for each particle of (events, slots, features), and 0 for a slot that holds only `fill`."""
    return (lists != fill).float().amax(2, keepdim=True)


class Particles(ABC):
    """The particles of one set in a batch. `features` has them in the form that the methods take."""

    features: Tensor

    @abstractmethod
    def summed(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Return each event's sum over its real particles."""

    @abstractmethod
    def added(self, values: Tensor, of_events: Tensor) -> Tensor:
        """Add to each particle's values those of its event."""


class Padded(Particles):
    """Every slot is computed, and the sums mask the padding. So exports have shapes that never change."""

    def __init__(self, lists: Tensor, fill: float) -> None:
        self.features, self._is_real = lists, is_real(lists, fill)

    def summed(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return (values * self._is_real.to(values.dtype)).to(dtype).sum(1)

    def added(self, values: Tensor, of_events: Tensor) -> Tensor:
        return values + of_events[:, None]


class Stacked(Particles):
    """Padded lists of several trials, with values as (trials, channels, slots × events)."""

    def __init__(self, lists: Tensor) -> None:
        """`lists` is (trials, features, slots, events), and its last feature is `is_real`."""
        self.features, self._is_real = lists[:, :-1].flatten(2), lists[:, -1:]

    def summed(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return (values.unflatten(2, self._is_real.shape[2:]) * self._is_real).sum(2)

    def added(self, values: Tensor, of_events: Tensor) -> Tensor:
        return (values.unflatten(2, self._is_real.shape[2:]) + of_events[:, :, None]).flatten(2)


class Packed(Particles):
    """Only the real particles are computed, as the rows of one matrix."""

    def __init__(self, lists: Tensor, fill: float) -> None:
        flags = is_real(lists, fill)[:, :, 0]
        places = flags.flatten().nonzero()[:, 0]
        self.features = lists.flatten(0, 1).index_select(0, places)
        self.events, self.rows = places // lists.shape[1], torch.arange(len(places), device=places.device)
        self.offsets = nn.functional.pad(flags.sum(1).long().cumsum(0), (1, 0))

    def summed(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return _Sum.apply(values.to(dtype), self)

    def added(self, values: Tensor, of_events: Tensor) -> Tensor:
        return values + _Spread.apply(of_events, self)


class _Sum(torch.autograd.Function):
    """Sum the rows of each event as an embedding bag, which is quicker than `index_add`, and repeatable."""

    @staticmethod
    def forward(context: Any, values: Tensor, packed: Packed) -> Tensor:
        context.packed = packed
        return nn.functional.embedding_bag(
            packed.rows, values.detach().contiguous(), packed.offsets, mode="sum", include_last_offset=True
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
