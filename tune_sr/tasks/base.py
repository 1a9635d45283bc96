"""The base class of a task.

Spaces, tables and reports are read without torch. So a task's `__init__` does not import torch at its top,
and the methods that need torch or Matplotlib import their module when they are called.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tune_sr.data.inference.discovery import Discovery
from tune_sr.data.selection.request import Roles
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.settings import BuiltIns, ModelContext
from tune_sr.spec.base import is_code
from tune_sr.spec.settings import Mode, Plots, Pruning, Settings
from tune_sr.spec.usercode import Code
from tune_sr.store.records import Metrics
from tune_sr.support.json_values import Json
from tune_sr.tasks.metric import Metric

if TYPE_CHECKING:
    from torch import Tensor

    from tune_sr.data.loading.events import Images
    from tune_sr.data.splitting.splits import Splits
    from tune_sr.models.factory import ModelFactory
    from tune_sr.models.losses import ModelWithLoss
    from tune_sr.models.stacking import StackedLoss
    from tune_sr.tasks.figures import BoardImage, Outcome, ReportSection
    from tune_sr.tasks.scorer import Scorer


@dataclass(frozen=True)
class Proposal:
    """The `data` section that `init` would write for a task."""

    inputs: Json
    targets: Json
    further: Json = field(default_factory=dict)  # other keys of `data`
    guess: str | None = None  # what had to be assumed; a task that assumes nothing goes first


class Task(ABC):
    """A subclass must set the five attributes that have no default, and implement `scorer`."""

    roles: Roles  # how its inputs and its targets are read
    models: ClassVar[BuiltIns]
    losses: Sequence[str]  # the first is the default
    metrics: ClassVar[Mapping[str, Mode]]  # those that can be `search.metric`; the first is the default
    ideals: ClassVar[Mapping[str, float]] = {}  # for metrics that are best near a value; their mode is min
    weights_need: ClassVar[Sequence[str]] = ()  # the keys of `DataSummary.fitted` that trained weights assume
    baseline_name: str
    draws_baseline = True  # whether the baseline is close enough to the rounds to share their figure

    @abstractmethod
    def scorer(self, settings: Settings, summary: DataSummary, code: Code) -> "Scorer":
        """Return the object that computes the task's losses, metrics and baseline."""

    def stacked_loss(self, trainee: "ModelWithLoss") -> "StackedLoss | None":
        """Return the loss of `Scorer.trainee` for a stack of trials, or None if it has no such form."""
        return None

    # The data and the model

    def propose(self, found: Discovery) -> Proposal | None:
        """Return the `data` section that `init` would write, or None if the files do not suit the task."""
        return None

    def survey(self, splits: "Splits", summary: DataSummary, settings: Settings) -> DataSummary:
        """Check the targets, and add what the task must know about them to the summary."""
        return summary

    def cautions(self, summary: DataSummary) -> list[str]:
        """Return warnings about the data, which are shown before any trial runs."""
        return []

    def describe_targets(self, summary: DataSummary) -> str:
        return str(summary.targets)

    def default_model(self, summary: DataSummary) -> str:
        return next(iter(self.models))

    def default_loss(self, settings: Settings) -> str:
        return self.losses[0]

    def default_metric(self, settings: Settings) -> str:
        return next(iter(self.metrics))

    def default_tolerance(self, settings: Settings) -> float:
        """Return the `pruning.tolerance` for a space that states none."""
        return Pruning.model_fields["tolerance"].default

    def check(self, settings: Settings) -> None:
        """Raise `Mistake` if sections that are valid separately conflict in this task."""
        return

    def output_size(self, summary: DataSummary) -> int:
        """Return how many numbers a model outputs for one event."""
        return summary.targets.size

    # What exports and `predict` return

    def output_names(self, summary: DataSummary) -> list[str]:
        taken = summary.inputs.names
        return [f"predicted_{name}" if name in taken else name for name in summary.targets.names]

    def outputs(self, summary: DataSummary, returned: "Images") -> tuple["Tensor", ...]:
        """Convert the model's output to one tensor for each of `output_names`."""
        from tune_sr.data.loading.events import flatten

        if len(summary.targets.names) == 1 and not isinstance(returned, list | tuple):
            return (returned,)
        return tuple(summary.targets.branches(flatten(returned)))

    def describe_outputs(self, summary: DataSummary) -> str:
        return ", ".join(self.output_names(summary))

    def describe_weights(self, summary: DataSummary) -> str | None:
        """Return a note for users who load the state dict into their own model, if they need one."""
        return None

    def predicted_branches(self, summary: DataSummary, outputs: list[np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(summary.targets.names, outputs, strict=True))

    # Tables and figures

    def unit(self, metric: str, settings: Settings) -> str | None:
        return None

    def further_metrics(self, details: Json) -> Metrics:
        """Return the metrics in the scorer's `details` that become columns of the tables."""
        return {}

    def columns(self, summary: DataSummary) -> Json:
        """Return facts about the data that are added to every row of the table of rounds."""
        return {}

    def remarks(self, summary: DataSummary, details: Json) -> list[str]:
        """Return the notes that a reader needs to interpret the recommended round's metric."""
        return []

    def report(self, outcome: "Outcome") -> Iterator["ReportSection"]:
        return iter(())

    def board_images(self, pictures: bytes | None, summary: DataSummary, plots: Plots) -> list["BoardImage"]:
        """Return TensorBoard images, made from the scorer's `pictures` of one round."""
        return []

    # Derived from the methods above

    def search_metric(self, settings: Settings, summary: DataSummary | None = None) -> Metric:
        """Return the metric to optimise. A task may adapt it to the data, once that has been surveyed.

        A user's metric is named after its callable, with the prefix `own_` if a built-in one has that name.
        """
        name = settings.search.metric or self.default_metric(settings)
        if not is_code(name):
            return Metric(name, self.metrics[name], ideal=self.ideals.get(name))
        assert settings.search.mode is not None
        own = name.rpartition(":")[2]
        return Metric(f"own_{own}" if own in self.metrics else own, settings.search.mode, code=name)

    def model_factory(self, settings: Settings, summary: DataSummary, code: Code) -> "ModelFactory":
        from tune_sr.models.factory import ModelFactory

        context = ModelContext(summary, settings.data.periodic, self.output_size(summary))
        return ModelFactory(self.models, context, code)
