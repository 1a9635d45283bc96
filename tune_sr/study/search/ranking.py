"""Rank trials. The sampler, early stopping and the choice of the winner all follow this one order."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tune_sr.spec.training import same_loss
from tune_sr.store.records import EpochRow, TrialRecord
from tune_sr.support.limits import dominators, excess
from tune_sr.tasks.metric import Metric


class Ranking:
    """A trial counts by its best epoch on validation events. Lower scores are better.

    `costs` are further objectives. A trial over one of the `limits` ranks behind all that are within them.
    """

    def __init__(
        self, metric: Metric, costs: Sequence[str] = (), limits: Mapping[str, float] | None = None
    ) -> None:
        self._metric, self._costs, self._limits = metric, costs, limits or {}
        self._scores: dict[int, float | None] = {}  # of the trials that have ended, by number

    @property
    def needed_costs(self) -> list[str]:
        """Return the names of the costs that must be measured for each trial."""
        return list(dict.fromkeys([*self._costs, *self._limits]))

    def best_epoch(self, record: TrialRecord, until: int | None = None) -> int | None:
        """Return a trial's best epoch among its first `until`, or None if none of them may win."""
        best = self._metric.best_epoch(record.epochs[:until])
        return best.epoch if best else None

    def standings(self, records: Sequence[TrialRecord], epoch: int) -> np.ndarray:
        """Return each trial's standing after this epoch. Lower is better.

        A trial with no epoch that may win counts by its latest. With costs, a trial is behind only those that
        are better and cost no more, so that being large does not help.
        """
        rows = [
            self._metric.best_epoch(record.epochs[:epoch]) or record.epochs[epoch - 1] for record in records
        ]
        scores = np.array([self._score_of(row) for row in rows])
        if not self.needed_costs:
            return scores
        standings = dominators(np.column_stack([scores, self._cost_table(records)]))
        return standings + len(records) * np.array([self._excess(record) > 1 for record in records])

    def _score_of(self, row: EpochRow) -> float:
        return self._metric.score(row.val[self._metric.name])

    def _cost_table(self, records: Sequence[TrialRecord]) -> np.ndarray:
        costs = np.array([[record.costs.get(name, math.nan) for name in self._costs] for record in records])
        return np.nan_to_num(costs, nan=1e300)

    def _excess(self, record: TrialRecord) -> float:
        """Return the factor by which a trial exceeds the limits, or 1 if it is within them."""
        return max(1.0, excess(self._limits, lambda name: record.costs.get(name, math.nan)))

    def score(self, record: TrialRecord) -> float | None:
        """Return the score of a trial's best epoch, or None if the trial cannot win."""
        if not record.status.succeeded:
            return None
        if record.number not in self._scores:
            best = self._metric.best_epoch(record.epochs)
            self._scores[record.number] = self._score_of(best) if best else None
        return self._scores[record.number]

    def for_sampler(self, records: Sequence[TrialRecord], seed: int) -> list[float | None]:
        """Return the value that the sampler minimises, for each trial.

        With costs, these are ranks under limits that the seed draws along the Pareto front. So one suggestion
        looks for the best small network, and the next for the best large one.
        """
        scored = [record for record in records if self.score(record) is not None]
        if not (self.needed_costs and scored):
            return [self.score(record) for record in records]
        scores, costs = np.array([self.score(record) for record in scored]), self._cost_table(scored)
        logarithms = np.log(costs.clip(min=1e-9))
        front = logarithms[dominators(np.column_stack([scores, costs])) == 0]
        low, high = front.min(0), front.max(0)
        limits = low + np.random.default_rng(seed).uniform(-0.1, 1.1, len(low)) * (high - low)
        over = (logarithms - limits).max(1, initial=0)
        order = np.lexsort(np.array([scores, over, [self._excess(record) for record in scored]]))
        places = {scored[index].number: float(place) for place, index in enumerate(order)}
        return [places.get(record.number) for record in records]

    def objectives(self, record: TrialRecord) -> list[float] | None:
        """Return a trial's score and its costs' logarithms, or None if it cannot win or is over a limit."""
        score = self.score(record)
        if score is None or self._excess(record) > 1:
            return None
        return [score, *np.log(self._cost_table([record])[0].clip(min=1e-9)).tolist()]

    def forget(self, record: TrialRecord) -> None:
        """Drop the cached score of a trial that runs again."""
        self._scores.pop(record.number, None)

    def winner(self, records: Iterable[TrialRecord]) -> TrialRecord | None:
        """Return the trial that is best in the metric, and the first of equals.

        The loss breaks a tie only between trials that have the same loss function.
        """
        candidates = [record for record in records if self.score(record) is not None]
        best = min(((self._excess(one), self.score(one)) for one in candidates), default=None)
        equals = [one for one in candidates if (self._excess(one), self.score(one)) == best]
        if not all(same_loss(one.config.training, equals[0].config.training) for one in equals):
            return min(equals, key=lambda one: one.number)
        return min(equals, key=self._tie_breaker, default=None)

    def _tie_breaker(self, record: TrialRecord) -> tuple[tuple[float, float], int]:
        return min(self._metric.order(row) for row in record.epochs if row.eligible), record.number
