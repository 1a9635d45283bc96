"""Count the epochs that an experiment is expected to train for, before its trials are drawn.

A stack's step is taken to cost the square root of its size, in steps of a lone trial. So its trials become
dearer as early stopping thins it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from tune_sr.spec.settings import FROM_DENSE, Asha, Settings
from tune_sr.spec.space import search_tree, trial_count
from tune_sr.study.search import asha
from tune_sr.study.search.plan import config_at

Place = tuple[int, int, str | None]  # an experiment's replicate, round and control


@dataclass(frozen=True)
class Workload:
    trials: int
    epochs: int  # of a trial in the middle of the space
    stopping: Asha
    scout_epochs: int | None = None

    def _stages(self, epochs: int) -> Iterator[tuple[int, int, float]]:
        """Yield the epochs from each rung to the next, and the share of the trials that reaches them."""
        alive = float(self.trials)
        for start, end in pairwise([0, *asha.rungs(self.stopping, epochs), epochs]):
            yield start, end, alive / self.trials
            spared = min(alive, asha.FEWEST_AT_RUNG - 1)
            alive = spared + (alive - spared) / self.stopping.factor

    def in_a_stack(self, epochs: int, first: float, last: float) -> float:
        """Return the cost of a trial's epochs from `first` to `last`, in epochs of a full stack."""
        stages = self._stages(epochs)
        return sum(
            max(0, min(end, last) - max(start, first)) / math.sqrt(alive) for start, end, alive in stages
        )

    def expected(self, epochs: int, done: float = 0, *, stacked: bool = False) -> float:
        """Return how many more epochs a trial of this length trains on average, or their cost in a stack."""
        ahead = [(max(start, done), end, alive) for start, end, alive in self._stages(epochs) if end > done]
        return sum(
            alive / ahead[0][2] * (self.in_a_stack(epochs, start, end) if stacked else end - start)
            for start, end, alive in ahead
        )

    def of_new_trials(self, count: int, *, stacked: bool = False) -> float:
        """Return the sum of `expected` over the last `count` trials."""
        each = self.expected(min(self.scout_epochs or self.epochs, self.epochs), stacked=stacked)
        return (count - 1) * each + (self.epochs if self.scout_epochs else each) if count > 0 else 0.0


def workloads(settings: Settings) -> Iterator[tuple[Place, Workload]]:
    """Yield the search's experiments in their order. With `sparsity: auto`, one round stands for all."""
    numbers, stopping = range(settings.rounds + 1), settings.search.early_stopping
    epochs = [config_at({"model": {}} | search_tree(settings, number), {}).epochs for number in numbers]

    def workload(number: int, length: int) -> Workload:
        scouts = settings.pruning.scout_epochs if number else None
        return Workload(trial_count(settings, number), max(1, length), stopping, scouts)

    for replicate in range(settings.replicates):
        for number in numbers:
            yield (replicate, number, None), workload(number, epochs[number])
        for number in numbers[1:]:
            for kind in settings.controls.of_round(number):
                yield (
                    (replicate, number, kind),
                    workload(number, sum(epochs[kind in FROM_DENSE : number + 1])),
                )
