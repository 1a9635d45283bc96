"""The interface between the epoch loop and a compression method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from tune_sr.compression.state import CompressedModel
from tune_sr.data.loading.events import Images
from tune_sr.spec.usercode import Code

Gradients = dict[str, Tensor]  # of the training loss, by parameter name
T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    """The start and the end of a step, as fractions of the trial's training."""

    start: float
    end: float


class Workers(Protocol):
    """The workers of one trial. All of them must make the same calls."""

    def first(self, value: T) -> T: ...

    def mean(self, values: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Loop:
    """The services that the epoch loop offers to a method."""

    gradients: Callable[[], Gradients]  # measures the current model's, on some training events
    sample: Callable[[], Images]  # the inputs of some training events, always the same, on the model's device
    workers: Workers
    steps: int  # of the whole trial
    code: Code | None = None  # loads what the space names


class Method:
    """A compression method. The epoch loop makes one before each trial's optimiser, and calls its hooks.

    A method may change the model's weights, masks and grids, or what a layer computes (see
    `compression.layers`). Each worker of a trial has its own instance, and all must make the same decisions.
    """

    name: str  # the key of its state in a checkpoint

    def __init__(self, compressed: CompressedModel, loop: Loop) -> None:
        self.compressed = compressed
        self.loop = loop

    def before_step(self, progress: Progress) -> None:
        """Called before the forward pass."""

    def before_clipping(self) -> None:
        """Called before the gradients are used together, for clipping or by a user's optimiser."""

    def after_step(self) -> None:
        """Called after the optimiser has updated the weights."""

    def end(self) -> None:
        """Called when training pauses for validation or for a checkpoint."""

    def is_complete(self) -> bool:
        """Return whether the model has reached the round's target size. Only then may an epoch win."""
        return True

    def state_dict(self) -> dict[str, Tensor | float]:
        """Return what a resumed trial needs besides the weights and the masks."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor | float]) -> None:
        """Restore the state that `state_dict` returned."""


# A class, or a `functools.partial` of one with its settings. It is pickled on its way to the workers.
MethodFactory = Callable[[CompressedModel, Loop], Method]
