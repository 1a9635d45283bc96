"""Hand out an experiment's trials and record their reports. Each record is saved before it is acted on."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tune_sr.errors import SearchError
from tune_sr.spec.settings import Settings
from tune_sr.store.records import CheckpointFile, Metrics, Status, TrialRecord
from tune_sr.store.run import Experiment
from tune_sr.study.search import asha, sampler
from tune_sr.study.search.plan import Plan
from tune_sr.study.search.ranking import Ranking
from tune_sr.study.search.retention import Retention
from tune_sr.training.job import Job, Report

BUDGET_SPENT = "the time budget was spent"

Measure = Callable[[Experiment, TrialRecord, CheckpointFile, Sequence[str]], Metrics]  # the named costs


class Observer(Protocol):
    """Receives what the ledger has recorded, to show or log it. It decides nothing."""

    def experiment_started(self, plan: Plan, records: list[TrialRecord]) -> None: ...

    def trial_troubled(self, experiment: Experiment, record: TrialRecord, warning: str, log: str) -> None: ...

    def trial_reported(self, experiment: Experiment, record: TrialRecord, report: Report) -> None: ...

    def warn(self, text: str) -> None: ...


@dataclass
class Setbacks:
    """What has gone wrong with a trial since its latest report."""

    deaths: int = 0
    timeouts: int = 0
    warned: bool = False  # of its current stall


class Ledger:
    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        ranking: Ranking,
        observer: Observer,
        measure: Measure | None = None,
    ) -> None:
        self.settings, self.plan, self.observer = settings, plan, observer
        self._experiment, self._ranking, self._measure = plan.experiment, ranking, measure
        self._rewind_epoch = 0 if plan.experiment.round else settings.pruning.kept_epoch
        every_epoch = settings.checkpoints.every_epoch
        self._retention = Retention(plan.experiment.run, ranking, self._rewind_epoch, every_epoch)
        self.records = {record.number: record for record in self._experiment.trials()}
        self.setbacks = defaultdict[int, Setbacks](Setbacks)
        self.started: float | None = None  # when this launch's first trial began
        self._spent = max((record.clock for record in self.records.values()), default=0.0)
        self._retrained: set[int] = set()
        self._waiting: list[int] = []
        # If every trial failed, the cause may lie outside the space, and may have been mended since.
        all_failed = all(record.status.broken for record in self.records.values())
        for record in self.records.values():
            if all_failed or record.status == Status.RUNNING:
                self.reopen(record)
        observer.experiment_started(plan, list(self.records.values()))

    def next_job(self) -> Job | None:
        """Return an interrupted trial's job, or else a new trial's. Return None if none can start now."""
        if self._waiting:
            record = self.records[self._waiting.pop(0)]
        elif self._wants_more():
            record = sampler.new_trial(self.settings, self.plan, self._ranking, self.records)
            self.records[record.number] = record
            self._experiment.save_trial(record)
        else:
            return None
        return self.plan.job(record, self.settings.seed)

    def has_work(self) -> bool:
        """Return whether a trial is left to run, or a damaged winner to retrain. No trial may be running."""
        winner = None if self._waiting else self.winner()
        if winner and not self._retention.is_intact(winner, len(winner.epochs)):
            if winner.number in self._retrained:
                raise SearchError(
                    f"the checkpoints of {self._experiment.title} do not read back from "
                    f"{self._experiment.run.location}. Check that storage."
                )
            self._retrained.add(winner.number)
            self.reopen(winner)
        return bool(self._waiting) or self._wants_more()

    def record(self, number: int, report: Report) -> bool:
        """Record a report, and return whether the trial goes on."""
        if report.fatal:
            where = f" (on node {report.node})" if report.node else ""
            raise SearchError(f"{report.reason}{where}\n{report.traceback or ''}".rstrip())
        record = self.records[number]
        self.start_clock(seconds_ago=report.seconds)
        self.setbacks.pop(number, None)
        record.status, record.reason, record.traceback = report.status, report.reason, report.traceback
        record.node = report.node or record.node
        record.seconds += report.seconds
        record.clock = self._clock()
        if report.row:
            record.epochs.append(report.row)
        record.checkpoints += [report.checkpoint] if report.checkpoint else []
        self._measure_costs(record, report)
        if reason := self._reason_to_stop(record, report):
            record.status, record.reason = Status.STOPPED, reason
            self._measure_costs(record, report)
        dropped = self._retention.unneeded(record)
        record.checkpoints = [one for one in record.checkpoints if one not in dropped]
        if record.status == Status.RUNNING:
            self._experiment.save_progress(record, every_epoch=self.settings.checkpoints.every_epoch)
        else:
            self._experiment.save_trial(record)
        for checkpoint in dropped:  # only now that the new one is on record
            self._experiment.run.files.remove(checkpoint.file)
        self.observer.trial_reported(self._experiment, record, report)
        return record.status == Status.RUNNING

    def winner(self) -> TrialRecord | None:
        return self._ranking.winner(self.records.values())

    def _reason_to_stop(self, record: TrialRecord, report: Report) -> str | None:
        if record.status != Status.RUNNING or len(record.epochs) < self._rewind_epoch:
            return None
        if self.out_of_time() and self.could_win(record):
            return BUDGET_SPENT
        stopping = self.settings.search.early_stopping
        if report.row and asha.falls_behind(record, self.records.values(), stopping, self._ranking):
            return f"behind the others at epoch {len(record.epochs)}"
        return None

    def could_win(self, record: TrialRecord) -> bool:
        """Return whether a trial could be the winner if it stopped now."""
        return len(record.epochs) >= self._rewind_epoch and bool(self._ranking.best_epoch(record))

    def start_clock(self, seconds_ago: float) -> None:
        """Start counting against the time budget, unless that has begun."""
        self.started = self.started or time.monotonic() - seconds_ago

    def _clock(self) -> float:
        """Return the experiment's running time in seconds, over all launches."""
        return self._spent + (0 if self.started is None else time.monotonic() - self.started)

    def out_of_time(self) -> bool:
        budget = self.settings.search.time_budget
        return budget is not None and self._clock() >= budget

    def _wants_more(self) -> bool:
        is_due = len(self.records) < self.plan.trials and not (self.out_of_time() and self.winner())
        return is_due and not self.awaits_scouts()

    def awaits_scouts(self) -> bool:
        """Return whether the last, full-length trial must wait for the short ones that still run."""
        is_last = self.plan.scout_epochs is not None and len(self.records) == self.plan.trials - 1
        return is_last and any(record.status == Status.RUNNING for record in self.records.values())

    def _measure_costs(self, record: TrialRecord, report: Report) -> None:
        """Measure costs after a trial's first epoch, to rank it while it runs, and again at its end."""
        if self._measure is None or not self._ranking.needed_costs:
            return
        epoch = self._ranking.best_epoch(record) if record.status.succeeded else None
        if epoch is None and report.row and not record.costs:
            epoch = report.row.epoch
        if epoch is not None and (checkpoint := record.checkpoint(epoch)):
            record.costs = self._measure(self._experiment, record, checkpoint, self._ranking.needed_costs)

    def reopen(self, record: TrialRecord) -> None:
        """Queue a trial to resume from its latest intact checkpoint, or from its start."""
        checkpoints, before = record.checkpoints, len(record.checkpoints)
        while checkpoints and not self._retention.can_resume(record, checkpoints[-1]):
            checkpoints.pop()
        epoch = checkpoints[-1].epoch if checkpoints else 0
        if len(checkpoints) < before:
            fallback = f"its checkpoint of epoch {epoch}" if checkpoints else "its start"
            self.observer.warn(
                f"{self._experiment.title}, trial {record.number} has a damaged or missing checkpoint, "
                f"and falls back to {fallback}."
            )
        record.status, record.reason, record.traceback = Status.RUNNING, None, None
        del record.epochs[epoch:]
        record.costs = record.costs if record.epochs else {}
        self._ranking.forget(record)
        self._experiment.save_trial(record)
        self._waiting.append(record.number)
