"""The metric that a search optimises."""

from collections.abc import Iterable
from dataclasses import dataclass

from tune_sr.spec.settings import Mode
from tune_sr.store.records import EpochRow


@dataclass(frozen=True)
class Metric:
    name: str  # as the tables show it
    mode: Mode
    code: str | None = None  # file.py:callable, for a user's own
    ideal: float | None = None  # the best value, for a metric that is neither minimised nor maximised
    ties_by_loss: bool = False  # whether the lower validation loss wins among equal values
    has_blind_spot: bool = False  # whether pruning can do harm that only the loss shows
    rests_on_few_events: bool = False  # whether too few validation events decide it to compare rounds

    @property
    def sign(self) -> int:
        """The factor that makes lower values better."""
        return 1 if self.mode == "min" else -1

    def score(self, value: float) -> float:
        """Convert a value of the metric to a score for which lower is better."""
        return self.sign * value if self.ideal is None else abs(value - self.ideal)

    def order(self, row: EpochRow) -> tuple[float, float]:
        """Return the key that sorts epochs from the best to the worst, on validation events."""
        return self.score(row.val[self.name]), row.val["loss"] if self.ties_by_loss else 0.0

    def best_epoch(self, epochs: Iterable[EpochRow]) -> EpochRow | None:
        """Return the best eligible epoch. Among equal ones, the earliest wins."""
        return min((row for row in epochs if row.eligible), key=self.order, default=None)
