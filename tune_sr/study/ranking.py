"""The one order of trials, which the sampler, early stopping and the choice of the winner all follow."""

from collections.abc import Iterable

from tune_sr.store.records import EpochRow, TrialRecord
from tune_sr.tasks.metric import Metric


class Ranking:
    """A trial counts by its best epoch on validation events. Lower scores are better."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._scores: dict[int, float | None] = {}  # of the trials that have ended, by number

    def best_epoch(self, record: TrialRecord, until: int | None = None) -> int | None:
        """The epoch whose checkpoint stands for the trial, had it trained for `until` epochs."""
        best = self._metric.best_epoch(record.epochs[:until])
        return best.epoch if best else None

    def score_at(self, record: TrialRecord, epoch: int) -> float:
        """How a trial stood after this epoch. Until one of its epochs may win, the latest counts."""
        rows = record.epochs[:epoch]
        return self._score_of(self._metric.best_epoch(rows) or rows[-1])

    def _score_of(self, row: EpochRow) -> float:
        return self._metric.score(row.val[self._metric.name])

    def score(self, record: TrialRecord) -> float | None:
        """None for a trial that cannot win."""
        if not record.status.succeeded:
            return None
        if record.number not in self._scores:
            best = self._metric.best_epoch(record.epochs)
            self._scores[record.number] = self._score_of(best) if best else None
        return self._scores[record.number]

    def forget(self, record: TrialRecord) -> None:
        """The trial runs again."""
        self._scores.pop(record.number, None)

    def winner(self, records: Iterable[TrialRecord]) -> TrialRecord | None:
        """The first of equals."""
        candidates = [record for record in records if self.score(record) is not None]
        return min(candidates, key=lambda record: (self.score(record), record.number), default=None)
