"""What a trial is told, and what it answers. A team's coordinator imports this, but not torch."""

from dataclasses import dataclass, field
from typing import Any

from tune_sr.store.records import Checkpoint
from tune_sr.store.run import Experiment


@dataclass(frozen=True)
class Plan:
    """What all trials of an experiment share."""

    experiment: Experiment
    trials: int
    tree: dict[str, Any]  # the values to search, with their distributions
    first: dict[str, Any] | None = None  # the values to try first
    start: bytes | None = None  # the network to start from; None for fresh weights
    keep: int | None = None  # for gradual pruning: the weights that are left at its end
    fine_tune: bool = False


@dataclass(frozen=True)
class Job:
    number: int
    config: dict[str, Any]
    seed: int
    resume: Checkpoint | None = None


@dataclass
class Report:
    """One stretch of a trial: an epoch, or the samples up to a snapshot."""

    status: str = "running"
    reason: str | None = None
    traceback: str | None = None
    row: dict[str, Any] | None = None  # at the end of an epoch
    progress: dict[str, float] | None = None  # at a snapshot
    checkpoint: Checkpoint | None = None
    histograms: dict[str, tuple[list[int], list[float]]] = field(default_factory=dict)
    log: str = ""
    seconds: float = 0.0
    node: str | None = None
