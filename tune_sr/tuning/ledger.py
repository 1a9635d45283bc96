"""The driver's book of one experiment. It alone writes trial records, each before anything acts on it."""

import time
from collections import Counter

from tune_sr.errors import SearchError
from tune_sr.results.monitor import Monitor
from tune_sr.seeds import derive
from tune_sr.spec.distributions import values_at
from tune_sr.spec.settings import Settings
from tune_sr.spec.trial import with_numbers
from tune_sr.store.files import finite
from tune_sr.store.records import Checkpoint, TrialRecord
from tune_sr.training.job import Job, Plan, Report
from tune_sr.tuning import asha, sampler

MAX_LOSSES = 3  # of its worker in a row, without progress, before a trial counts as failed


class Ledger:
    def __init__(self, settings: Settings, plan: Plan, monitor: Monitor) -> None:
        self.settings, self.plan, self._monitor, self._experiment = settings, plan, monitor, plan.experiment
        self.records = {record.number: record for record in self._experiment.trials()}
        self._losses: Counter[int] = Counter()
        self._retrained: set[int] = set()
        self._scores: dict[int, float | None] = {}
        self._spent = max((record.clock for record in self.records.values()), default=0.0)
        self._started: float | None = None
        self._rewind_epoch = 0 if self._experiment.round else settings.pruning.kept_epoch
        hopeless = not any(record.status == "running" or record.succeeded for record in self.records.values())
        # If every trial failed, the cause may lie outside the space, and may have been mended since.
        self._waiting: list[int] = []
        for record in self.records.values():
            if hopeless or record.status == "running":
                self._reopen(record)
        monitor.experiment_started(plan, list(self.records.values()))

    def next_job(self) -> Job | None:
        """An interrupted trial if there is one, else a new one. None once all have been handed out."""
        if self._waiting:
            record = self.records[self._waiting.pop(0)]
        elif self._wants_more():
            record = self._new_trial()
        else:
            return None
        resume = record.checkpoints[-1] if record.checkpoints else None
        return Job(
            record.number, record.config, self._experiment.seed(self.settings.seed, record.number), resume
        )

    def has_work(self) -> bool:
        """Call it while no trial runs."""
        winner = self.winner()
        if (
            winner
            and not self._waiting
            and not self._is_intact(self._kept(winner, len(winner.epochs)), winner)
        ):
            if winner.number in self._retrained:
                raise SearchError(
                    f"the checkpoints of {self._experiment.title} do not read back from "
                    f"{self._experiment.run.location}. Check that storage."
                )
            self._retrained.add(winner.number)
            self._reopen(winner)
        return bool(self._waiting) or self._wants_more()

    def record(self, number: int, report: Report) -> bool:
        """Record a report, and say whether the trial goes on."""
        if report.status == "fatal":
            where = f" (on node {report.node})" if report.node else ""
            raise SearchError(f"{report.reason}{where}\n{report.traceback or ''}".rstrip())
        record, now = self.records[number], time.monotonic()
        self._started = self._started or now - report.seconds
        self._losses.pop(number, None)
        record.status, record.reason, record.traceback = report.status, report.reason, report.traceback
        record.node, record.seconds = report.node or record.node, record.seconds + report.seconds
        record.clock = self._spent + now - self._started
        if report.row:
            record.epochs.append(finite(report.row))
        if record.status == "running" and len(record.epochs) >= self._rewind_epoch:
            if self._out_of_time() and self._best_epoch(record):
                record.status, record.reason = "stopped", "the time budget was spent"
            elif report.row and asha.falls_behind(record, self.records.values(), self.settings):
                record.status, record.reason = "stopped", f"behind the others at epoch {len(record.epochs)}"
        dropped = self._add_checkpoint(record, report.checkpoint)
        self._experiment.save_trial(record)
        for checkpoint in dropped:  # only now that the new one is on record
            self._experiment.run.files.remove(checkpoint.file)
        self._monitor.trial_reported(self._experiment, record, report)
        return record.status == "running"

    def lost(self, number: int, cause: str) -> None:
        """A trial's worker or node has died."""
        self._losses[number] += 1
        if self._losses[number] > MAX_LOSSES:
            self.record(number, Report("failed", f"its worker died {MAX_LOSSES + 1} times in a row: {cause}"))
        else:
            self._monitor.warn(
                f"{self._experiment.title}, trial {number} lost its worker, and goes on from its checkpoint."
            )
            self._reopen(self.records[number])

    def winner(self) -> TrialRecord | None:
        scored = [(score, r.number) for r in self.records.values() if (score := self._score(r)) is not None]
        return self.records[min(scored)[1]] if scored else None

    def _best_epoch(self, record: TrialRecord, until: int | None = None) -> int | None:
        best = record.best(self.settings.metric, self.settings.sign, until)
        return best["epoch"] if best else None

    def _score(self, record: TrialRecord) -> float | None:
        """Lower is better. None for a trial that cannot win."""
        if not record.succeeded:
            return None
        if record.number not in self._scores:
            metric, sign = self.settings.metric, self.settings.sign
            best = record.best(metric, sign)
            self._scores[record.number] = sign * best[f"val_{metric}"] if best else None
        return self._scores[record.number]

    def _out_of_time(self) -> bool:
        budget = self.settings.search.time_budget
        return (
            budget is not None
            and self._spent + (time.monotonic() - self._started if self._started else 0) >= budget
        )

    def _wants_more(self) -> bool:
        return len(self.records) < self.plan.trials and not (self._out_of_time() and self.winner())

    def _new_trial(self) -> TrialRecord:
        number = next(n for n in range(len(self.records) + 1) if n not in self.records)
        tree, kind = self.plan.tree, self.settings.search.sampler
        history = [
            (record, self._score(record)) for record in self.records.values() if record.status != "running"
        ]
        seed = derive(self._experiment.seed(self.settings.seed, number), "sampler")
        point = sampler.suggest(
            tree, sampler.fixed_part(tree, number, self.plan.first, kind), history, kind, seed
        )
        record = self.records[number] = TrialRecord(number, point, with_numbers(values_at(tree, point)))
        self._experiment.save_trial(record)
        return record

    def _kept(self, record: TrialRecord, until: int) -> set[int]:
        """The epochs whose checkpoints a trial needs, had it trained for `until` epochs."""
        epochs = {
            self._best_epoch(record, until),
            self._rewind_epoch if self._rewind_epoch <= until else None,
        }
        return {epoch for epoch in epochs if epoch}

    def _is_intact(self, epochs: set[int], record: TrialRecord) -> bool:
        checkpoints = [record.checkpoint(epoch) for epoch in epochs]
        return all(
            checkpoint and self._experiment.run.read_checkpoint(checkpoint) for checkpoint in checkpoints
        )

    def _add_checkpoint(self, record: TrialRecord, new: Checkpoint | None) -> list[Checkpoint]:
        """Returns those that are no longer needed. A running trial keeps one more, to fall back on."""
        everything = record.checkpoints + ([new] if new else [])
        latest = everything[-2:] if record.status == "running" else everything[-1:]
        epochs = set().union(*(self._kept(record, checkpoint.epoch) for checkpoint in latest))
        record.checkpoints = [
            one
            for one in everything
            if one in latest
            or (not one.samples and (one.epoch in epochs or self.settings.checkpoints.every_epoch))
        ]
        return [one for one in everything if one not in record.checkpoints]

    def _reopen(self, record: TrialRecord) -> None:
        """Queue a trial to go on from its latest sound checkpoint, or from its start."""
        checkpoints = record.checkpoints
        expected = checkpoints[-1] if checkpoints else None
        while checkpoints and not (
            self._experiment.run.read_checkpoint(checkpoints[-1])
            and checkpoints[-1].epoch < record.config["training"]["epochs"]
            and self._is_intact(self._kept(record, checkpoints[-1].epoch), record)
        ):
            checkpoints.pop()
        epoch = checkpoints[-1].epoch if checkpoints else 0
        if expected and expected not in checkpoints:
            self._monitor.warn(
                f"{self._experiment.title}, trial {record.number} has a damaged or missing checkpoint, "
                f"and falls back to {f'its checkpoint of epoch {epoch}' if checkpoints else 'its start'}."
            )
        record.status, record.reason, record.traceback = "running", None, None
        del record.epochs[epoch:]
        self._scores.pop(record.number, None)
        self._experiment.save_trial(record)
        self._monitor.trial_reopened(self._experiment, record)
        self._waiting.append(record.number)
