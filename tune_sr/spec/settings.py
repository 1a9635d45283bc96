"""Settings of a whole search."""

from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tune_sr.errors import suggest
from tune_sr.spec.base import (
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Proper,
    Section,
    Whole,
    as_list,
    fault,
    is_code,
)
from tune_sr.spec.data import Data, Names, name_shorthand
from tune_sr.spec.functions import OwnOrNamed, among
from tune_sr.spec.quantization import LEARNED, Quantization, Width, bits_shorthand
from tune_sr.support.json_values import Json

Mode = Literal["min", "max"]
Control = Literal["dense_longer", "one_shot", "random_mask", "reinit", "narrow"]
FROM_DENSE = ("one_shot", "random_mask")  # the controls that start from the dense winner's weights
# The cost columns of the tables. COUNTED_COSTS come from the model, and the others are measured on an export.
GATE_COSTS = ("luts", "latency_cycles")  # those of the circuit that the Verilog export writes
COUNTED_COSTS = ("nonzero_weights", "parameters", "macs_dense", "macs_effective", "bops", *GATE_COSTS)
COSTS = (
    *COUNTED_COSTS,
    *("export_bytes", "export_bytes_compressed"),
    *("latency_us", "latency_single_us", "latency_c_us", "latency_c_single_us"),
)
AUTO = "auto"
EFFICIENCY = "efficiency"  # the metric that needs `search.rate`
_GIVE_ROUNDS = "give either 'sparsity' (a list, or auto), or 'rounds' with 'amount'"


class Asha(Section):
    name: Literal["asha", "none"] = "asha"
    grace: Count | None = None
    """Epochs that every trial gets. Default: a quarter of its epochs, and at least 2."""
    factor: Annotated[Count, Field(ge=2)] = 2
    """At each rung, one trial in this many goes on."""


def _stopping_shorthand(value: Any) -> Any:
    return {"name": "none"} if value is False else name_shorthand(value)


class InitialWeights(Section):
    """Trained weights, from which round 0 starts."""

    file: str | None = None
    """A state dict, a checkpoint that holds one, or a safetensors file. Default: the model's own weights."""
    prefix: str | None = None
    """What the names in the file start with. Needed only if it holds several models."""
    skip: Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=str | list[str])] = Field(
        default_factory=list
    )
    """Layers that keep their initial values, by name or by pattern."""
    keep_zeros: bool = False
    """Hold the weights that are zero at zero."""

    @model_validator(mode="after")
    def _has_file(self) -> Self:
        if not self.file and (self.skip or self.prefix or not self.keep_zeros):
            raise fault("file", "this key is required. Name the file with the weights")
        return self


def _file_shorthand(value: Any) -> Any:
    return ({"file": value} if value else None) if isinstance(value, str) else value


class Rejection(Section):
    """Background rejection: one over the fraction of background that passes, at a signal efficiency."""

    efficiency: Proper = 0.9
    signal: int | str | None = None
    """A class's code or name.

    Default: the classes named signal, or else those not named background. Without such names, the second
    of two classes, or the geometric mean over more.
    """


def _stack_size(value: Any) -> Any:
    if value == AUTO or (type(value) is int and value >= 1):
        return value
    raise ValueError(f"must be 'auto', or a number of trials from 1 on, but it is {value!r:.60}")


class Search(Section):
    trials: Count | None = None
    """Trials in round 0. Default: the size of the grid, 8 without a grid, 1 with nothing to search."""
    concurrency: Count | None = None
    """Trials at a time, where a stack counts as one. Default: as many as the resources allow."""
    stack: Annotated[Count | Literal["auto"], BeforeValidator(_stack_size)] = "auto"
    """The most trials that train as one, in one process. `auto` chooses the quickest, and 1 stacks none."""
    sampler: Annotated[OwnOrNamed, among("tpe", "random", "grid")] = "tpe"
    """tpe, random or grid; or any Optuna sampler, such as optuna.samplers:GPSampler."""
    early_stopping: Annotated[
        Asha, BeforeValidator(_stopping_shorthand, json_schema_input_type=Asha | Literal["asha", "none"])
    ] = Asha()
    metric: str | None = None
    mode: Mode | None = None
    rejection: Rejection = Rejection()
    rate: Proper | None = None
    """For the metric `efficiency`: the share of the background that passes."""
    objectives: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """In place of `metric`: the metric, and then the costs to search it against."""
    budget: dict[str, Positive] = Field(default_factory=dict)
    """Upper limits on cost columns. The recommended round is the best one within them."""
    callbacks: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Each is a file.py:callable that returns a Ray Tune callback."""
    time_budget: Positive | None = None
    """Seconds for each round. Once they are spent no trial starts, and running ones stop."""
    trial_timeout: Positive | None = None
    """Seconds without progress, after which a trial is started again once, and then counts as failed."""
    initial_weights: Annotated[
        InitialWeights | None,
        BeforeValidator(_file_shorthand, json_schema_input_type=InitialWeights | str | None),
    ] = None

    @model_validator(mode="before")
    @classmethod
    def _metric_from_objectives(cls, values: Any) -> Any:
        objectives = as_list(values.get("objectives") or []) if isinstance(values, dict) else []
        if not objectives:
            return values
        if objectives[0] in COSTS:
            raise fault("objectives", "the first must be the metric, such as accuracy. The costs follow it")
        if values.get("metric") not in (None, objectives[0]):
            raise fault("metric", "the first of 'objectives' is the metric. Remove this key")
        return values | {"metric": objectives[0]}

    @model_validator(mode="after")
    def _names_costs(self) -> Self:
        for key, names in (("objectives", self.costs), ("budget", self.budget)):
            for name in names:
                if name not in COSTS:
                    raise fault(key, f"{name!r} is no cost. {suggest(name, COSTS)}")
        if len(set(self.costs)) < len(self.costs):
            raise fault("objectives", "names a cost twice")
        if self.metric == EFFICIENCY and self.rate is None:
            raise fault("metric", "efficiency needs the share of the background that may pass. Add 'rate'")
        for name in self.callbacks:
            if not is_code(name):
                raise fault("callbacks", f"{name!r} names no code. Write file.py:callable")
        return self

    @property
    def costs(self) -> list[str]:
        """The objectives after the first, which are all costs."""
        return self.objectives[1:]

    @property
    def weights_file(self) -> str | None:
        return self.initial_weights.file if self.initial_weights else None


def _levels_shorthand(value: Any) -> Any:
    if isinstance(value, str) and value.isalpha() and value != AUTO:
        raise ValueError(f"must be a list of numbers or 'auto', not {value!r}")
    return value if value == AUTO else as_list(value)


_Levels = Annotated[
    list[Proper] | Literal["auto"],
    BeforeValidator(_levels_shorthand, json_schema_input_type=Proper | list[Proper] | Literal["auto"]),
]


class Pruning(Section):
    sparsity: _Levels | None = None
    """The cumulative sparsity of each round. `auto` steps to `search.budget`, or else to the tolerance."""
    rounds: Annotated[Whole, Field(le=200)] | None = None
    amount: Proper = 0.5
    """With `rounds`: the fraction of the remaining weights that each round removes."""
    criterion: str = "magnitude"
    """What a weight is scored by: magnitude, taylor, or file.py:callable."""
    method: Literal["global", "layer", "lamp"] = "lamp"
    """How the layers share the weights that are kept."""
    structured: bool = False
    """Remove whole neurons and channels."""
    multiple_of: Count = 1
    """With `structured`: the widths that are left are multiples of this."""
    exclude: Names | None = None
    """Layers to leave whole, by name or by pattern."""
    carryover: Literal["lr_rewind", "weight_rewind", "fine_tune"] = "lr_rewind"
    rewind_epoch: Whole = 1
    """For weight_rewind: the dense winner's epoch to go back to. 0 is its initialisation."""
    fine_tune_factor: Positive = 0.1
    """For fine_tune: the constant learning rate, as a multiple of training.lr."""
    gradual: Fraction = 0.0
    """The fraction of a round's training over which its weights are removed. 0 removes them at once."""
    regrow: Fraction = 0.0
    """The share of each layer's weights that is at first swapped for pruned ones with large gradients."""
    scout_epochs: Count | None = None
    """All trials of a round but the last train for this long. The last takes the best one's values."""
    trials: Count | list[Count] | None = None
    """Trials in each round. Default: the size of the grid, 4 without a grid, 1 with nothing to search."""
    training: Json = Field(default_factory=dict)
    """Replaces these keys of `training` from round 1 on."""
    tolerance: NonNegative = 0.02
    """How far a recommended round's validation metric may fall behind the dense winner's, relatively."""
    kept_gain: Annotated[NonNegative, Field(le=1)] = 0.9
    """The share of the dense winner's gain over the baseline that a recommended round keeps. 0 ignores it."""
    stop_outside_tolerance: bool = False
    """Start no round after one that misses `tolerance` or `kept_gain`."""
    removed_keys: ClassVar = {"recurrent": "Recurrent weights are pruned, unless 'exclude' names their layer"}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sparsity is not None and self.rounds is not None:
            raise ValueError(_GIVE_ROUNDS)
        if self.sparsity and any(a >= b for a, b in pairwise(self.levels())):
            raise fault("sparsity", "the values are cumulative, so each must be above the last")
        if self.multiple_of > 1 and not self.structured:
            raise fault("multiple_of", "applies to structured pruning only. Add structured: true")
        for key in ("gradual", "regrow"):
            if getattr(self, key) and self.structured:
                raise fault(key, "applies to unstructured pruning only. Remove it, or 'structured'")
        if self.is_auto and isinstance(self.trials, list):
            raise fault("trials", "with sparsity: auto the rounds are not known ahead. Give one number")
        if self.is_auto and self.stop_outside_tolerance:
            raise fault("stop_outside_tolerance", "sparsity: auto stops by itself. Remove this key")
        return self

    @property
    def kept_epoch(self) -> int:
        """The epoch of round 0 whose checkpoints must be kept to rewind to; 0 for none."""
        return self.rewind_epoch if self.carryover == "weight_rewind" else 0

    @property
    def is_auto(self) -> bool:
        return self.sparsity == AUTO

    def levels(self) -> list[float]:
        """Return each round's sparsity. `auto` gives one placeholder, for the checks before training."""
        if isinstance(self.sparsity, str):
            return [0.5]
        return self.sparsity or [1 - (1 - self.amount) ** n for n in range(1, (self.rounds or 0) + 1)]


class Controls(Section):
    kinds: list[Control] = Field(default_factory=list)
    rounds: list[Count] | None = None
    """The rounds that get controls. Default: all."""
    removed_keys: ClassVar = {"epochs": "A control always gets as many epochs in all as its round"}

    def of_round(self, number: int) -> list[Control]:
        return [] if self.rounds and number not in self.rounds else self.kinds


class Resources(Section):
    """What each worker of a trial gets."""

    cpus: Positive = 1
    gpus: NonNegative = 0
    workers: Count = 1
    autoscaling: bool = False
    """Wait for nodes to come, where no node has these resources yet."""

    @model_validator(mode="after")
    def _whole_above_one(self) -> Self:
        for name in ("cpus", "gpus"):
            if getattr(self, name) > 1 and getattr(self, name) % 1:
                raise fault(name, "must be a whole number, or a fraction below 1")
        return self


class Checkpoints(Section):
    keep: Literal["winners", "all"] = "winners"
    """The trials whose checkpoints are kept once a round is complete."""
    every_epoch: bool = False
    """Keep every epoch's checkpoint, of every trial."""
    every_samples: Count | None = None
    """Also report and take a snapshot inside an epoch, after this many samples."""


class Plots(Section):
    style: str | None = None
    """One of mplhep's, such as CMS, one of Matplotlib's, or a .mplstyle file."""
    colormap: str = "viridis"
    scale: Literal["log", "linear"] = "log"
    vmin: Number | None = None
    vmax: Number | None = None
    events: Annotated[Whole, Field(le=50)] = 2
    """Validation events to draw for each round."""
    histograms: bool = False
    """Log histograms of the weights and the gradients to TensorBoard."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.vmax is not None and self.vmax <= (self.vmin or 0):
            raise fault("vmax", "must be above vmin, which is 0 unless set")
        return self


def _kinds_shorthand(value: Any) -> Any:
    return {"kinds": as_list(value)} if isinstance(value, list | str) else value


class Settings(Section):
    """A search space of tune_sr."""

    task: str
    seed: Whole = 0
    data: Data
    model: Annotated[Json, BeforeValidator(name_shorthand)] = Field(default_factory=dict)
    training: Json = Field(default_factory=dict)
    search: Search = Search()
    pruning: Pruning = Pruning(rounds=0)
    quantization: Annotated[
        Quantization | None,
        BeforeValidator(bits_shorthand, json_schema_input_type=Quantization | Width | None),
    ] = None
    controls: Annotated[
        Controls, BeforeValidator(_kinds_shorthand, json_schema_input_type=Controls | list[Control])
    ] = Controls()
    replicates: Count = 1
    """Run the chain of rounds this many times, with other seeds on the same split."""
    resources: Resources = Resources()
    checkpoints: Checkpoints = Checkpoints()
    plots: Plots = Plots()

    @model_validator(mode="before")
    @classmethod
    def _rounds_to_a_budget_in_luts(cls, values: Any) -> Any:
        """Let learned widths come down to a budget in look-up tables, unless the space lists its rounds."""
        try:
            quantization, pruning = bits_shorthand(values["quantization"]), values.get("pruning", {})
            is_listed = quantization.get("bops") or {"sparsity", "rounds"} & pruning.keys()
            is_learned = LEARNED in as_list(quantization["bits"])
            if "luts" in values["search"]["budget"] and is_learned and not is_listed:
                return values | {"pruning": pruning | {"sparsity": AUTO}}
        except (
            AttributeError,
            KeyError,
            TypeError,
        ):  # The fields' own checks say what is wrong, if anything.
            pass
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rounds, pruning = self.rounds, self.pruning
        if pruning.sparsity is None and pruning.rounds is None and not self.quantization:
            raise fault("pruning", _GIVE_ROUNDS)
        if isinstance(pruning.trials, list) and len(pruning.trials) != rounds:
            raise fault("pruning.trials", f"give one number, or one for each of the {rounds} rounds")
        for name in (*self.search.budget, *self.search.costs):
            if name in ("bops", *GATE_COSTS) and not self.quantization:
                raise fault(
                    "search", f"only a quantised network has {name}. Add 'quantization', or name another cost"
                )
        if pruning.is_auto and self.quantization and self.quantization.bops:
            raise fault("quantization.bops", "sparsity: auto chooses the limits. Move yours to search.budget")
        if pruning.regrow and self.search.initial_weights and self.search.initial_weights.keep_zeros:
            raise fault("pruning.regrow", "would fill in the zeros that initial_weights.keep_zeros holds")
        if self.controls.kinds and max(self.controls.rounds or [1]) > rounds and not pruning.is_auto:
            raise fault("controls", f"controls answer pruning rounds, and this space has {rounds}")
        return self

    @property
    def rounds(self) -> int:
        """The number of rounds after round 0."""
        return max(len(self.pruning.levels()), self.quantization.rounds if self.quantization else 0)

    @property
    def counts_gates(self) -> bool:
        """Whether the search is for Verilog or VHDL, and so measures the `GATE_COSTS`."""
        is_named = not {*self.search.budget, *self.search.costs}.isdisjoint(GATE_COSTS)
        return self.quantization is not None and (is_named or self.quantization.target in ("verilog", "vhdl"))

    def sparsity_of(self, round_: int) -> float:
        """Return a round's sparsity. The last level holds for any further rounds of `quantization`."""
        return [0.0, *self.pruning.levels()[:round_]][-1]

    def bops_of(self, round_: int) -> float | None:
        """Return a round's stated limit on bit operations. The last limit holds for any further rounds."""
        limits = (self.quantization.bops or [])[:round_] if self.quantization else []
        return limits[-1] if limits else None
