"""Decide which round to recommend. The tables and the choice of the next round share this rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tune_sr.spec.settings import Pruning
from tune_sr.spec.training import same_loss
from tune_sr.store.records import Baseline
from tune_sr.store.run import Winner
from tune_sr.tasks.metric import Metric

_ROUNDING = 1e-6  # a gain below this fraction of the baseline's value is no gain
_LOSS = Metric("loss", "min")
_LOSS_ALLOWANCE = 2.0  # a winner's epoch was not chosen by its loss, which is therefore noisier

TOO_FEW_EVENTS = "the validation events hold too few of the rare classes to show what pruning loses"
MORE_EVENTS = "Add events, or raise data.split.validation."


@dataclass(frozen=True)
class QualityBar:
    """The quality that a round must keep, given the dense round and the baseline, on validation events.

    Wherever a round is compared with the dense one, the dense score first loses the round's `selection_bias`.
    """

    metric: Metric
    pruning: Pruning
    dense: Winner
    baseline: Baseline | None

    def _value(self, winner: Winner) -> float:
        return winner.result.val[self.metric.name]

    def gain(self, winner: Winner) -> float | None:
        """Return how much better than the baseline a winner is, or None if the baseline has no value."""
        reference = self.baseline.val.get(self.metric.name, math.nan) if self.baseline else math.nan
        if not math.isfinite(reference):
            return None
        gain = self.metric.score(reference) - self.metric.score(self._value(winner))
        return gain if abs(gain) > _ROUNDING * abs(reference) else 0.0

    def has_no_gain(self, winner: Winner) -> bool:
        """Say whether a winner is known to be no better than the baseline."""
        gain = self.gain(winner)
        return gain is not None and gain <= 0

    @property
    def uses_baseline(self) -> bool:
        return self.pruning.kept_gain > 0 and self.gain(self.dense) is not None

    @property
    def only_dense_passes(self) -> bool:
        """Whether the dense round has no gain over the baseline that a later round could keep."""
        return self.uses_baseline and self.has_no_gain(self.dense)

    @property
    def has_too_few_events(self) -> bool:
        """Whether the validation events cannot show that a round keeps the dense round's gain."""
        return self.pruning.kept_gain > 0 and self.metric.rests_on_few_events

    def passes(self, winner: Winner, allowance: float = 1.0) -> bool:
        """Say whether the validation events show that a winner is good enough to be recommended."""
        if self.only_dense_passes or self.has_too_few_events:
            return winner.experiment.round == 0
        return self.keeps_quality(winner, allowance)

    def keeps_quality(self, winner: Winner, allowance: float = 1.0) -> bool:
        """Say whether a winner is within the tolerance and keeps enough of the dense round's gain.

        `allowance` scales both losses that are allowed.
        """
        if self._shortfall(winner) > allowance * self.pruning.tolerance * abs(self._value(self.dense)):
            return False
        keeps_gain = self._keeps_gain(winner, allowance, winner.result.selection_bias)
        return keeps_gain and self._keeps_gain_in_loss(winner, allowance)

    def _score(self, winner: Winner) -> float:
        return self.metric.score(self._value(winner))

    def _shortfall(self, winner: Winner) -> float:
        """Return how much worse than the dense winner a winner is, beyond what luck accounts for."""
        return self._score(winner) - self._score(self.dense) - winner.result.selection_bias

    def _keeps_gain(self, winner: Winner, allowance: float, bias: float = 0.0) -> bool:
        own, dense = self.gain(winner), self.gain(self.dense)
        if own is None or dense is None or dense <= 0 or not self.pruning.kept_gain:
            return True
        if bias >= dense:
            return own > 0
        return own >= (1 - allowance * (1 - self.pruning.kept_gain)) * (dense - bias)

    def _keeps_gain_in_loss(self, winner: Winner, allowance: float) -> bool:
        """Check the loss too if the metric has a blind spot, provided that both rounds have the same loss."""
        if not self.metric.has_blind_spot:
            return True
        if not same_loss(winner.result.config.training, self.dense.result.config.training):
            return True
        return replace(self, metric=_LOSS)._keeps_gain(winner, _LOSS_ALLOWANCE * allowance)

    def sparsest(self, chain: Sequence[Winner]) -> Winner:
        """Return the sparsest round that passes, and the latest of equals. The dense round always passes."""
        passing = filter(self.passes, reversed(chain))
        return min(passing, key=lambda one: one.result.goal.share)

    def best(self, chain: Sequence[Winner], fits: Callable[[Winner], bool]) -> Winner | None:
        """Return the best round that fits a budget, unless it has lost all of the dense round's gain."""
        if self.only_dense_passes and fits(self.dense):
            return self.dense
        best = min(filter(fits, reversed(chain[1:])), key=self._score, default=None)
        if fits(self.dense) and (best is None or self._shortfall(best) > 0 or self._has_lost_all_gain(best)):
            return self.dense
        return None if best and self._has_lost_all_gain(best) else best

    def _has_lost_all_gain(self, winner: Winner) -> bool:
        return self.uses_baseline and self.has_no_gain(winner) and not self.only_dense_passes
