"""Count the epochs that an experiment is expected to train for, before its trials are drawn."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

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

    @cached_property
    def _survival(self) -> list[float]:
        """The share of the trials that goes on, at each rung."""
        shares, arriving = [], float(self.trials)
        for _ in range(self.epochs.bit_length() + 1):
            spared = min(arriving, asha.FEWEST_AT_RUNG - 1)
            shares.append((spared + (arriving - spared) / self.stopping.factor) / arriving)
            arriving *= shares[-1]
        return shares

    def expected(self, epochs: int, done: float = 0) -> float:
        """Return how many more epochs a trial of this length trains for on average, with early stopping."""
        expected = max(0, epochs - done)
        alive = 1.0
        for rung, share in zip(asha.rungs(self.stopping, epochs), self._survival, strict=False):
            if rung > done:
                expected -= alive * (1 - share) * (epochs - rung)
                alive *= share
        return expected

    def of_new_trials(self, count: int) -> float:
        """Return the expected epochs of the last `count` trials together."""
        short = min(self.scout_epochs or self.epochs, self.epochs)
        last = self.epochs if self.scout_epochs else self.expected(self.epochs)
        return (count - 1) * self.expected(short) + last if count > 0 else 0.0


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
