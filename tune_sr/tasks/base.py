"""The contract of a task.

Evaluation yields *rows*: arrays with one entry for each event. Every metric is a function of rows alone,
so it is the same for any batch size or number of workers, and the bootstrap only has to resample them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.events import Images, Part, each
from tune_sr.problem import Problem
from tune_sr.spec.trial import Training

Rows = dict[str, np.ndarray]
RESIDENT_BYTES = 512 * 2**20  # on a CPU: the most that one part's prepared batches may take


def join(pieces: Iterable[Rows]) -> Rows:
    found = [piece for piece in pieces if piece]
    return {name: np.concatenate([piece[name] for piece in found]) for name in found[0]} if found else {}


class Objective(nn.Module, ABC):
    """A model with its loss. Calling it on a batch gives the mean loss and, for a classifier, the hits."""

    def __init__(self, problem: Problem, model: nn.Module, training: Training, device: torch.device) -> None:
        super().__init__()
        self.problem, self.model, self.settings, self.device = problem, model, training, device

    @abstractmethod
    def batch(self, part: Part, positions: np.ndarray, flip: int = 0) -> Any:
        """These events, on the device. Bit 0 of `flip` mirrors the rows, and bit 1 the columns."""

    @abstractmethod
    def forward(self, batch: Any) -> tuple[Tensor, Tensor | None]: ...

    @abstractmethod
    def rows(self, batch: Any) -> Rows:
        """'loss', and whatever the task's metrics need."""

    def fits(self, part: Part, bytes_per_event: float) -> bool:
        """Whether a part's prepared batches may stay on the device."""
        if self.device.type == "cuda":
            share = min(self.problem.settings.resources.gpus, 1)
            room = share * torch.cuda.mem_get_info(self.device)[0] / 4
        else:
            room = RESIDENT_BYTES
        return part.repeatable and len(part) * bytes_per_event <= room

    def dense_batch(self, part: Part, positions: np.ndarray) -> tuple[Images, Images]:
        if (key := ("dense", self.device)) not in part.resident:
            part.resident.clear()
            fits = self.fits(part, 4 * sum(layout.size for layout in part.events.layouts))
            part.resident[key] = self._moved(part.take(np.arange(len(part)))) if fits else None
        if part.resident[key] is None:
            return self._moved(part.take(positions))
        index = torch.from_numpy(positions).to(self.device)
        inputs, targets = (
            each(side, lambda whole: whole.index_select(0, index)) for side in part.resident[key]
        )
        return inputs, targets

    def _moved(self, pair: tuple[Images, Images]) -> tuple[Images, Images]:
        inputs, targets = (each(side, lambda tensor: tensor.to(self.device)) for side in pair)
        return inputs, targets

    def own_loss(self) -> Any:
        """The user's loss. A class, such as torch.nn:SmoothL1Loss, is called without arguments to make it."""
        loss = self.problem.code[self.settings.loss]
        return loss() if isinstance(loss, type) else loss


def mirrored(images: Images, flip: int) -> Images:
    def mirror(tensor: Tensor) -> Tensor:
        return tensor.flip([axis for bit, axis in ((1, -2), (2, -1)) if flip & bit and tensor.ndim > -axis])

    return each(images, mirror) if flip else images


class Task(ABC):
    baseline_name: str

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def objective(
        self, model: nn.Module, training: Training, device: torch.device, *, thorough: bool = False
    ) -> Objective:
        """With `thorough`, its rows serve `details` too."""

    def training_objective(self, model: nn.Module, training: Training, device: torch.device) -> Objective:
        """One that need not serve the metrics, and may be quicker for it."""
        return self.objective(model, training, device)

    @abstractmethod
    def metric(self, name: str, rows: Rows) -> float: ...

    @abstractmethod
    def metric_names(self) -> list[str]:
        """Those that are recorded for every epoch, beside the loss and the search metric."""

    @abstractmethod
    def details(self, rows: Rows) -> dict[str, Any]:
        """What the report draws for a round."""

    @abstractmethod
    def baseline(self) -> nn.Module | None:
        """What can be had without training."""

    def metrics(self, rows: Rows) -> dict[str, float]:
        names = dict.fromkeys(("loss", self.problem.settings.metric, *self.metric_names()))
        return {name: self.metric(name, rows) for name in names}
