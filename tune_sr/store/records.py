"""What is recorded about a trial."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Checkpoint:
    file: str  # relative to the run
    sha256: str
    epoch: int  # completed epochs
    samples: int = 0  # into the next epoch, for a snapshot


@dataclass
class TrialRecord:
    number: int
    point: dict[str, Any]
    config: dict[str, Any]
    status: str = "running"
    reason: str | None = None
    traceback: str | None = None
    node: str | None = None
    seconds: float = 0.0
    clock: float = 0.0  # the experiment's running time at this trial's latest report
    epochs: list[dict[str, Any]] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)  # oldest first

    @property
    def succeeded(self) -> bool:
        return self.status in ("complete", "stopped")

    def best(self, metric: str, sign: int, until: int | None = None) -> dict[str, Any] | None:
        """The best epoch among those at the round's full sparsity; the earliest of equals."""
        rows = [row for row in self.epochs[:until] if row["eligible"]]
        return min(rows, key=lambda row: sign * row[f"val_{metric}"], default=None)

    def checkpoint(self, epoch: int) -> Checkpoint | None:
        return next((one for one in self.checkpoints if (one.epoch, one.samples) == (epoch, 0)), None)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"checkpoints": [vars(one) for one in self.checkpoints]}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "TrialRecord":
        record = cls(**values)
        record.checkpoints = [Checkpoint(**one) for one in values["checkpoints"]]
        return record
