"""The settings, data and code of a search. Code outside the study and the workers gets only parts of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from tune_sr.data.splitting.splits import Splits, SplitSource
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.factory import ModelFactory
from tune_sr.spec.settings import Settings
from tune_sr.store.code import UserCode
from tune_sr.tasks import task_named
from tune_sr.tasks.base import Task
from tune_sr.tasks.scorer import Scorer


@dataclass(frozen=True)
class Problem:
    """A problem holds no events and no imported code, so that it can be sent to the workers."""

    settings: Settings
    summary: DataSummary
    code: UserCode
    source: SplitSource
    scratch: str | None = None  # a folder on the driver's node that lasts as long as the launch
    safe_draws: int | None = None  # how many of `some_draws` the driver may build; None for all

    @property
    def task(self) -> Task:
        return task_named(self.settings.task)

    @property
    def models(self) -> ModelFactory:
        return self.task.model_factory(self.settings, self.summary, self.code.load)

    def some_models(self) -> Iterator[nn.Module]:
        """Yield a few models from the space, for the checks before training."""
        return self.models.some(self.settings.model, self.safe_draws)

    @property
    def scorer(self) -> Scorer:
        return self.task.scorer(self.settings, self.summary, self.code.load)

    def open_splits(self) -> Splits:
        return self.source.open(self.summary)

    def sharing(self, splits: Splits) -> Splits:
        """Return splits whose prepared batches are shared between the workers on the driver's node."""
        if self.scratch is None or not Path(self.scratch).is_dir():
            return splits
        named = splits._asdict().items()
        return Splits(
            *(replace(split, resident={}, shared=Path(self.scratch, name)) for name, split in named)
        )
