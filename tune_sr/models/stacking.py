"""What a built-in model and a task's loss declare, so that their trials can train in stacks.

In a stack, every tensor has the trials on its first axis and the events on its last. Small layers are then a
few large batched products.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from torch import Tensor, nn

from tune_sr.data.loading.events import Images
from tune_sr.models.network import BuiltInModel

# Applies each trial's own copy of a module to (trials, channels, columns). The module is a Linear layer, a
# BatchNorm1d after one, an activation, a `WindowDropout`, or a Sequential of those, which is quickest.
Apply = Callable[[nn.Module, Tensor], Tensor]


class Stackable(BuiltInModel, ABC):
    """A network with parameters only in modules that `Apply` serves, whose `fit` sets only buffers."""

    # The keys of the `model` section in which the trials of one stack may differ.
    varies_in_stack: ClassVar[tuple[str, ...]] = ()
    # Two models of this class with equal values here get the same buffers from `fit`.
    preparation: Hashable

    @abstractmethod
    def prepared(self, images: Images) -> Tensor:
        """Return what comes ahead of the first layers, as (events, ...). It is computed once for a split."""

    @abstractmethod
    def stacked_forward(self, inputs: Tensor, apply: Apply) -> Tensor:
        """Turn prepared inputs of (trials, events, ...) into (trials, outputs, events).

        It is called on one trial's model for all, and each trial has its own events.
        """


class StackedLoss(ABC):
    """A loss, for outputs of (trials, outputs, events) without the model's output hooks."""

    @abstractmethod
    def truth(self, batch: Any) -> Tensor:
        """Return all that the loss needs to know of a batch's events, as (events, columns)."""

    @abstractmethod
    def grad(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Return the gradient of each trial's mean loss. `truth` is (trials, columns, events)."""

    @abstractmethod
    def sums(self, outputs: Tensor, truth: Tensor) -> list[Tensor]:
        """Return each trial's sums over the events, for those leading fields of `BatchLoss` that apply."""
