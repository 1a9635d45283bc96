"""A model joined to its loss: what the epoch loop trains and evaluates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.batches import Loader
from tune_sr.data.splits import Split

# Arrays with one entry for each event. Every metric is a function of these alone, so it is the same for any
# batch size or number of workers, and the bootstrap only has to resample them.
PerEvent = dict[str, np.ndarray]


class BatchLoss(NamedTuple):
    loss: Tensor  # the mean over the batch
    correct: Tensor | None = None  # the events that a classifier got right


class ModelWithLoss(nn.Module, ABC):
    def __init__(self, model: nn.Module, loader: Loader) -> None:
        super().__init__()
        self.model = model
        self.loader = loader

    @abstractmethod
    def batch(self, split: Split, positions: np.ndarray, flip: int = 0) -> Any:
        """These events, on the loader's device. `flip` is that of `data.batches.mirrored`."""

    @abstractmethod
    def forward(self, batch: Any) -> BatchLoss: ...

    @abstractmethod
    def per_event(self, batch: Any) -> PerEvent:
        """'loss', and whatever the task's metrics need."""


@dataclass(frozen=True)
class CellLoss:
    """A loss that is a mean over all output cells, of a function of each one's residual."""

    name: str  # l1, mse or huber
    huber_delta: float = 1.0

    def of(self, residual: Tensor) -> Tensor:
        if self.name == "huber":
            zeros = torch.zeros_like(residual)
            return nn.functional.huber_loss(residual, zeros, reduction="none", delta=self.huber_delta)
        return residual.abs() if self.name == "l1" else residual.square()

    def slope(self, residual: Tensor) -> Tensor:
        if self.name == "huber":
            return residual.clamp(-self.huber_delta, self.huber_delta)
        return residual.sign() if self.name == "l1" else 2 * residual
