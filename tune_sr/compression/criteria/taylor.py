"""A weight is worth the change of the loss if it went to zero, to first order (Molchanov et al., 2017)."""

from collections.abc import Callable

from torch import Tensor


def score(weight: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
    return (weight * gradient()).abs()
