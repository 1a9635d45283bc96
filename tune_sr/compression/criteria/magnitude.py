"""Score each weight by its absolute value."""

from collections.abc import Callable

from torch import Tensor


def score(weight: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
    return weight.abs()
