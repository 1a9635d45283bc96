"""Report a search's progress to log.txt, the trials' logs, TensorBoard, the CSV files and the terminal."""

from typing import Protocol

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.reporting.board import Board
from tune_sr.results.overview import metric_value
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables
from tune_sr.spec.distributions import extremes, values_at
from tune_sr.spec.flat import differing, flatten
from tune_sr.spec.settings import Settings
from tune_sr.store.logs import Logs
from tune_sr.store.records import Status, TrialRecord
from tune_sr.store.run import LOG, Experiment, Run, Winner, log_line
from tune_sr.study.search.plan import Plan
from tune_sr.tasks import task_named
from tune_sr.tasks.base import Task
from tune_sr.training.job import Report


class ProgressListener(Protocol):
    """Shows a search's progress to the user, as the terminal does."""

    def say(self, text: str) -> None: ...

    def experiment_started(self, title: str, trials: int, done: int) -> None: ...

    def trial_progressed(self, number: int, epochs: int, done: float, note: str) -> None: ...

    def trial_ended(self, number: int) -> None: ...

    def experiment_ended(self) -> None: ...


def describe_data(task: Task, summary: DataSummary) -> list[str]:
    counts = ", ".join(f"{count:,} {name}" for name, count in summary.events.items())
    occupancy = "" if summary.tabular else f", {summary.occupancy:.1%} of the cells nonzero"
    return [
        f"Events:  {counts}",
        f"Inputs:  {summary.inputs}{occupancy}",
        f"Targets: {task.describe_targets(summary)}",
        *(["Events count by their weights, in the loss and the metrics."] if summary.mean_weight else []),
    ]


class Journal:
    def __init__(self, run: Run, settings: Settings, summary: DataSummary, display: ProgressListener) -> None:
        self._run, self._settings, self._summary, self._display = run, settings, summary, display
        self._task = task_named(settings.task)
        self._metric = self._task.search_metric(settings, summary)
        self._searched: list[str] = []  # the keys that vary in the current experiment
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
        self._searched = differing([flatten(values_at(plan.tree, point)) for point in extremes(plan.tree)])
        remarks = [] if experiment.control else [self._goal(plan)]
        remarks.append("1 trial" if plan.trials == 1 else f"{plan.trials} trials")
        if ended:
            remarks.append(f"{len(ended)} done before")
        self.say(f"\n{experiment.title.capitalize()}: {', '.join(remarks)}")
        self._display.experiment_started(experiment.title, plan.trials, len(ended))
        for record in ended:
            self._board.catch_up(experiment, record)

    def _goal(self, plan: Plan) -> str:
        goal, settings = plan.goal, self._settings
        parts = [f"{goal.sparsity:.1%} sparse"] if goal.sparsity else []
        is_limit = settings.bops_of(plan.experiment.round) or (settings.pruning.is_auto and not parts)
        if goal.bops and is_limit:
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
        best = self._metric.best_epoch(record.epochs)
        quality = self._quality(best.val[self._metric.name]) if best else ""
        done: float = record.trained_epochs
        if snapshot := report.snapshot:
            done = snapshot.samples / self._summary.events["train"]
            trial = f"{experiment.title}, trial {record.number}"
            self.note(f"{trial}: {snapshot.samples:,} samples, loss {snapshot.loss:.5g}")
        self._display.trial_progressed(record.number, record.config.epochs, done, quality)
        if record.status != Status.RUNNING:
            self._display.trial_ended(record.number)
            self.say(self._last_line(record, quality))

    def _quality(self, value: float) -> str:
        return f"val_{self._metric.name} {metric_value(value)}"

    def _last_line(self, record: TrialRecord, quality: str) -> str:
        values = record.config.flat()
        drawn = [f"{key.partition('.')[2]}={_short(values[key])}" for key in self._searched if key in values]
        outcome = quality if record.status.succeeded else " ".join(str(record.reason).split())[:200]
        epochs = f"{record.trained_epochs:>3}/{record.config.epochs} epochs {record.seconds:>4.0f} s"
        line = f"  trial {record.number:<3} {record.status:<8} {epochs}  {outcome}  {' '.join(drawn)}"
        return line.rstrip()

    def winner_chosen(self, winner: Winner) -> None:
        """Add a winner to TensorBoard. Call it before saving the result, after which a resume skips it."""
        experiment, images = winner.experiment, []
        if experiment.is_main:
            images = self._task.board_images(experiment.pictures(), self._summary, self._settings.plots)
        self._board.add_round(winner, self._metric.name, images)

    def experiment_ended(self, winner: Winner) -> None:
        Tables(StoredRun(self._run)).save()
        self._display.experiment_ended()
        result = winner.result
        self.say(
            f"  best: trial {result.trial}, epoch {result.epoch}, "
            f"{self._quality(result.val[self._metric.name])}, {result.nonzero_weights:,} nonzero weights"
        )


def _short(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
