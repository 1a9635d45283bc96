"""Score each weight by the first-order change in the loss if it were zero (Molchanov et al., 2017)."""

from collections.abc import Callable

from torch import Tensor


def score(weight: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
    return (weight * gradient()).abs()
