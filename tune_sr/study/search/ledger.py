"""The driver's book of one experiment. It alone writes trial records, each before anything acts on it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from tune_sr.errors import SearchError
from tune_sr.spec.distributions import Point
from tune_sr.spec.settings import Settings
from tune_sr.store.records import CheckpointFile, Metrics, Status, TrialRecord
from tune_sr.store.run import Experiment
from tune_sr.study.search import asha, sampler
from tune_sr.study.search import stalls as silence
from tune_sr.study.search.plan import Plan, config_at
from tune_sr.study.search.ranking import Ranking
from tune_sr.study.search.stalls import WorkerDiagnostics
from tune_sr.support.seeds import derive
from tune_sr.training.job import Job, Report

MAX_LOSSES = 3  # of its worker in a row, without progress, before a trial counts as failed
MAX_TIMEOUTS = 1  # likewise: a stalled mount or a lost message is no fault of the trial
_UNKNOWN_CAUSE = "it left no word, as after SIGKILL, a lack of memory, os._exit or the loss of its node"
_BUDGET_SPENT = "the time budget was spent"

Measure = Callable[[Experiment, TrialRecord, CheckpointFile, Sequence[str]], Metrics]  # the named costs


class Observer(Protocol):
    """Is told what the ledger has recorded. It decides nothing."""

    def experiment_started(self, plan: Plan, records: list[TrialRecord]) -> None: ...

    def trial_troubled(self, experiment: Experiment, record: TrialRecord, warning: str, log: str) -> None: ...

    def trial_reported(self, experiment: Experiment, record: TrialRecord, report: Report) -> None: ...

    def warn(self, text: str) -> None: ...


class Ledger:
    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        ranking: Ranking,
        observer: Observer,
        measure: Measure | None = None,
    ) -> None:
        self._measure = measure
        self.settings, self.plan = settings, plan
        self._experiment, self._ranking, self._observer = plan.experiment, ranking, observer
        self.records = {record.number: record for record in self._experiment.trials()}
        self._losses: Counter[int] = Counter()
        self._timeouts: Counter[int] = Counter()
        self._warned: set[int] = set()  # the trials whose present silence has been warned of
        self._retrained: set[int] = set()
        self._waiting: list[int] = []
        self._spent = max((record.clock for record in self.records.values()), default=0.0)
        self._started: float | None = None
        self._rewind_epoch = 0 if self._experiment.round else settings.pruning.kept_epoch
        # If every trial failed, the cause may lie outside the space, and may have been mended since.
        all_failed = all(record.status.broken for record in self.records.values())
        for record in self.records.values():
            if all_failed or record.status == Status.RUNNING:
                self._reopen(record)
        observer.experiment_started(plan, list(self.records.values()))

    def next_job(self) -> Job | None:
        """An interrupted trial if there is one, else a new one. None once all have been handed out."""
        if self._waiting:
            record = self.records[self._waiting.pop(0)]
        elif self._wants_more():
            record = self._new_trial()
        else:
            return None
        return self.plan.job(record, self.settings.seed)

    def has_work(self) -> bool:
        """Call it while no trial runs."""
        winner = None if self._waiting else self.winner()
        if winner and not self._is_intact(winner, len(winner.epochs)):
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
        if report.fatal:
            where = f" (on node {report.node})" if report.node else ""
            raise SearchError(f"{report.reason}{where}\n{report.traceback or ''}".rstrip())
        record = self.records[number]
        self._started = self._started or time.monotonic() - report.seconds
        del self._losses[number], self._timeouts[number]
        self._warned.discard(number)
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
        dropped = self._drop_checkpoints(record)
        if record.status == Status.RUNNING:
            self._experiment.save_progress(record, every_epoch=self.settings.checkpoints.every_epoch)
        else:
            self._experiment.save_trial(record)
        for checkpoint in dropped:  # only now that the new one is on record
            self._experiment.run.files.remove(checkpoint.file)
        self._observer.trial_reported(self._experiment, record, report)
        return record.status == Status.RUNNING

    def lost(self, number: int, diagnostics: WorkerDiagnostics) -> None:
        """A trial's worker or node has died."""
        self._losses[number] += 1
        cause = diagnostics.cause or _UNKNOWN_CAUSE
        if self._losses[number] > MAX_LOSSES:
            self._give_up(number, f"its worker died {MAX_LOSSES + 1} times in a row ({cause})", diagnostics)
        else:
            self._try_again(number, f"lost its worker ({cause})", diagnostics)

    def patience(self, number: int) -> float:
        """The seconds of silence after which `must_end` wants to hear of a running trial."""
        limits = [self.settings.search.trial_timeout or self._until_warning(number)]
        if self._out_of_time() or self._started is None:  # silence starts the clock, if nothing else has
            limits.append(self._past_the_budget(number))
        return min(limits)

    def must_end(self, number: int, diagnostics: WorkerDiagnostics) -> bool:
        """Whether a silent trial's worker is to be killed. Call `ended_silent` once it has been."""
        self._started = self._started or time.monotonic() - diagnostics.silent
        timeout = self.settings.search.trial_timeout
        if timeout and diagnostics.silent >= timeout:
            return True
        if self._out_of_time() and diagnostics.silent >= self._past_the_budget(number):
            return True
        if not timeout and diagnostics.silent >= self._until_warning(number):
            self._warned.add(number)
            warning = (
                f"has made no progress for {diagnostics.silent:.0f} s. search.trial_timeout would end it, and "
                f"may be added to a search that has begun.\n{diagnostics.details}"
            )
            self._observer.trial_troubled(self._experiment, self.records[number], warning.rstrip(), "")
        return False

    def ended_silent(self, number: int, diagnostics: WorkerDiagnostics) -> None:
        self._timeouts[number] += 1
        silent = f"made no progress for {diagnostics.silent:.0f} s"
        if self._out_of_time() and self._could_win(self.records[number]):
            reason = f"{_BUDGET_SPENT}, and it {silent}"
            self.record(number, Report(Status.STOPPED, reason, log=f"\n{reason}\n{diagnostics.details}"))
        elif self._out_of_time():
            self._give_up(number, f"{_BUDGET_SPENT}, and it {silent}", diagnostics)
        elif self._timeouts[number] > MAX_TIMEOUTS:
            self._give_up(
                number, f"timed out: it {silent}, twice in a row (search.trial_timeout)", diagnostics
            )
        else:
            self._try_again(number, f"{silent} (search.trial_timeout)", diagnostics)

    def _until_warning(self, number: int) -> float:
        if number in self._warned:
            return math.inf
        rows = [record.epochs[-1] for record in self.records.values() if record.epochs]
        return silence.until_warning([row.epoch_seconds for row in rows])

    def _past_the_budget(self, number: int) -> float:
        has_result = self._could_win(self.records[number]) or self.winner() is not None
        return silence.past_the_budget(self.settings.search.time_budget, has_result=has_result)

    def _give_up(self, number: int, reason: str, diagnostics: WorkerDiagnostics) -> None:
        details = diagnostics.details
        self.record(number, Report(Status.FAILED, reason, details or None, log=f"\n{reason}\n{details}"))

    def _try_again(self, number: int, trouble: str, diagnostics: WorkerDiagnostics) -> None:
        record, warning = self.records[number], f"{trouble}, and goes on from its checkpoint."
        self._observer.trial_troubled(self._experiment, record, warning, diagnostics.details)
        self._warned.discard(number)
        self._reopen(record)

    def winner(self) -> TrialRecord | None:
        return self._ranking.winner(self.records.values())

    def _reason_to_stop(self, record: TrialRecord, report: Report) -> str | None:
        if record.status != Status.RUNNING or len(record.epochs) < self._rewind_epoch:
            return None
        if self._out_of_time() and self._could_win(record):
            return _BUDGET_SPENT
        stopping = self.settings.search.early_stopping
        if report.row and asha.falls_behind(record, self.records.values(), stopping, self._ranking):
            return f"behind the others at epoch {len(record.epochs)}"
        return None

    def _could_win(self, record: TrialRecord) -> bool:
        """If it stopped now."""
        return len(record.epochs) >= self._rewind_epoch and bool(self._ranking.best_epoch(record))

    def _clock(self) -> float:
        """The experiment's running time, over all launches."""
        if self._started is None:
            return self._spent
        return self._spent + time.monotonic() - self._started

    def _out_of_time(self) -> bool:
        budget = self.settings.search.time_budget
        return budget is not None and self._clock() >= budget

    def _wants_more(self) -> bool:
        is_due = len(self.records) < self.plan.trials and not (self._out_of_time() and self.winner())
        return is_due and not self.awaits_scouts()

    def awaits_scouts(self) -> bool:
        """Whether a last trial is to come, once the running ones have ended."""
        is_last = self.plan.scout_epochs is not None and len(self.records) == self.plan.trials - 1
        return is_last and any(record.status == Status.RUNNING for record in self.records.values())

    def _new_trial(self) -> TrialRecord:
        number = next(n for n in range(len(self.records) + 1) if n not in self.records)
        is_last, scout_epochs = number == self.plan.trials - 1, self.plan.scout_epochs
        best = self.winner() if scout_epochs and is_last else None
        point = best.point if best else self._suggestion(number)
        config = config_at(self.plan.tree, point)
        if scout_epochs and not is_last:
            shorter = config.training | {"epochs": min(scout_epochs, config.epochs)}
            config = config.model_copy(update={"training": shorter})
        record = self.records[number] = TrialRecord(number=number, point=point, config=config)
        self._experiment.save_trial(record)
        return record

    def _suggestion(self, number: int) -> Point:
        tree, kind, records = self.plan.tree, self.settings.search.sampler, list(self.records.values())
        seed = derive(self._experiment.seed(self.settings.seed, number), "sampler")
        are_places = bool(self._ranking.needed_costs)
        history = [
            sampler.Observation(record, score, is_final=are_places or record.status == Status.COMPLETE)
            for record, score in zip(records, self._ranking.for_sampler(records, seed), strict=True)
        ]
        fixed = sampler.fixed_part(tree, number, self.plan.first, kind)
        if kind == "tpe":
            scrambling = derive(self._experiment.seed(self.settings.seed, 0), "first wave")
            fixed = sampler.first_wave(tree, number, history, scrambling) | fixed
        return sampler.suggest(tree, fixed, history, kind, seed)

    def _measure_costs(self, record: TrialRecord, report: Report) -> None:
        """After its first epoch, so that it can be ranked while it runs, and once more for its best."""
        if self._measure is None or not self._ranking.needed_costs:
            return
        epoch = self._ranking.best_epoch(record) if record.status.succeeded else None
        if epoch is None and report.row and not record.costs:
            epoch = report.row.epoch
        if epoch is not None and (checkpoint := record.checkpoint(epoch)):
            record.costs = self._measure(self._experiment, record, checkpoint, self._ranking.needed_costs)

    def _needed_epochs(self, record: TrialRecord, until: int) -> set[int]:
        """Those whose checkpoints a trial needs, had it trained for `until` epochs."""
        epochs = set()
        best = self._ranking.best_epoch(record, until)
        if best is not None:
            epochs.add(best)
        if 0 < self._rewind_epoch <= until:
            epochs.add(self._rewind_epoch)
        return epochs

    def _is_intact(self, record: TrialRecord, until: int) -> bool:
        needed = [record.checkpoint(epoch) for epoch in self._needed_epochs(record, until)]
        return all(checkpoint and self._experiment.run.read_checkpoint(checkpoint) for checkpoint in needed)

    def _drop_checkpoints(self, record: TrialRecord) -> list[CheckpointFile]:
        """Returns those that are no longer needed. A running trial keeps one more, to fall back on."""
        everything = record.checkpoints
        latest = everything[-2:] if record.status == Status.RUNNING else everything[-1:]
        epochs = {epoch for one in latest for epoch in self._needed_epochs(record, one.epoch)}

        def is_kept(checkpoint: CheckpointFile) -> bool:
            if checkpoint in latest:
                return True
            is_wanted = checkpoint.epoch in epochs or self.settings.checkpoints.every_epoch
            return is_wanted and not checkpoint.samples

        record.checkpoints = [one for one in everything if is_kept(one)]
        return [one for one in everything if not is_kept(one)]

    def _can_go_on_from(self, record: TrialRecord, checkpoint: CheckpointFile) -> bool:
        if checkpoint.epoch >= record.config.epochs or not self._experiment.run.read_checkpoint(checkpoint):
            return False
        return self._is_intact(record, checkpoint.epoch)

    def _reopen(self, record: TrialRecord) -> None:
        """Queue a trial to go on from its latest sound checkpoint, or from its start."""
        checkpoints, before = record.checkpoints, len(record.checkpoints)
        while checkpoints and not self._can_go_on_from(record, checkpoints[-1]):
            checkpoints.pop()
        epoch = checkpoints[-1].epoch if checkpoints else 0
        if len(checkpoints) < before:
            fallback = f"its checkpoint of epoch {epoch}" if checkpoints else "its start"
            self._observer.warn(
                f"{self._experiment.title}, trial {record.number} has a damaged or missing checkpoint, "
                f"and falls back to {fallback}."
            )
        record.status, record.reason, record.traceback = Status.RUNNING, None, None
        del record.epochs[epoch:]
        record.costs = record.costs if record.epochs else {}
        self._ranking.forget(record)
        self._experiment.save_trial(record)
        self._waiting.append(record.number)
