"""Hand out an experiment's trials and record their reports. Each record is saved before it is acted on."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tune_sr.errors import SearchError, listing
from tune_sr.spec.settings import Settings
from tune_sr.store.records import CheckpointFile, Metrics, Status, TrialRecord
from tune_sr.store.run import Experiment
from tune_sr.study.search import asha, sampler
from tune_sr.study.search.plan import Plan
from tune_sr.study.search.ranking import Ranking
from tune_sr.study.search.retention import Retention
from tune_sr.study.search.waves import Waves
from tune_sr.training.job import Job, Report, StackJob, StackReport

BUDGET_SPENT = "the time budget was spent"

Measure = Callable[[Experiment, TrialRecord, CheckpointFile, Sequence[str]], Metrics]  # the named costs


class Observer(Protocol):
    """Receives what the ledger has recorded, to show or log it. It decides nothing."""

    def experiment_started(self, plan: Plan, records: list[TrialRecord]) -> None: ...

    def trial_troubled(self, experiment: Experiment, record: TrialRecord, warning: str, log: str) -> None: ...

    def trial_reported(self, experiment: Experiment, record: TrialRecord, report: Report) -> None: ...

    def warn(self, text: str) -> None: ...

    def note(self, text: str) -> None: ...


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
        waves: Waves | None = None,
    ) -> None:
        """Without `waves`, no new trial trains in a stack."""
        self._waves = waves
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
        self._waiting: list[list[int]] = []  # the numbers of one trial, or of those that go on in one stack
        # If every trial failed, the cause may lie outside the space, and may have been mended since.
        all_failed = all(record.status.broken for record in self.records.values())
        for record in self.records.values() if all_failed else ():
            record.status = Status.RUNNING
        for record in self.records.values():
            if record.status == Status.RUNNING and not any(record.number in one for one in self._waiting):
                self.reopen(record)
        observer.experiment_started(plan, list(self.records.values()))

    def next_work(self, slots: int) -> Job | StackJob | None:
        """Return a stack's job or a trial's, or None if none can start now. `slots` jobs run at a time."""
        if self._waves and (end := self._end_of_new_wave(self._waves, slots)):
            self._draw_wave(self._waves, end, slots)
        if not self._waiting or self.records[self._waiting[0][0]].stack is None:
            return self.next_job()
        records = [self.records[number] for number in self._waiting.pop(0)]
        rungs = asha.rungs(self.settings.search.early_stopping, records[0].config.epochs)
        jobs = tuple(self.plan.job(record, self.settings.seed) for record in records)
        return StackJob(jobs, pauses=(1, self._rewind_epoch, *rungs))  # costs are measured after one epoch

    def next_job(self) -> Job | None:
        """Return an interrupted trial's job, or else a new trial's. Return None if none can start now."""
        if self._waiting:
            (record,) = (self.records[number] for number in self._waiting.pop(0))
        elif self._wants_more():
            record = self._draw()
            self._experiment.save_trial(record)
        else:
            return None
        return self.plan.job(record, self.settings.seed)

    def _draw(self) -> TrialRecord:
        record = sampler.new_trial(self.settings, self.plan, self._ranking, self.records)
        self.records[record.number] = record
        return record

    def _end_of_new_wave(self, waves: Waves, slots: int) -> int | None:
        """Return the number that follows the wave which is to be drawn now, if there is one."""
        end = max((record.wave or 0 for record in self.records.values()), default=0)
        if end > len(self.records):  # the last launch ended while it saved this wave, or dissolved part of it
            return None if any(record.seconds for record in self._of_wave(end)) else end
        if self._running() or not self._wants_more():
            return None
        size = waves.size(len(self.records), slots)
        return len(self.records) + size if size else None

    def _draw_wave(self, waves: Waves, end: int, slots: int) -> None:
        while len(self.records) < end:
            self._draw().wave = end
        wave = self._of_wave(end)
        stacks = waves.divided(wave, slots)
        firsts = {record.number: stack[0].number for stack in stacks for record in stack}
        self._waiting = [one for one in self._waiting if self.records[one[0]].wave != end]
        self._waiting += [[record.number for record in stack] for stack in stacks]
        for record in wave:
            record.stack = firsts.get(record.number)
            self._waiting += [[record.number]] if record.stack is None else []
            self._experiment.save_trial(record)

    def _of_wave(self, end: int) -> list[TrialRecord]:
        return [record for record in self.records.values() if record.wave == end]

    def _running(self) -> list[TrialRecord]:
        return [record for record in self.records.values() if record.status == Status.RUNNING]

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
        _raise_if_fatal(report)
        self.start_clock(seconds_ago=report.seconds)
        self._record({number: report})
        return self.records[number].status == Status.RUNNING

    def record_stack(self, job: StackJob, outcome: StackReport) -> bool:
        """Record a stack's report, and return whether its job goes on. If not, the rest of it is queued."""
        if outcome.failure:
            _raise_if_fatal(outcome.failure)
            self.dissolve([one.number for one in job.jobs], str(outcome.failure.reason))
            return False
        self.start_clock(seconds_ago=outcome.seconds)
        in_stack = [number for number, one in outcome.reports.items() if one.status == Status.RUNNING]
        self._record(outcome.reports)
        left = [number for number in in_stack if self.records[number].status == Status.RUNNING]
        if left and left != in_stack:
            self._waiting.insert(0, sorted(left))
        return bool(left) and left == in_stack

    def dissolve(self, numbers: Sequence[int], reason: str) -> None:
        """Let a stack's trials train alone, where a fault shows whose it is, and draw no further wave."""
        records = [
            self.records[number] for number in numbers if self.records[number].status == Status.RUNNING
        ]
        self.observer.note(f"{self._experiment.title}: trials {listing(numbers)} train alone: {reason}")
        self._waves = None
        for record in records:
            self.setbacks.pop(record.number, None)
            if record.epochs:
                record.stack = None
                self.reopen(record)
            else:  # it is drawn again in its turn, when the sampler knows more
                self._experiment.remove_trial(self.records.pop(record.number).number)

    def _record(self, reports: Mapping[int, Report]) -> None:
        """Record the reports of one trial, or of one stack, whose trials are then judged together."""
        records = [self.records[number] for number in reports]
        previous = [record.checkpoints[-1:] for record in records]
        for record in records:
            self._add(record, reports[record.number])
        reasons = [self._reason_to_stop(record, reports[record.number]) for record in records]
        dropped: list[CheckpointFile] = []
        for record, reason, before in zip(records, reasons, previous, strict=True):
            if reason:
                record.status, record.reason = Status.STOPPED, reason
                self._measure_costs(record, reports[record.number])
            # A checkpoint may be damaged. And a stack goes back to its last report unless all are saved.
            dropped += self._save(
                record, before if record.status == Status.RUNNING or len(records) > 1 else ()
            )
        for record in records:
            if record.status != Status.RUNNING and self._retention.unneeded(record):
                dropped += self._save(record, ())
        for checkpoint in dropped:  # only now that the new one is on record
            self._experiment.run.files.remove(checkpoint.file)
        for record in records:
            self.observer.trial_reported(self._experiment, record, reports[record.number])

    def _add(self, record: TrialRecord, report: Report) -> None:
        self.setbacks.pop(record.number, None)
        record.status, record.reason, record.traceback = report.status, report.reason, report.traceback
        record.node = report.node or record.node
        record.seconds += report.seconds
        record.clock = self._clock()
        record.epochs += filter(None, (*report.earlier_rows, report.row))
        record.checkpoints += filter(None, (*report.earlier_checkpoints, report.checkpoint))
        self._measure_costs(record, report)

    def _save(self, record: TrialRecord, previous: Sequence[CheckpointFile]) -> list[CheckpointFile]:
        """Save a record without the checkpoints that it no longer needs, and return those."""
        dropped = self._retention.unneeded(record, previous)
        record.checkpoints = [one for one in record.checkpoints if one not in dropped]
        if record.status == Status.RUNNING:
            self._experiment.save_progress(record, every_epoch=self.settings.checkpoints.every_epoch)
        else:
            self._experiment.save_trial(record)
        return dropped

    def winner(self) -> TrialRecord | None:
        return self._ranking.winner(self.records.values())

    def _reason_to_stop(self, record: TrialRecord, report: Report) -> str | None:
        if record.status != Status.RUNNING or len(record.epochs) < self._rewind_epoch:
            return None
        if self.out_of_time() and self.could_win(record):
            return BUDGET_SPENT
        stopping = self.settings.search.early_stopping
        # The other stacks of a trial's wave are left out, since how far they have come is a matter of timing.
        rivals = (
            one for one in self.records.values() if record.stack is None or _is_settled_for(one, record)
        )
        if report.row and asha.falls_behind(record, rivals, stopping, self._ranking):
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
        return is_due and not self.awaits_running_trials()

    def awaits_running_trials(self) -> bool:
        """Return whether the next draw must wait: for a wave, or for the scouts of a full-length trial."""
        if self._waiting or len(self.records) >= self.plan.trials:
            return False
        is_last = self.plan.scout_epochs is not None and len(self.records) == self.plan.trials - 1
        return any(is_last or (self._waves and record.wave) for record in self._running())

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
        """Queue a trial to resume from its latest intact checkpoint, or from its start, with its stack."""
        record.status, records = Status.RUNNING, [record]
        if record.stack is not None:
            records = [one for one in self.records.values() if one.stack == record.stack]
        for one in records:
            if one.status == Status.RUNNING:
                self._drop_damaged_checkpoints(one)
        if record.stack is not None:
            records = self._retention.rewound_together(records)
        for one in records:
            one.status, one.reason, one.traceback = Status.RUNNING, None, None
            del one.epochs[one.checkpoints[-1].epoch if one.checkpoints else 0 :]
            one.costs = one.costs if one.epochs else {}
            self._ranking.forget(one)
            self._experiment.save_trial(one)
        self._waiting.append([one.number for one in records])

    def _drop_damaged_checkpoints(self, record: TrialRecord) -> None:
        checkpoints, before = record.checkpoints, len(record.checkpoints)
        while checkpoints and not self._retention.can_resume(record, checkpoints[-1]):
            checkpoints.pop()
        if len(checkpoints) < before:
            fallback = f"its checkpoint of epoch {checkpoints[-1].epoch}" if checkpoints else "its start"
            self.observer.warn(
                f"{self._experiment.title}, trial {record.number} has a damaged or missing checkpoint, "
                f"and falls back to {fallback}."
            )


def _raise_if_fatal(report: Report) -> None:
    if report.fatal:
        where = f" (on node {report.node})" if report.node else ""
        raise SearchError(f"{report.reason}{where}\n{report.traceback or ''}".rstrip())


def _is_settled_for(other: TrialRecord, stacked: TrialRecord) -> bool:
    """Return whether another trial is in this one's stack, or was drawn before its wave."""
    return other.stack == stacked.stack or (other.wave != stacked.wave and other.number < stacked.number)
