"""The JSON records of a run. docs/run-folder.md says where each one is kept."""

import math
from enum import StrEnum
from typing import Any

from pydantic import ConfigDict, Field, model_serializer, model_validator

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.spec.distributions import Point
from tune_sr.spec.flat import flatten
from tune_sr.spec.quantization import FLOAT, Widths
from tune_sr.spec.settings import COUNTED_COSTS, Settings
from tune_sr.spec.usercode import Bundle
from tune_sr.support.json_values import Json, Measured, Record

FORMAT_VERSION = 3

Metrics = dict[str, Measured]


class Header(Record):
    """The settings, the data and the code that a run was started with."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    space: Settings
    summary: DataSummary = Field(validation_alias="facts", serialization_alias="facts")
    digests: dict[str, str]  # of the files' content, by their key in the space
    trees: dict[str, str]  # the names of the trees that the inputs and the targets were read from
    code: dict[str, Bundle]
    versions: dict[str, str]
    written: Json = Field(default_factory=dict)  # the part of `space` that the user wrote; see Space.written
    format_version: int = FORMAT_VERSION


class Status(StrEnum):
    RUNNING = "running"
    COMPLETE = "complete"
    STOPPED = "stopped"  # by early stopping or by the time budget
    DIVERGED = "diverged"
    FAILED = "failed"

    @property
    def succeeded(self) -> bool:
        return self in (Status.COMPLETE, Status.STOPPED)

    @property
    def broken(self) -> bool:
        return self in (Status.DIVERGED, Status.FAILED)


class Config(Record):
    """A trial's hyperparameters, as they were drawn from the space."""

    model: Json
    training: Json
    quantization: Json = Field(default_factory=dict)

    @property
    def widths(self) -> Widths | None:
        """The bit widths, or None for a trial that is not quantised."""
        widths = Widths.model_validate(self.quantization)
        return widths if self.quantization and widths.bits != FLOAT else None

    @property
    def epochs(self) -> int:
        return self.training["epochs"]

    def flat(self) -> Json:
        return flatten(self.model_dump())


class CheckpointFile(Record):
    file: str  # relative to the run
    sha256: str
    epoch: int  # completed epochs
    samples: int = 0  # for a snapshot inside an epoch, the samples of that epoch that are done


class EpochRow(Record):
    """One epoch's metrics and times. The row is stored flat, with `train_` or `val_` before each metric."""

    epoch: int
    train: Metrics
    val: Metrics
    lr: float
    nonzero_weights: int
    eligible: bool  # whether the round's compression is complete, so that this epoch may win
    train_seconds: float
    val_seconds: float
    epoch_seconds: float
    bops: float | None = None  # None unless the model is quantised

    @model_validator(mode="before")
    @classmethod
    def _from_flat(cls, values: Json) -> Json:
        nested: Json = {"train": {}, "val": {}}
        for key, value in values.items():
            if key in cls.model_fields:
                nested[key] = value
            else:
                split, _, name = key.partition("_")
                nested[split][name] = value
        return nested

    @model_serializer
    def flat(self) -> dict[str, Any]:
        rest = {
            key: value for key, value in self if key not in ("epoch", "train", "val") and value is not None
        }
        return {"epoch": self.epoch} | self.metrics() | rest

    def metrics(self) -> Metrics:
        train = {f"train_{name}": value for name, value in self.train.items()}
        return train | {f"val_{name}": value for name, value in self.val.items()}


class TrialRecord(Record):
    model_config = ConfigDict(frozen=False)

    number: int
    point: Point
    config: Config
    drawn_beside: list[int] = Field(default_factory=list)  # the trials that ran as a user's sampler drew it
    wave: int | None = None  # if it was drawn together with others: the number after the last of them
    stack: int | None = None  # if it trains in a stack: the number of that stack's first trial
    status: Status = Status.RUNNING
    reason: str | None = None
    traceback: str | None = None
    node: str | None = None
    seconds: float = 0.0
    clock: float = 0.0  # the experiment's running time at this trial's latest report
    epochs: list[EpochRow] = Field(default_factory=list)
    checkpoints: list[CheckpointFile] = Field(default_factory=list)  # oldest first
    # The costs that the trial is ranked by: those of its first epoch while it runs, and then of its best.
    costs: Metrics = Field(default_factory=dict)
    parts: int = 0  # the number of TrialPart files that hold its earlier epochs

    @property
    def trained_epochs(self) -> int:
        """The epochs done so far. A trial that only evaluates its weights has one row, for epoch 0."""
        return self.epochs[-1].epoch if self.epochs else 0

    def checkpoint(self, epoch: int) -> CheckpointFile | None:
        return next((one for one in self.checkpoints if (one.epoch, one.samples) == (epoch, 0)), None)


class TrialPart(Record):
    """Earlier epochs of a running trial."""

    epochs: list[EpochRow]
    checkpoints: list[CheckpointFile]


class Interval(Record):
    """The central 95% of a metric's resamples, and of their paired differences from the dense winner's."""

    low: Measured
    high: Measured
    diff_low: Measured = math.nan
    diff_high: Measured = math.nan


class Scores(Record):
    """One model's metrics on the validation and test events."""

    val: Metrics
    test: Metrics  # empty without test events
    resampled: list[Measured]  # the search metric on each bootstrap resample of the test events
    details: Json  # the task's own record, for its figures
    intervals: dict[str, Interval] = Field(default_factory=dict)  # of the task's further metrics


class Baseline(Scores):
    name: str


class Goal(Record):
    """The size that a round aims at, and the round that it starts from."""

    parent: int | None = None  # the round whose winner it starts from
    share: float = 1.0  # the fraction of round 0's weights, or else of its bit operations, that is to stay
    sparsity: float = 0.0
    bops: float | None = None  # the limit on bit operations, for learned widths
    lands_on_luts: bool = False  # whether it aims at the budget in look-up tables, which ranks its trials


class Result(Scores):
    """An experiment's best trial and epoch, with its scores and sizes."""

    trial: int
    epoch: int
    trials: int  # the number of trials that it was chosen from
    config: Config
    checkpoint: CheckpointFile
    rewind_checkpoint: CheckpointFile | None
    sparsity: float
    nonzero_weights: int
    parameters: int
    layers: dict[str, tuple[int, int]]  # each layer's number of nonzero weights, and of all weights
    macs_dense: float
    macs_effective: float
    # The size of each matrix that pruning leaves alone, or None if they were not counted.
    unprunable: dict[str, int] | None = None
    bops: float | None = None  # None unless the model is quantised
    # These two are None unless the search is for Verilog or VHDL, and the model can be written so.
    luts: float | None = None
    latency_cycles: float | None = None
    trained_epochs: int = 0  # the epochs that the winning trial ran, which early stopping may have cut short
    goal: Goal = Goal()
    measured: Metrics = Field(default_factory=dict)  # the bytes and latencies that steered `sparsity: auto`
    # By how much more luck flatters the validation metric of the dense winner than that of this one.
    selection_bias: float = 0.0

    def cost(self, name: str) -> float:
        """Return a cost by its column's name, or NaN if it does not apply or was not measured."""
        value = getattr(self, name) if name in COUNTED_COSTS else self.measured.get(name)
        return math.nan if value is None else value


class Cost(Record):
    """The size and the speed of one winner's export."""

    sha256: str  # of the checkpoint that was measured
    export_bytes: int
    export_bytes_compressed: int
    latency_us: float
    latency_us_low: float
    latency_us_high: float
    latency_single_us: Measured = math.nan
    latency_single_us_low: Measured = math.nan
    latency_single_us_high: Measured = math.nan
    latency_c_us: Measured = math.nan
    latency_c_us_low: Measured = math.nan
    latency_c_us_high: Measured = math.nan
    latency_c_single_us: Measured = math.nan
    latency_c_single_us_low: Measured = math.nan
    latency_c_single_us_high: Measured = math.nan


class Costs(Record):
    runtime: str
    batch: int
    repeats: int
    experiments: dict[str, Cost]
    why_no_c: str | None = None  # the reason, if a winner's C export was not timed


class LockHolder(Record):
    token: str
    host: str
    process_table: str
    pid: int
    started: float
    renewed: float
    location: str
