"""Report a search's progress to log.txt, the trials' logs, TensorBoard, the CSV files and the terminal."""

import time
from collections.abc import Callable
from typing import Protocol

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import listing
from tune_sr.reporting.board import Board
from tune_sr.results.overview import metric_value
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables
from tune_sr.spec.settings import Settings
from tune_sr.store.logs import Logs
from tune_sr.store.records import Status, TrialRecord
from tune_sr.store.run import LOG, Experiment, Run, Winner, log_line
from tune_sr.study.progress.forecast import Forecast
from tune_sr.study.progress.standings import FEW_TRIALS, Standings
from tune_sr.study.progress.workload import Place, Workload
from tune_sr.study.search.plan import Plan, config_at
from tune_sr.tasks import task_named
from tune_sr.tasks.base import Task
from tune_sr.training.job import Report

# The seconds between two lines about the time left grow with the round's duration, so that there are few.
_SHORTEST_GAP, _GAP_GROWTH, _LONGEST_GAP = 10.0, 0.4, 1800.0
_SHOWN_FAILURES = 3


class ProgressListener(Protocol):
    """Shows a search's progress to the user, as the terminal does."""

    is_live: bool  # whether it redraws the lines of `show`

    def say(self, text: str) -> None: ...

    def show(self, lines: Callable[[], list[str]]) -> None:
        """Keep these lines below what has been said. They may be asked for at any time, from any thread."""


def describe_data(task: Task, summary: DataSummary) -> list[str]:
    counts = ", ".join(f"{count:,} {name}" for name, count in summary.events.items())
    occupancy = "" if summary.tabular else f", {summary.occupancy:.1%} of the cells nonzero"
    return [
        f"Events:  {counts}",
        f"Inputs:  {summary.inputs}{occupancy}",
        *([f"Sets:    {'; '.join(listing(names, 4) for names in summary.sets)}"] if summary.sets else []),
        f"Targets: {task.describe_targets(summary)}",
        *(["Events count by their weights, in the loss and the metrics."] if summary.mean_weight else []),
    ]


class Journal:
    def __init__(self, run: Run, settings: Settings, summary: DataSummary, display: ProgressListener) -> None:
        self._run, self._settings, self._summary, self._display = run, settings, summary, display
        self._task = task_named(settings.task)
        self._metric = self._task.search_metric(settings, summary)
        self._forecast = Forecast(settings, {_place(winner.experiment) for winner in run.winners()})
        self._standings: Standings  # of the current experiment, as are the next two
        self._next_status, self._failures = 0.0, 0
        self._logs = Logs(run.files, lambda text: display.say(f"Warning: {text}"))
        self._board = Board(run, self._logs)

    def say(self, text: str) -> None:
        """Show a message to the user, and write it to the log."""
        self._display.say(text)
        self.note(text.strip())
        self.flush()

    def note(self, text: str) -> None:
        """Write a message to the log only."""
        self._logs.append(LOG, log_line(text))

    def flush(self) -> None:
        self._logs.flush()

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def launched(self, cutflow: list[str], warnings: list[str], *, resumed: bool) -> None:
        self.say(f"{'Resuming' if resumed else 'Starting'} the search in {self._run.location}")
        for line in (*cutflow, *describe_data(self._task, self._summary)):
            self.say(line)
        for warning in warnings:
            self.warn(warning)

    def experiment_started(self, plan: Plan, records: list[TrialRecord]) -> None:
        experiment = plan.experiment
        ended = [record for record in records if record.status != Status.RUNNING]
        self._standings, self._next_status, self._failures = Standings(plan, self._metric, records), 0.0, 0
        epochs, stopping = max(1, config_at(plan.tree, {}).epochs), self._settings.search.early_stopping
        workload = Workload(plan.trials, epochs, stopping, plan.scout_epochs)
        self._forecast.begin(_place(experiment), workload, records, time.monotonic())
        remarks = [] if experiment.control else [self._goal(plan)]
        remarks.append("1 trial" if plan.trials == 1 else f"{plan.trials} trials")
        if ended:
            remarks.append(f"{len(ended)} done before")
        self.say(f"\n{experiment.title.capitalize()}: {', '.join(remarks)}")
        self._display.show(self._live_lines)
        for record in ended:
            self._board.catch_up(experiment, record)

    def _goal(self, plan: Plan) -> str:
        goal, settings = plan.goal, self._settings
        parts = [f"{goal.sparsity:.1%} sparse"] if goal.sparsity else []
        is_limit = settings.bops_of(plan.experiment.round) or (settings.pruning.is_auto and not parts)
        if goal.lands_on_luts:
            parts.append(f"aiming at {settings.search.budget['luts']:,.0f} look-up tables")
        elif goal.bops and is_limit:
            parts.append(f"within {goal.bops:,.0f} bit operations")
        if settings.pruning.is_auto and goal.parent is not None:
            parts.append(f"from round {goal.parent}")
        return ", ".join(parts) or "dense"

    def trial_troubled(self, experiment: Experiment, record: TrialRecord, warning: str, log: str) -> None:
        self._log_trial(experiment, record, f"\nThis trial {warning}\n{log}")
        self.warn(f"{experiment.title}, trial {record.number} {warning}")

    def _log_trial(self, experiment: Experiment, record: TrialRecord, text: str) -> None:
        if text:
            self._logs.append(experiment.trial_log(record.number), text.encode(errors="replace"))

    def trial_reported(self, experiment: Experiment, record: TrialRecord, report: Report) -> None:
        self._log_trial(experiment, record, report.log)
        self._board.catch_up(experiment, record, report)
        done: float = record.trained_epochs
        if snapshot := report.snapshot:
            done = snapshot.samples / self._summary.events["train"]
            trial = f"{experiment.title}, trial {record.number}"
            self.note(f"{trial}: {snapshot.samples:,} samples, loss {snapshot.loss:.5g}")
        self._standings.update(record, done)
        self._forecast.pace.report(record, done, report.seconds, time.monotonic())
        if record.status != Status.RUNNING:
            self._trial_ended(record)
        self._display.show(self._live_lines)
        if time.monotonic() >= self._next_status:
            self._log_status()

    def _trial_ended(self, record: TrialRecord) -> None:
        """Log a trial's last line. Of many trials, only the first few that fail are shown."""
        has_failed = record.status == Status.FAILED
        self._failures += has_failed
        if self._standings.plan.trials <= FEW_TRIALS or (has_failed and self._failures <= _SHOWN_FAILURES):
            self.say(self._standings.line(record))
        else:
            self.note(self._standings.line(record).strip())

    def _live_lines(self) -> list[str]:
        left = self._forecast.time_left(self._standings.records, time.monotonic())
        return self._standings.live_lines(
            self._forecast.in_words(left) if left else "time left: not known yet"
        )

    def _log_status(self) -> None:
        """Write the time left and the best trials into the log, and onto a display that is not redrawn."""
        now, standings = time.monotonic(), self._standings
        if left := self._forecast.time_left(standings.records, now):
            status = f"  {standings.tally()}; {self._forecast.in_words(left)}; {standings.best_so_far()}"
            if not self._display.is_live:
                self._display.say(status)
            self.note(status.strip())
            elapsed = now - self._forecast.pace.first_report
            self._next_status = now + min(_LONGEST_GAP, max(_SHORTEST_GAP, elapsed * _GAP_GROWTH))

    def winner_chosen(self, winner: Winner) -> None:
        """Add a winner to TensorBoard. Call it before saving the result, after which a resume skips it."""
        experiment, images = winner.experiment, []
        if experiment.is_main:
            images = self._task.board_images(experiment.pictures(), self._summary, self._settings.plots)
        self._board.add_round(winner, self._metric.name, images)

    def experiment_ended(self, winner: Winner) -> None:
        Tables(StoredRun(self._run)).save()
        self._display.show(list)
        if self._standings.plan.trials > FEW_TRIALS:
            for line in (f"  {self._standings.tally()}. The best are:", *self._standings.leading_lines()):
                self.say(line)
        result, name = winner.result, self._metric.name
        self.say(
            f"  best: trial {result.trial}, epoch {result.epoch}, "
            f"val_{name} {metric_value(result.val[name])}, {result.nonzero_weights:,} nonzero weights"
        )


def _place(experiment: Experiment) -> Place:
    return experiment.replicate, experiment.round, experiment.control
