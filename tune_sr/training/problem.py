"""All that a search is about. Only the study and the workers see it whole; they hand on its parts."""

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
    """It holds no events and no imported code, so that it can be sent to the workers."""

    settings: Settings
    summary: DataSummary
    code: UserCode
    source: SplitSource
    scratch: str | None = None  # a folder on the driver's node that lasts as long as the launch
    safe_draws: int | None = None  # of `some_draws`, if not all can be tried in the driver

    @property
    def task(self) -> Task:
        return task_named(self.settings.task)

    @property
    def models(self) -> ModelFactory:
        return self.task.model_factory(self.settings, self.summary, self.code.load)

    def some_models(self) -> Iterator[nn.Module]:
        """For the checks ahead of training."""
        return self.models.some(self.settings.model, self.safe_draws)

    @property
    def scorer(self) -> Scorer:
        return self.task.scorer(self.settings, self.summary, self.code.load)

    def open_splits(self) -> Splits:
        return self.source.open(self.summary)

    def sharing(self, splits: Splits) -> Splits:
        """The same splits, which on the driver's node pass their prepared batches from worker to worker."""
        if self.scratch is None or not Path(self.scratch).is_dir():
            return splits
        named = splits._asdict().items()
        return Splits(
            *(replace(split, resident={}, shared=Path(self.scratch, name)) for name, split in named)
        )
