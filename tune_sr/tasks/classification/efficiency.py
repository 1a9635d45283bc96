"""A trigger's metric: the share of the signal that passes where `search.rate` of the background does."""

from collections.abc import Sequence

import numpy as np

from tune_sr.models.losses import PerEvent, mean_of, weights_of
from tune_sr.spec.settings import EFFICIENCY
from tune_sr.tasks.bootstrap import draws
from tune_sr.tasks.classification.details import ClassDetails, WorkingPoint
from tune_sr.tasks.classification.roc import Roc, log_odds
from tune_sr.tasks.classification.scoring import ClassScorer
from tune_sr.tasks.classification.working_point import can_resolve, signal_sets
from tune_sr.tasks.scorer import MOST_RESAMPLED


class EfficiencyScorer(ClassScorer):
    """Scores a classifier whose space has a `search.rate`."""

    tracked = (*ClassScorer.tracked, EFFICIENCY)

    @property
    def _rate(self) -> float:
        assert self.settings.search.rate is not None
        return self.settings.search.rate

    def _cuts(self, events: PerEvent) -> list[Roc]:
        """Return a ROC curve for each set of signal classes, or none if there is too little background."""
        logits, weights, rocs = events["logits"].astype(np.float64), weights_of(events), []
        for signals in signal_sets(self.summary, self.settings.search.rejection):
            is_signal = np.isin(events["label"], signals)
            if not can_resolve(
                self._rate, (np.ones(len(logits)) if weights is None else weights)[~is_signal]
            ):
                return []
            rocs.append(Roc(_log_odds_of(signals, logits), is_signal, weights))
        return rocs

    def _efficiency(self, rocs: Sequence[Roc], counts: np.ndarray | int = 1) -> float:
        values = np.array([roc.efficiency(self._rate, counts) for roc in rocs])
        return mean_of(values, None, np.isfinite(values))

    def metric(self, name: str, events: PerEvent) -> float:
        return self._efficiency(self._cuts(events)) if name == EFFICIENCY else super().metric(name, events)

    def bootstrap(
        self, events: PerEvent, names: Sequence[str], most: int = MOST_RESAMPLED
    ) -> dict[str, np.ndarray]:
        """Resample all events for the efficiency, since a sample of them may have none beyond the cut."""
        found = super().bootstrap(events, [name for name in names if name != EFFICIENCY], most)
        if EFFICIENCY in names:
            found |= super().bootstrap(events, [EFFICIENCY], most=len(events["label"]))
        return found

    def resampled(self, names: Sequence[str], events: PerEvent) -> dict[str, np.ndarray]:
        """Place the cut anew in each resample, so that the interval includes the background's statistics."""
        found = super().resampled([name for name in names if name != EFFICIENCY], events)
        if EFFICIENCY in names:
            rocs, count = self._cuts(events), len(events["label"])
            values = [self._efficiency(rocs, np.bincount(drawn, minlength=count)) for drawn in draws(events)]
            found[EFFICIENCY] = np.array(values)
        return found

    def details(self, events: PerEvent) -> ClassDetails:
        passing = min((roc.background_passing(self._rate) for roc in self._cuts(events)), default=0.0)
        signals = signal_sets(self.summary, self.settings.search.rejection)
        point = WorkingPoint(rate=self._rate, signals=signals, background_events=passing)
        return super().details(events).model_copy(update={"working_point": point})


def _log_odds_of(signals: list[int], logits: np.ndarray) -> np.ndarray:
    """Return the log odds that an event belongs to any of these classes."""
    pooled = np.logaddexp.reduce(logits[:, signals], axis=1)
    return log_odds(np.column_stack([pooled, np.delete(logits, signals, axis=1)]))[:, 0]
