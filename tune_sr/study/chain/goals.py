"""Choose the next round's goal. It follows from the winners so far alone, so a resume repeats it.

`sparsity: auto` measures its steps in octaves: a round at n octaves has 2**-n of the size of round 0.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tune_sr.compression.fixed_point.learning import GENEROUS_BOPS
from tune_sr.results.recommendation import MORE_EVENTS, TOO_FEW_EVENTS, QualityBar
from tune_sr.spec.settings import COUNTED_COSTS, GATE_COSTS, Settings
from tune_sr.store.records import Baseline, Goal
from tune_sr.store.run import Winner
from tune_sr.support.limits import excess
from tune_sr.tasks.metric import Metric

_LARGE_STEP = 2.0  # while a round uses under half of the loss in quality that is allowed
_SMALL_STEP = 1.0
_FINEST_STEP = 0.25
_STEP_TO_A_BUDGET = 3.0  # the largest step; the last one lands on the budget
_WELL_WITHIN = 0.8  # of a budget: a round below this leaves enough room for another try
_MOST_TRIES = 2  # further rounds that try to use that room
_MARGIN = 0.95  # the share of a limit to aim at, where a cost cannot be predicted exactly
_LUTS_WITHIN = 0.9  # of a budget in look-up tables: a round must reach this share of it
_MOST_LUT_TRIES = 4
_LEAST_SPREAD = 0.05  # in squared octaves: sizes that differ by less say little about an exponent
_LEAST_GAIN = 0.97  # pruning ends if a step leaves more than this share of the cost


@dataclass(frozen=True)
class NextRound:
    goal: Goal | None = None  # None if the chain ends
    reason: str = ""  # why it ends early, for the user


@dataclass(frozen=True)
class Goals:
    settings: Settings
    metric: Metric

    def next(self, chain: Sequence[Winner], baseline: Baseline | None = None) -> NextRound:
        pruning = self.settings.pruning
        if not chain:
            return NextRound(Goal())
        if pruning.is_auto and self.settings.search.budget:
            return self._to_the_budget(chain)
        bar = QualityBar(self.metric, pruning, chain[0], baseline)
        if baseline and bar.only_dense_passes and (pruning.is_auto or pruning.stop_outside_tolerance):
            return _end(f"The dense round is no better than the {baseline.name}")
        if bar.has_too_few_events and (pruning.is_auto or pruning.stop_outside_tolerance):
            return NextRound(None, f"Pruning ends here, as {TOO_FEW_EVENTS}. {MORE_EVENTS}")
        if pruning.is_auto:
            return self._to_the_tolerance(chain, bar)
        if pruning.stop_outside_tolerance and not bar.passes(chain[-1]):
            return _end(f"Round {len(chain) - 1} is outside the tolerance")
        return self._listed(len(chain), chain[0]) if len(chain) <= self.settings.rounds else NextRound()

    def _listed(self, round_: int, dense: Winner) -> NextRound:
        """Return a listed round's goal. By default, its bit operations shrink as its weights do."""
        sparsity = self.settings.sparsity_of(round_)
        bops = self.settings.bops_of(round_) or _dense_bops(dense) * (1 - sparsity)
        return NextRound(Goal(parent=round_ - 1, share=1 - sparsity, sparsity=sparsity, bops=bops))

    def smaller_step(self, goal: Goal, chain: Sequence[Winner]) -> NextRound:
        """Return a goal half as far from its parent as one that was out of reach."""
        assert goal.parent is not None
        step = (-math.log2(goal.share) - self._octaves(chain[goal.parent])) / 2
        if step < _FINEST_STEP:
            return _end("The network cannot be made much smaller")
        return self._from(chain[goal.parent], step, chain)

    def _octaves(self, winner: Winner) -> float:
        """Return the octaves that a winner has reached. Whole units or sparse weights may overshoot."""
        result, share = winner.result, winner.result.goal.share
        if result.bops is None or self.settings.pruning.structured:
            share = min(share, 1 - result.sparsity)
        return -math.log2(max(share, 1e-12))

    def _from(self, parent: Winner, step: float, chain: Sequence[Winner]) -> NextRound:
        """Return the goal that lies `step` octaves beyond a parent."""
        share, budget = 2 ** -(self._octaves(parent) + step), self.settings.search.budget
        is_by_bits = _learns_widths(parent) and bool(budget) and set(budget) <= {"bops", *GATE_COSTS}
        sparsity, bops = 0.0 if is_by_bits else 1 - share, _dense_bops(chain[0]) * share
        return NextRound(Goal(parent=parent.experiment.round, share=share, sparsity=sparsity, bops=bops))

    def _to_the_tolerance(self, chain: Sequence[Winner], bar: QualityBar) -> NextRound:
        """Step on from the sparsest round within the tolerance, or bisect once one has failed."""
        good = max(filter(bar.passes, chain), key=self._octaves)
        reached = self._octaves(good)
        beyond = [_aimed_octaves(one) - reached for one in chain if self._octaves(one) > reached]
        if not beyond:
            return self._from(good, _LARGE_STEP if bar.passes(good, allowance=0.5) else _SMALL_STEP, chain)
        if min(beyond) < 1.99 * _FINEST_STEP:
            return _end(f"Round {good.experiment.round} is the sparsest within the tolerance")
        return self._from(good, min(beyond) / 2, chain)

    def _excess(self, winner: Winner) -> float:
        return excess(self.settings.search.budget, winner.result.cost)

    def _to_the_budget(self, chain: Sequence[Winner]) -> NextRound:
        """Step towards the budget, assuming that a cost falls as a power of the network's size."""
        fitting = [one for one in chain if self._excess(one) <= 1]
        if "luts" in self.settings.search.budget and (near := self._near_the_luts(chain)):
            return near
        best = min(fitting, key=self._octaves, default=None)
        denser = [one for one in chain if best is None or self._octaves(one) < self._octaves(best)]
        over = max(denser, key=self._octaves, default=None)
        if best is not None:
            tries = len(chain) - 1 - fitting[0].experiment.round
            if over and self._excess(best) < _WELL_WITHIN and tries < _MOST_TRIES:
                room = math.log2(_MARGIN / max(self._excess(best), 1e-9)) / self._exponent(over, best)
                step = max(_FINEST_STEP / 2, self._octaves(best) - room - self._octaves(over))
                if step < _aimed_octaves(best) - self._octaves(over) - _FINEST_STEP / 2:
                    return self._from(over, step, chain)
            return _end(f"Round {best.experiment.round} is within the budget")
        assert over is not None
        before = chain[over.parent] if over.parent is not None else None
        is_stuck = before and not self._excess(over) < max(1.0, _LEAST_GAIN * self._excess(before))
        if over is not chain[-1] or is_stuck:
            return NextRound(reason="Pruning brings the network no nearer to the budget, so it ends here.")
        if math.isinf(self._excess(over)):  # a round in float has no bit operations yet
            return self._from(over, _SMALL_STEP, chain)
        left = self._step_to_fit(over, self._exponent(before, over) if before else 1.0)
        if "luts" in self.settings.search.budget and left <= _STEP_TO_A_BUDGET:
            return _landing_on_luts(self._from(over, left, chain))
        return self._from(over, left / math.ceil(left / _STEP_TO_A_BUDGET), chain)

    def _near_the_luts(self, chain: Sequence[Winner]) -> NextRound | None:
        """Once a round has come near a budget in look-up tables or below it, aim at it again.

        The count scatters by a few percent between trainings, so one more try may be all that is needed.
        """
        near = [one for one in chain if self._excess(one) < 1 / _LUTS_WITHIN]
        if not near:
            return None
        best = max((one for one in near if self._excess(one) <= 1), key=self._excess, default=None)
        is_last = len(chain) - near[0].experiment.round > _MOST_LUT_TRIES
        if best and (is_last or best is chain[0] or self._excess(best) >= _LUTS_WITHIN):
            return _end(f"Round {best.experiment.round} is within the budget")
        if is_last:
            return None

        aim = self._octaves_at_the_budget(chain[near[0].experiment.round :])
        over = [one for one in chain if self._excess(one) > 1]
        parent = max((one for one in over if self._octaves(one) < aim), key=self._octaves, default=over[0])
        step = max(_FINEST_STEP / 4, aim - self._octaves(parent))
        return _landing_on_luts(self._from(parent, step, chain))

    def _octaves_at_the_budget(self, tries: Sequence[Winner]) -> float:
        """Fit the cost as a power of the size. Tries of nearly one size leave it proportional to that."""
        octaves = [self._octaves(one) for one in tries]
        above = [math.log2(max(self._excess(one), 0.1) / _MARGIN) for one in tries]
        middle = statistics.fmean(octaves)
        fall = sum((middle - x) * y for x, y in zip(octaves, above, strict=True))
        spread = sum((middle - x) ** 2 for x in octaves)
        exponent = (fall + _LEAST_SPREAD) / (spread + _LEAST_SPREAD)
        return middle + statistics.fmean(above) / max(0.5, exponent)

    def _exponent(self, denser: Winner, sparser: Winner) -> float:
        """Estimate the power of the size with which the cost fell between two winners."""
        octaves = self._octaves(sparser) - self._octaves(denser)
        if octaves <= 0 or not self._excess(sparser):
            return 1.0
        return min(1.0, max(0.2, math.log2(self._excess(denser) / self._excess(sparser)) / octaves))

    def _step_to_fit(self, winner: Winner, exponent: float) -> float:
        result, budget, steps = winner.result, self.settings.search.budget, []
        for name, limit in budget.items():
            cost = result.cost(name)
            if cost <= limit:
                continue
            spared = sum(result.layers[layer][0] for layer in result.unprunable or {})
            if name == "nonzero_weights" and spared < limit and result.bops is None:
                steps.append(math.log2((cost - spared) / (math.floor(limit) - spared or 0.5)))
            elif name == "bops" and not result.goal.sparsity and _learns_widths(winner):
                steps.append(math.log2((result.goal.bops or cost) / limit) + 1e-9)
            else:
                margin = _MARGIN ** (1 if name in COUNTED_COSTS else 2)
                steps.append(math.log2(cost / limit / margin) / exponent)
        return max(steps)


def _end(cause: str) -> NextRound:
    return NextRound(reason=f"{cause}, so pruning ends here.")


def _landing_on_luts(step: NextRound) -> NextRound:
    return NextRound(step.goal and step.goal.model_copy(update={"lands_on_luts": True}))


def _learns_widths(winner: Winner) -> bool:
    widths = winner.result.config.widths
    return bool(widths and widths.is_learned)


def _aimed_octaves(winner: Winner) -> float:
    return -math.log2(winner.result.goal.share)


def _dense_bops(dense: Winner) -> float:
    return GENEROUS_BOPS * dense.result.macs_effective if dense.result.bops is None else dense.result.bops
