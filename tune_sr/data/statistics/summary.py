"""Summarise a run's data, so that its models can be rebuilt without the files."""

from dataclasses import dataclass, field

from tune_sr.data.layout import Layout
from tune_sr.data.statistics.magnitudes import Magnitude
from tune_sr.data.statistics.scaling import Scale

CONSERVED_WITHIN = 0.01


@dataclass(frozen=True)
class DataSummary:
    """The shapes and the statistics of a run's data. Every fitted number is from the training split."""

    inputs: Layout
    targets: Layout
    events: dict[str, int]  # in each split
    split_digest: str
    input_dtype: str
    occupancy: float  # the fraction of input cells that are nonzero
    signed: bool  # whether inputs can be negative
    log_mean: float  # of the nonzero input cells
    log_std: float
    moments: dict[str, list[float]]  # mean and spread of the inputs, after each transform
    faintest: float  # the smallest and the largest positive target cell
    brightest: float
    branch_dtypes: list[str] = field(default_factory=list)  # where the inputs differ in type
    # whether each input needs a scale of its own, as single numbers and padded lists do
    tabular: bool = False
    sets: list[list[str]] = field(default_factory=list)  # the lists that describe the same particles
    fill: float = 0.0  # the value that lists are padded with
    mean_weight: float | None = None  # None if the events have no weights
    split_seed: int | None = None  # It drew the split. None stands for the space's own seed.
    sample_seed: int = 0  # It draws the samples of a split, on which scales are fitted.
    swaps: list[tuple[int, int]] = field(default_factory=list)  # events that changed splits after the draw
    # whether the split kept together the entries that share an event number or are copies
    grouped: bool = False
    # The scale that all inputs share, by transform. Without it, models clamp no input and use `moments`.
    scales: dict[str, Scale] = field(default_factory=dict)
    magnitudes: dict[str, Magnitude] | None = None  # of the input branches, by name
    target_magnitudes: dict[str, Magnitude] | None = None
    # The rest is for the task to fill in.
    classes: list[int] = field(default_factory=list)  # the sorted label codes
    mismatch: float | None = None  # Σ|input − sum of its fine cells| / Σ|target|, if the grids nest
    fitted: dict[str, list[float]] = field(default_factory=dict)  # any other numbers, by name

    @property
    def input_dtypes(self) -> list[str]:
        return self.branch_dtypes or [self.input_dtype] * len(self.inputs.names)

    @property
    def class_names(self) -> list[int | str]:
        """Return the classes' codes, or the texts that they stand for."""
        texts = self.targets.texts
        return [texts[code] if texts else code for code in self.classes]

    @property
    def conserved(self) -> bool:
        return self.mismatch is not None and self.mismatch <= CONSERVED_WITHIN
