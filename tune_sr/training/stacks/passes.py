"""The interface of a stack's forward and backward pass."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor

from tune_sr.models.losses import PerEvent


class StackedPass(ABC):
    """A stretch is the steps between two looks at the losses."""

    @abstractmethod
    def begin_stretch(self, positions: np.ndarray) -> None:
        """Take the training events of the next stretch, as (trials, events)."""

    @abstractmethod
    def backward(self, batch: slice) -> None:
        """Add the gradients of the mean loss on these of the stretch's events to the stack's gradients."""

    @abstractmethod
    def end_stretch(self) -> Tensor:
        """Return the stretch's sums for those leading fields of `BatchLoss` that apply: (trials, fields)."""

    def validate(self) -> list[PerEvent] | None:
        """Return each trial's values on the validation events, or None to let each evaluate itself."""
        return None
