"""What a running search shows: on the terminal, in log.txt and in TensorBoard."""

import sys
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from tune_sr.data.facts import Facts
from tune_sr.errors import printable
from tune_sr.results import Results, board
from tune_sr.results.summary import metric_value
from tune_sr.spec.distributions import extremes, values_at
from tune_sr.spec.flat import differing, flatten
from tune_sr.spec.settings import Settings
from tune_sr.store.records import TrialRecord
from tune_sr.store.run import Experiment, Run
from tune_sr.training.job import Plan, Report


def describe_data(facts: Facts) -> list[str]:
    counts = ", ".join(f"{count:,} {name}" for name, count in facts.events.items())
    classes = f", {len(facts.classes)} classes" if facts.classes else ""
    return [
        f"Events:  {counts}",
        f"Inputs:  {facts.inputs}, {facts.occupancy:.1%} of the cells lit",
        f"Targets: {facts.targets}{classes}",
    ]


class Monitor:
    def __init__(self, run: Run, settings: Settings, facts: Facts) -> None:
        self._run, self._settings, self._facts = run, settings, facts
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
        notes = (TextColumn("{task.fields[note]}", markup=False), TimeElapsedColumn())
        live = sys.stdout.isatty() and self._console.is_interactive
        self._progress = Progress(
            *columns, *notes, console=self._console, transient=True, disable=not live, refresh_per_second=2
        )
        self._bars: dict[int | None, TaskID] = {}  # by trial number; None is the experiment's own
        self._searched: list[str] = []

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._progress.stop()

    def say(self, text: str) -> None:
        self._console.print(printable(text))
        self._run.log(text.strip())

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def launched(self, *, resumed: bool) -> None:
        self.say(f"{'Resuming' if resumed else 'Starting'} the search in {self._run.location}")
        for line in describe_data(self._facts):
            self.say(line)

    def experiment_started(self, plan: Plan, records: list[TrialRecord]) -> None:
        experiment, ended = plan.experiment, [record for record in records if record.status != "running"]
        self._searched = differing([flatten(values_at(plan.tree, point)) for point in extremes(plan.tree)])
        goal = (
            f"{self._settings.pruning.levels()[experiment.round - 1]:.1%} sparse"
            if experiment.round
            else "dense"
        )
        done = f", {len(ended)} done before" if ended else ""
        count = f"{plan.trials} trial{'s' * (plan.trials > 1)}"
        self.say(
            f"\n{experiment.title.capitalize()}: {'' if experiment.control else f'{goal}, '}{count}{done}"
        )
        self._bars[None] = self._progress.add_task(
            experiment.title, total=plan.trials, completed=len(ended), note="trials"
        )
        for record in ended:
            board.rewrite_trial(experiment, record)

    def trial_reopened(self, experiment: Experiment, record: TrialRecord) -> None:
        board.rewrite_trial(experiment, record)

    def trial_reported(self, experiment: Experiment, record: TrialRecord, report: Report) -> None:
        if report.log:
            experiment.log_trial(record.number, report.log)
        board.add_report(experiment, record, report)
        metric, epochs = self._settings.metric, record.config["training"]["epochs"]
        best = record.best(metric, self._settings.sign)
        quality = f"val_{metric} {metric_value(best[f'val_{metric}'])}" if best else ""
        if record.number not in self._bars:
            self._bars[record.number] = self._progress.add_task(
                f"  trial {record.number}", total=epochs, note=""
            )
        done = (
            report.progress["samples"] / self._facts.events["train"]
            if report.progress
            else len(record.epochs)
        )
        self._progress.update(self._bars[record.number], completed=done, note=f"epochs  {quality}")
        if report.progress:
            self._run.log(
                f"{experiment.title}, trial {record.number}: "
                f"{report.progress['samples']:,} samples, loss {report.progress['loss']:.5g}"
            )
        if record.status == "running":
            return
        self._progress.remove_task(self._bars.pop(record.number))
        self._progress.advance(self._bars[None])
        values = flatten(record.config)
        drawn = [f"{key.partition('.')[2]}={_short(values[key])}" for key in self._searched if key in values]
        outcome = quality if record.succeeded else " ".join(str(record.reason).split())[:200]
        self.say(
            f"  trial {record.number:<3} {record.status:<8} {len(record.epochs):>3}/{epochs} epochs "
            f"{record.seconds:>4.0f} s  {outcome}  {' '.join(drawn)}".rstrip()
        )

    def experiment_ended(self, experiment: Experiment, result: dict[str, Any]) -> None:
        Results(self._run)._save_tables()
        while self._bars:
            self._progress.remove_task(self._bars.popitem()[1])
        metric = self._settings.metric
        self.say(
            f"  best: trial {result['trial']}, epoch {result['epoch']}, val_{metric} "
            f"{metric_value(result['val'][metric])}, "
            f"{result['nonzero_weights']:,} nonzero weights"
        )


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
