"""The metric that a search optimises."""

from collections.abc import Iterable
from dataclasses import dataclass

from tune_sr.spec.settings import Mode
from tune_sr.store.records import EpochRow


@dataclass(frozen=True)
class Metric:
    name: str  # in tables
    mode: Mode
    code: str | None = None  # file.py:callable, for a user's own
    ideal: float | None = None  # if it is best near this value

    @property
    def sign(self) -> int:
        """The factor that makes lower values better."""
        return 1 if self.mode == "min" else -1

    def score(self, value: float) -> float:
        """Lower is better."""
        return self.sign * value if self.ideal is None else abs(value - self.ideal)

    def best_epoch(self, epochs: Iterable[EpochRow]) -> EpochRow | None:
        """The best of the epochs that may win, on validation events; the earliest of equals."""
        eligible = [row for row in epochs if row.eligible]
        return min(eligible, key=lambda row: self.score(row.val[self.name]), default=None)

    def is_within(self, tolerance: float, value: float, reference: float) -> bool:
        """Whether `value` is no further behind the reference than this fraction of it."""
        return self.score(value) - self.score(reference) <= tolerance * abs(reference)
