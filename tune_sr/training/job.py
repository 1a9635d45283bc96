"""The messages between the driver and a trial. This module must not import torch: coordinators use it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tune_sr.spec.quantization import Widths
from tune_sr.spec.training import Training
from tune_sr.store.records import CheckpointFile, EpochRow, Status
from tune_sr.store.run import Experiment
from tune_sr.support.json_values import Json

if TYPE_CHECKING:
    from tune_sr.compression.fixed_point.training import BudgetUsed
    from tune_sr.compression.method import MethodFactory
    from tune_sr.compression.state import ModelState


@dataclass(frozen=True)
class Start:
    """What all trials of an experiment start from."""

    experiment: Experiment
    state: "ModelState | None" = None  # None for fresh weights
    methods: tuple["MethodFactory", ...] = ()
    bops: float | None = None  # the limit for learned widths
    budget_used: "BudgetUsed | None" = None  # if given, training moves that limit until a budget is just met


@dataclass(frozen=True)
class Job:
    number: int
    model: Json  # the drawn `model` section
    training: Training
    seed: int
    resume: CheckpointFile | None = None
    widths: Widths | None = None  # None for a trial in float

    def config(self) -> Json:
        """Return the job as plain values, which Tune passes to the worker and shows to callbacks."""
        config: Json = {"trial": self.number, "model": self.model, "seed": self.seed}
        sections = {"training": self.training, "quantization": self.widths, "resume": self.resume}
        for name, section in sections.items():
            if section is not None:
                config[name] = section.model_dump(mode="json", exclude_unset=True)
        return config

    @classmethod
    def from_config(cls, config: Json) -> "Job":
        return cls(
            number=config["trial"],
            model=config["model"],
            training=Training.model_validate(config["training"]),
            seed=config["seed"],
            resume=CheckpointFile.model_validate(config["resume"]) if "resume" in config else None,
            widths=Widths.model_validate(config["quantization"]) if "quantization" in config else None,
        )


@dataclass(frozen=True)
class StackJob:
    """Trials of one shape and at one position, which take each step together."""

    jobs: tuple[Job, ...]
    pauses: tuple[int, ...]  # the epochs after which the driver must get a report

    def config(self) -> Json:
        stack = [job.config() for job in self.jobs]
        return {"trial": self.jobs[0].number, "stack": stack, "pauses": list(self.pauses)}

    @classmethod
    def from_config(cls, config: Json) -> "StackJob":
        return cls(tuple(map(Job.from_config, config["stack"])), tuple(config["pauses"]))


class CannotStack(Exception):
    """These trials can only train alone. The message says why."""


class Snapshot(NamedTuple):
    samples: int  # since the trial began
    loss: float
    lr: float


class TensorHistogram(NamedTuple):
    counts: list[int]
    edges: list[float]


@dataclass
class Report:
    """The outcome of training to the end of an epoch, or to a snapshot within one."""

    status: Status = Status.RUNNING
    reason: str | None = None
    traceback: str | None = None
    fatal: bool = False  # the storage or the node failed, which would fail any trial
    row: EpochRow | None = None  # at the end of an epoch
    snapshot: Snapshot | None = None  # inside one
    checkpoint: CheckpointFile | None = None
    histograms: dict[str, TensorHistogram] = field(default_factory=dict)
    log: str = ""
    seconds: float = 0.0  # in a stack, the trial's share
    node: str | None = None
    # A report from a stack may cover several epochs, of which `row` and `checkpoint` are the last.
    earlier_rows: list[EpochRow] = field(default_factory=list)
    earlier_checkpoints: list[CheckpointFile] = field(default_factory=list)


@dataclass
class StackReport:
    """The outcome of training a stack to its next pause. A stack whose trials have all ended has none."""

    reports: dict[int, Report] = field(default_factory=dict)  # by trial number
    failure: Report | None = None  # of the stack as a whole, since nobody knows which trial caused it
    seconds: float = 0.0

    @property
    def has_ended(self) -> bool:
        """Whether the worker has nothing left to train."""
        return not self.failure and all(report.status != Status.RUNNING for report in self.reports.values())


@dataclass(frozen=True)
class WorkerDiagnostics:
    """What a backend has found out about a worker that does not report."""

    stalled: float = 0.0  # seconds since its last progress
    stack: str = ""
    printed: str = ""  # since its last report
    cause: str | None = None  # of its death

    @property
    def details(self) -> str:
        printed = f"Its last output:\n{self.printed.rstrip()}\n" if self.printed.strip() else ""
        return printed + self.stack
