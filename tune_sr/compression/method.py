"""The contract between the epoch loop and a way to compress."""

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
    """Where a step starts and ends, as fractions of the trial's training."""

    start: float
    end: float


class Workers(Protocol):
    """Those of one trial. All must make the same calls."""

    def first(self, value: T) -> T: ...

    def mean(self, values: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Loop:
    """What the epoch loop offers a method."""

    gradients: Callable[[], Gradients]  # of the model as it is then, on some training events
    sample: Callable[[], Images]  # the inputs of some training events, always the same, on the model's device
    workers: Workers
    steps: int  # of the whole trial
    code: Code | None = None  # loads what the space names


class Method:
    """The loop makes one at the start of each trial, before the optimiser, and calls it at set points.

    It may change the model's weights, masks and grids, or what a layer computes through `compression.layers`.
    With several workers, each has its own, and all must come to the same decisions.
    """

    name: str  # of its state in a checkpoint

    def __init__(self, compressed: CompressedModel, loop: Loop) -> None:
        self.compressed = compressed
        self.loop = loop

    def before_step(self, progress: Progress) -> None:
        """Ahead of the forward pass."""

    def before_clipping(self) -> None:
        """The step's gradients are about to be used together: for clipping, or by a user's optimiser."""

    def after_step(self) -> None:
        """The optimiser has moved the weights."""

    def end(self) -> None:
        """Training pauses, for validation or for a checkpoint."""

    def is_complete(self) -> bool:
        """Whether the model is now as small as the round asks. Only then may an epoch win."""
        return True

    def state_dict(self) -> dict[str, Tensor | float]:
        """What a resumed trial needs beside the weights and the masks."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor | float]) -> None:
        """Take up what `state_dict` gave."""


# A class, or a `functools.partial` of one with its settings. It is pickled on its way to the workers.
MethodFactory = Callable[[CompressedModel, Loop], Method]
