"""A trial in a stack. The stack takes its steps, and it keeps its own curve, log and checkpoints."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.method import Gradients, Progress
from tune_sr.data.splitting.splits import Split
from tune_sr.models.losses import PerEvent
from tune_sr.models.stacking import Stackable
from tune_sr.store.records import EpochRow, Status
from tune_sr.support.nested import map_tensors
from tune_sr.support.seeds import derive
from tune_sr.training.checkpoint import Checkpoint
from tune_sr.training.evaluation import evaluate
from tune_sr.training.job import Report
from tune_sr.training.optimizer import State
from tune_sr.training.trial import Diverged, Trial

_VALIDATED_AT_ONCE = 256  # as a batch size. Only small models are stacked


class StackedTrial(Trial):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.generator = torch.Generator()  # it stands for torch's global one, which a trial alone draws from
        self.order = np.zeros(0, int)
        self.moments: State | None = None  # views of the stack's optimiser state, once it has one
        self.before_acting_alone: Callable[[], None] = lambda: None
        self.report = Report()  # all that has happened since the last one
        self._validated: PerEvent | None = None
        self._best: EpochRow | None = None
        self._unsaved_best: Checkpoint | None = None
        self._unsaved: list[Checkpoint] = []

    def begin_epoch(self) -> None:
        self.generator.manual_seed(derive(self.job.seed, self.position.epoch, 0, self.group.rank))
        self.order = self._shuffled()[0]
        self.manager.begin_epoch()
        self._log.begin_epoch()
        self.trainee.train()

    def learning_rates(self, steps: list[Progress]) -> list[float]:
        rates = list(map(self._schedule, steps))
        self._lr = rates[-1]
        return rates

    def track(self, sums: list[float], samples: int) -> None:
        """Note the leading fields of `BatchLoss`, summed over the steps that the stack has just taken."""
        self.position.samples += samples
        try:
            self._note(samples, *sums)
        except Diverged as error:
            self._diverged(error)

    def end_epoch(self, validated: PerEvent | None, seconds: float, *, is_kept: bool) -> None:
        """Add the epoch's row to the report. `seconds` is this trial's share of the stack's training time."""
        self._validated, self.position.train_seconds = validated, seconds
        self.manager._restore(self.manager._state() | {"seconds": seconds})
        try:
            row = self._end_epoch()
        except Diverged as error:
            self._diverged(error)
            return
        self.report.earlier_rows.append(row)
        if row.epoch == self.job.training.epochs:
            self.report.status = Status.COMPLETE
        is_best = self.scorer.search_metric.best_epoch(filter(None, (self._best, row))) is row
        if is_best:
            self._best, self._unsaved_best = row, self.checkpoint()
        if is_kept:
            self._unsaved.append(self.checkpoint())

    def _diverged(self, error: Diverged) -> None:
        self.report.status, self.report.reason = (
            Status.DIVERGED,
            f"{error} in epoch {self.position.epoch + 1}",
        )

    def take_report(self) -> tuple[Report, list[Checkpoint]]:
        """Return the report, and the checkpoints that it needs: the best, the kept and the latest epochs."""
        report, self.report = self.report, Report()
        report.log, unsaved = self._log.take(), [self._unsaved_best, *self._unsaved]
        if report.status != Status.DIVERGED:
            report.row = report.earlier_rows.pop()
            unsaved.append(self.checkpoint())
        self._unsaved_best, self._unsaved = None, []
        by_epoch = {one.position.epoch: one for one in unsaved if one}
        return report, [by_epoch[epoch] for epoch in sorted(by_epoch)]

    def checkpoint(self) -> Checkpoint:
        """Return a checkpoint that shares no memory with the stack, and that a trial alone can resume."""
        own = super().checkpoint()
        return replace(
            own,
            model=replace(own.model, model=map_tensors(own.model.model, Tensor.clone)),
            optimizer=map_tensors(self.moments or own.optimizer, Tensor.clone),
            compression=map_tensors(own.compression, Tensor.clone),
            position=copy.copy(own.position),
        )

    def evaluate(self, model: nn.Module, split: Split) -> PerEvent:
        validated, self._validated = self._validated, None
        if validated is not None:
            return validated
        if self.job.training.has_own_loss or not isinstance(model, Stackable):
            return super().evaluate(model, split)  # users' code may depend on the size of a batch
        evaluator = self.scorer.evaluator(model, self.job.training, self._loader).to(self.device)
        return evaluate(evaluator.for_means(), split, max(self.batch_size, _VALIDATED_AT_ONCE))

    def _gradients(self) -> Gradients:
        self.before_acting_alone()
        return super()._gradients()
