"""The part of a task that needs torch: its losses, its metrics and its baseline."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import Images, flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import InputError
from tune_sr.models.losses import EXTRA, CellLoss, EventLoss, ModelWithLoss, PerEvent, mean_of, weights_of
from tune_sr.models.trained_loss import make_trainable
from tune_sr.spec.settings import Settings
from tune_sr.spec.training import Training
from tune_sr.spec.usercode import Code, bound
from tune_sr.store.records import Metrics
from tune_sr.support.generators import seeded
from tune_sr.support.json_values import Record
from tune_sr.tasks.bootstrap import RESAMPLES, Chosen, draws, groups_of
from tune_sr.tasks.metric import Metric

MOST_RESAMPLED = 10_000  # entries
_FEWEST_GROUPS = 100  # in a sample whose spread stands for that of all groups


def takes(metric: Callable[..., Any] | None, argument: str) -> bool:
    with suppress(ValueError):  # a function from a compiled library has no signature
        return metric is not None and argument in inspect.signature(metric).parameters
    return False


class ConstantModel(nn.Module):
    """A baseline that gives the same output for every event."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output

    def forward(self, images: Images) -> Tensor:
        return self.output.expand(len(flatten(images)), *self.output.shape)


class Scorer(ABC):
    """A subclass must set `tracked` and implement the three abstract methods."""

    tracked: tuple[str, ...]  # the metrics computed in every epoch, besides the loss and the search metric

    def __init__(self, search_metric: Metric, settings: Settings, summary: DataSummary, code: Code) -> None:
        self.settings = settings
        self.summary = summary
        self.search_metric = search_metric
        self.code = code

    @abstractmethod
    def evaluator(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        """Wrap the model with its loss. The wrapper's `per_event` must give all that `metric` needs."""

    @abstractmethod
    def metric(self, name: str, events: PerEvent) -> float:
        """Compute one of the task's metrics, one of `tracked`, or the user's metric if `is_own(name)`."""

    @abstractmethod
    def baseline(self, train: Split) -> nn.Module | None:
        """Return a reference model that needs no training, or None if there is none."""

    def baseline_beside(self, model: nn.Module, train: Split) -> nn.Module | None:
        """Return the baseline with outputs shaped like this model's, since a user's loss may rely on that."""
        return self.baseline(train)

    def examine(self, model: nn.Module, inputs: Images) -> None:  # noqa: B027
        """Raise InputError if the model's outputs would be misread. The model may be modified."""

    def trainee(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        """Wrap the model for training steps. The wrapper need not support metrics, so it may be faster."""
        return self.evaluator(model, training, loader)

    def thorough_evaluator(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        """Wrap a winning model for evaluation. The wrapper must also give all that `details` needs."""
        return self.evaluator(model, training, loader)

    def details(self, events: PerEvent) -> Record:
        """Return the numbers that the task's part of the report draws for a round."""
        return Record()

    @property
    def observables(self) -> Sequence[str]:
        """The further metrics of winners, which need `thorough_evaluator` and are quick to resample."""
        return ()

    def all_metrics(self) -> list[str]:
        """Return the names of the metrics that `evaluate` reports."""
        return list(dict.fromkeys([self.search_metric.name, "loss", *self.tracked, *self.observables]))

    def resampled(self, names: Sequence[str], events: PerEvent) -> dict[str, np.ndarray]:
        """Compute the named metrics on each resample of `bootstrap.draws`. A task may do so faster."""
        if not names:
            return {}
        resamples = (Chosen(events, indices) for indices in draws(events))
        values = np.array([[self.value(name, chosen) for name in names] for chosen in resamples], float)
        return dict(zip(names, values.T, strict=True))

    def pictures(self, model: nn.Module, inputs: Images, targets: Images) -> dict[str, np.ndarray]:
        """Return the arrays to store of the first few validation events, for the task's figures."""
        return {}

    def metrics(self, events: PerEvent) -> Metrics:
        names = dict.fromkeys(["loss", self.search_metric.name, *self.tracked])
        return {name: self.value(name, events) for name in names}

    def value(self, name: str, events: PerEvent) -> float:
        """Compute the loss or any other metric."""
        return mean_of(events["loss"], weights_of(events)) if name == "loss" else self.metric(name, events)

    def bootstrap(
        self, events: PerEvent, names: Sequence[str], most: int = MOST_RESAMPLED
    ) -> dict[str, np.ndarray]:
        """Compute each metric on each bootstrap resample. With a single group, all values are NaN.

        With more than `most` entries, only a fixed sample of whole groups is resampled. Its spread is scaled
        to the number of all groups, and centred on the metric of all entries.
        """
        groups = groups_of(events)
        count = int(groups.max(initial=0)) + 1
        if count < 2:
            return dict.fromkeys(names, np.full(RESAMPLES, np.nan))
        if len(groups) <= most:
            return self.resampled(names, events)
        taken = min(count, max(_FEWEST_GROUPS, most * count // len(groups)))
        chosen = np.random.RandomState(0).choice(count, taken, replace=False)
        sample = Chosen(events, chosen if count == len(groups) else np.flatnonzero(np.isin(groups, chosen)))
        return {
            name: self.value(name, events) + (values - self.value(name, sample)) * np.sqrt(taken / count)
            for name, values in self.resampled(names, sample).items()
        }

    def is_own(self, name: str) -> bool:
        return self.search_metric.code is not None and name == self.search_metric.name

    @cached_property
    def own_metric(self) -> Callable[..., Any] | None:
        return self.code(self.search_metric.code) if self.search_metric.code else None

    def own_value(self, outputs: np.ndarray, targets: np.ndarray, events: PerEvent) -> float:
        """Compute the user's metric on a split. It may take `weights`, or return a value for each event."""
        metric, weights = self.own_metric, weights_of(events)
        assert metric is not None
        if takes(metric, "extras"):
            names = self.settings.data.extras or []
            metric = partial(metric, extras={one: torch.from_numpy(events[EXTRA + one]) for one in names})
        arguments = [torch.from_numpy(array) for array in (outputs, targets)]
        if weights is not None and takes(metric, "weights"):
            return float(metric(*arguments, weights=torch.from_numpy(weights)))
        values = torch.as_tensor(metric(*arguments)).double()
        if values.shape[:1] == (len(outputs),):
            return mean_of(values.reshape(len(outputs), -1).mean(1).numpy(), weights)
        if weights is not None:
            raise InputError(
                "search.metric: the events have weights, which your metric does not count. "
                "Give it an argument named 'weights', or let it return one value for each event."
            )
        return float(values.mean())

    def residual_loss(self, training: Training, model: nn.Module) -> CellLoss | EventLoss:
        """Return the loss of a task that predicts numbers: l1, mse, huber or the user's own."""
        own = self.own_loss(training, model)
        return CellLoss(training.loss_name or "l1", training.huber_delta) if own is None else EventLoss(own)

    def own_loss(self, training: Training, model: nn.Module) -> Callable[..., Tensor] | None:
        """Return the user's loss, with the state that it has reached in training with this model.

        A class, such as torch.nn:SmoothL1Loss, is called with the arguments to make the loss.
        """
        if not (training.loss and training.has_own_loss):
            return None
        with seeded(self.settings.seed):
            loss = bound(training.loss, self.code)
        if isinstance(loss, nn.Module):
            make_trainable(loss, training.loss, model)
        return loss
