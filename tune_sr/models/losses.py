"""Wrap a model with its loss function. The epoch loop trains and evaluates that wrapper."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.parts import restore_eval_modes
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import Batch, flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.errors import InputError
from tune_sr.support.nested import map_tensors, tensors_in

# Arrays with one entry for each event. Every metric is a function of these alone, so it is the same for any
# batch size or number of workers, and the bootstrap only has to resample them.
PerEvent = dict[str, np.ndarray]

EXTRA = "extra "  # starts the name of each column of `data.extras`
_HALVES = (torch.float16, torch.bfloat16)


class BatchLoss(NamedTuple):
    loss: Tensor  # the mean over the batch
    correct: Tensor | None = None  # the number of events that a classifier got right
    correct_weight: Tensor | None = None  # the sum of their weights, if the events have weights
    terms: dict[str, Tensor] | None = (
        None  # of a user's step: each one's sum over the events, and their number
    )


class ModelWithLoss(nn.Module, ABC):
    def __init__(self, model: nn.Module, loader: Loader, mean_weight: float | None = None) -> None:
        """Events are weighted if `mean_weight`, the mean weight of the training events, is given."""
        super().__init__()
        self.model = model
        self.loader = loader
        self.mean_weight = mean_weight

    def train(self, mode: bool = True) -> Self:
        """Switch the mode. The frozen parts of the model and of the loss stay in eval mode."""
        super().train(mode)
        restore_eval_modes(self)
        return self

    def for_means(self) -> Self:
        """Let `per_event` give every event its batch's mean loss, for callers that need only the mean."""
        for child in self.children():
            if isinstance(child, EventLoss):
                child.mean_suffices = True
        return self

    def dense_batch(self, split: Split, positions: np.ndarray) -> Batch:
        """Load a dense batch. Any event weights are scaled to a mean of 1 over the training events."""
        inputs, targets, weights = self.loader.batch(split, positions)
        if self.mean_weight is None:
            return Batch(inputs, targets)
        weights = torch.ones(len(positions), device=self.loader.device) if weights is None else weights
        return Batch(inputs, targets, weights / self.mean_weight)

    def batch_for_step(self, split: Split, positions: np.ndarray, flip: int = 0) -> Batch:
        """Load the inputs, the targets and the weights as a user's step gets them."""
        return Batch(*self.batch(split, positions, flip)[:3])

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Switch to the mode in which gradients are measured, and nothing is learned."""
        was_training = self.training
        self.eval()
        yield
        self.train(was_training)

    def logged_in_validation(self, model: nn.Module, split: Split, size: int, group: Any) -> dict[str, float]:
        """Return what the user's own code logs about the validation events, in batches of this size."""
        return {}

    def prepare_for_others(self, split: Split) -> None:
        """Write what is slow to prepare into the split's shared folder or the cache, for the workers."""

    @abstractmethod
    def batch(self, split: Split, positions: np.ndarray, flip: int = 0) -> Any:
        """Load these events onto the loader's device. `flip` is passed on to `batches.mirrored`."""

    @abstractmethod
    def forward(self, batch: Any) -> BatchLoss: ...

    @abstractmethod
    def per_event(self, batch: Any) -> PerEvent:
        """Return the column 'loss', the columns that the task's metrics need, and `weight_column`."""


def weight_column(weights: Tensor | None) -> PerEvent:
    return {} if weights is None else {"weight": weights.double().cpu().numpy()}


def extras_columns(split: Split, positions: np.ndarray) -> PerEvent:
    """Return the columns from which a user's metric gets `data.extras`."""
    return {f"{EXTRA}{name}": values.numpy() for name, values in split.extras(positions).items()}


def weights_of(events: PerEvent) -> np.ndarray | None:
    if "weight" not in events:  # a resample fills its columns only when they are indexed
        return None
    return events["weight"]


def mean_of(values: np.ndarray, weights: np.ndarray | None, where: np.ndarray | None = None) -> float:
    """Return the weighted mean of the events that `where` selects, or NaN if their total weight is ≤ 0."""
    if where is not None:
        values, weights = values[where], None if weights is None else weights[where]
    if weights is None:
        return float(values.mean()) if len(values) else np.nan
    return float(values @ weights / weights.sum()) if weights.sum() > 0 else np.nan


@dataclass(frozen=True)
class CellLoss:
    """A built-in loss: the mean over all output cells of a function of each cell's residual."""

    name: str  # l1, mse or huber
    huber_delta: float = 1.0

    def of(self, residual: Tensor) -> Tensor:
        if self.name == "huber":
            zeros = torch.zeros_like(residual)
            return nn.functional.huber_loss(residual, zeros, reduction="none", delta=self.huber_delta)
        return residual.abs() if self.name == "l1" else residual.square()

    def grad(self, residual: Tensor) -> Tensor:
        if self.name == "huber":
            return residual.clamp(-self.huber_delta, self.huber_delta)
        return residual.sign() if self.name == "l1" else 2 * residual


class EventLoss(nn.Module):
    """Wraps `loss(output, target)`, which returns a mean or one value for each event, to apply weights.

    Weights are divided by the training events' mean, not by a batch's: that may be zero, and would differ
    between workers.
    """

    def __init__(self, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = loss
        self.mean_suffices = False  # whether `per_event` may skip the events' own values, which can be slow
        is_function = inspect.isfunction(loss.func if isinstance(loss, partial) else loss)
        self._takes_reduction = is_function and "reduction" in inspect.signature(loss).parameters

    def _unreduced(self, output: Any, target: Any) -> Tensor:
        loss = self.function
        if not hasattr(loss, "reduction"):
            return loss(output, target, reduction="none") if self._takes_reduction else loss(output, target)
        reduction, vars(loss)["reduction"] = loss.reduction, "none"
        try:
            return loss(output, target)
        finally:
            vars(loss)["reduction"] = reduction

    def mean(self, output: Any, target: Any, weights: Tensor | None) -> Tensor:
        """Return the batch's loss in float32, since CUDA's autocast refuses BCELoss."""
        if any(part.dtype in _HALVES for part in tensors_in(output)):
            output = map_tensors(output, lambda part: part.float() if part.dtype in _HALVES else part)
        with torch.autocast(next(tensors_in(target)).device.type, enabled=False):
            if weights is None:
                return self.function(output, target).mean()
            return (self._each(output, target, len(weights)) * weights).mean()

    def per_event(self, output: Any, target: Any, weights: Tensor | None) -> np.ndarray:
        """Return each event's loss. Without weights, their mean is exactly that of the batch.

        If the loss is not a mean over the events, every event gets the batch's value.
        """
        events = len(flatten(target))
        if weights is not None:
            return self._each(output, target, events).double().cpu().numpy()
        mean = float(self.mean(output, target, None))
        if not self.mean_suffices:
            with suppress(Exception):  # the loss may need several events, or sum over them
                each = self._each(output, target, events).double().cpu().numpy()
                if np.isclose(each.mean(), mean, rtol=1e-2, atol=1e-6):
                    return each + (mean - each.mean())
        return np.full(events, mean)

    def _each(self, output: Any, target: Any, events: int) -> Tensor:
        losses = self._unreduced(output, target)
        if losses.shape[:1] == (events,):
            return losses.reshape(events, -1).mean(1)
        singly = (
            self.function(*map_tensors((output, target), itemgetter(slice(n, n + 1)))) for n in range(events)
        )
        each = torch.stack([loss.mean() for loss in singly])
        if each.isfinite().all() and not torch.isclose(each.mean(), losses.mean(), rtol=1e-2, atol=1e-6):
            raise InputError(
                "training.loss: the events have weights, and this loss is no plain mean over them. "
                "Let it return one value for each event."
            )
        return each


def weighted(values: Tensor, weights: Tensor | None) -> Tensor:
    """Return the weighted mean of losses that have the shape (events, outputs)."""
    return values.mean() if weights is None else (values.mean(1) * weights).mean()
