"""The interface between a stack's loop and the compression methods of its trials."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from tune_sr.compression.method import Method, Progress
from tune_sr.compression.stacked.weights import StackedWeights

M = TypeVar("M", bound=Method)


class StackedOperation(ABC):
    """An operation on (trials, channels, events) with a backward pass of its own, outside autograd."""

    learns = False  # whether its backward pass is needed even if no gradient is wanted for its input
    in_place = False  # whether it overwrites its input in `forward`, and the gradient in `backward`

    @abstractmethod
    def forward(self, values: Tensor) -> tuple[Tensor, Any]:
        """Return the result, and whatever `backward` needs."""

    @abstractmethod
    def backward(self, grad: Tensor, saved: Any, *, passes_on: bool) -> Tensor:
        """Return the gradient of the input. Without `passes_on`, nothing reads what is returned."""


class StackedMethod(Generic[M]):
    """Does for all trials of a stack at once what one kind of `Method` does in every step.

    What happens seldom, such as choosing masks, is left to each trial's own method. So is its saved state.
    """

    def __init__(self, methods: Sequence[M], weights: StackedWeights) -> None:
        self.methods, self.weights = methods, weights

    def layer_weight(self, layer: str) -> Tensor | None:
        """Return the tensor that a layer multiplies by in place of its weight. `before_step` refills it."""
        return None

    def layer_input(self, layer: str) -> StackedOperation | None:
        """Return what is done to a layer's input."""
        return None

    def before_step(self, progress: Progress) -> None:
        """Called before the forward pass."""

    def after_backward(self) -> None:
        """Called once the loss's gradients are known."""

    def before_clipping(self) -> None:
        """Called before the gradients' norm is taken."""

    def after_step(self, progress: Progress) -> None:
        """Called after the optimiser has updated the weights."""

    def hand_back(self) -> None:
        """Bring the trials' own methods and models up to date, before one of them is used by itself."""
