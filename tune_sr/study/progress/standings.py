"""Describe how far an experiment has come, and which of its trials lead."""

import heapq
from collections import Counter

from tune_sr.results.overview import metric_value
from tune_sr.spec.distributions import extremes, values_at
from tune_sr.spec.flat import differing, flatten
from tune_sr.store.records import Status, TrialRecord
from tune_sr.study.search.plan import Plan
from tune_sr.tasks.metric import Metric

FEW_TRIALS = 8  # up to this many, each gets a line of its own
_LEADERS = 3
_BAR = 20


class Standings:
    """A display's thread may read these while the ledger updates the records, so loops go over copies."""

    def __init__(self, plan: Plan, metric: Metric, records: list[TrialRecord]) -> None:
        self.plan, self._metric = plan, metric
        self._searched = differing([flatten(values_at(plan.tree, point)) for point in extremes(plan.tree)])
        self._records: dict[int, TrialRecord] = {}
        self._best: dict[int, float] = {}  # of each trial that could win
        self._done: dict[int, float] = {}  # epochs
        for record in records:
            self.update(record, record.trained_epochs)

    def update(self, record: TrialRecord, epochs: float) -> None:
        best = None if record.status.broken else self._metric.best_epoch(record.epochs)
        self._done[record.number], self._records[record.number] = epochs, record
        if best:
            self._best[record.number] = best.val[self._metric.name]
        else:
            self._best.pop(record.number, None)

    @property
    def records(self) -> list[TrialRecord]:
        return list(self._records.values())

    def tally(self) -> str:
        counts = Counter(record.status for record in self.records)
        ended = counts.total() - counts[Status.RUNNING]
        others = ", ".join(f"{counts[one]} {one}" for one in Status if counts[one] and one != Status.COMPLETE)
        return f"{ended} of {self.plan.trials} ended{f' ({others})' if others else ''}"

    def _leaders(self) -> list[tuple[int, float]]:
        scored = list(self._best.items())
        return heapq.nsmallest(_LEADERS, scored, lambda pair: (self._metric.score(pair[1]), pair[0]))

    def best_so_far(self) -> str:
        values = ", ".join(f"{metric_value(value)} (trial {number})" for number, value in self._leaders())
        return f"best val_{self._metric.name} so far: {values or 'none'}"

    def leading_lines(self) -> list[str]:
        return [self.line(self._records[number]) for number, _ in self._leaders()]

    def line(self, record: TrialRecord) -> str:
        values = record.config.flat()
        drawn = [f"{key.partition('.')[2]}={_short(values[key])}" for key in self._searched if key in values]
        outcome = (
            " ".join(str(record.reason).split())[:200] if record.status.broken else self._quality(record)
        )
        epochs = f"{record.trained_epochs:>3}/{record.config.epochs} epochs {record.seconds:>4.0f} s"
        return (
            f"  trial {record.number:<3} {record.status:<8} {epochs}  {outcome}  {' '.join(drawn)}".rstrip()
        )

    def _quality(self, record: TrialRecord) -> str:
        best = self._best.get(record.number)
        return "" if best is None else f"val_{self._metric.name} {metric_value(best)}"

    def live_lines(self, time_left: str) -> list[str]:
        """Return the lines of a display that is redrawn: a bar, the time left, and some of the trials."""
        records = self.records
        running = [one for one in records if one.status == Status.RUNNING]
        shares = {one.number: self._done[one.number] / max(1, one.config.epochs) for one in running}
        whole = (len(records) - len(running) + sum(shares.values())) / self.plan.trials
        lines = [f"  {self.plan.experiment.title:<9} {_bar(whole)} {self.tally()}", f"  {time_left}"]
        if self.plan.trials > FEW_TRIALS:
            return lines + (["  best so far:", *leaders] if (leaders := self.leading_lines()) else [])
        for one in running:
            epochs = f"{one.trained_epochs}/{one.config.epochs} epochs"
            lines.append(f"  trial {one.number:<3} {_bar(shares[one.number])} {epochs}  {self._quality(one)}")
        return [*lines, f"  {self.best_so_far()}"]


def _bar(share: float) -> str:
    return f"[{'#' * round(_BAR * share):.<{_BAR}}]"


def _short(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
