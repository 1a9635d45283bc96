"""What a run knows about its data without the files: enough to rebuild its models."""

from dataclasses import asdict, dataclass
from typing import Any

from tune_sr.data.layout import Layout, blocks

CONSERVED_WITHIN = 0.01


@dataclass(frozen=True)
class Facts:
    """Every fitted number here comes from the training part alone."""

    inputs: Layout
    targets: Layout
    events: dict[str, int]
    split_digest: str
    input_dtype: str
    occupancy: float  # the fraction of input cells that are lit
    signed: bool  # whether inputs can be negative
    log_mean: float  # of the lit input cells
    log_std: float
    moments: dict[str, list[float]]  # mean and spread of the inputs, after each transform
    classes: list[int]
    mismatch: float | None  # Σ|input − sum of its fine cells| / Σ|target|, if the grids nest
    faintest: float  # the smallest and the largest positive target cell
    brightest: float

    @property
    def upscales(self) -> bool:
        return any(block != (1, 1, 1) for block in blocks(self.inputs, self.targets) or [])

    @property
    def conserved(self) -> bool:
        return self.mismatch is not None and self.mismatch <= CONSERVED_WITHIN

    @property
    def default_model(self) -> str:
        return "mlp" if self.classes else "shares" if self.conserved and self.upscales else "cnn"

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"inputs": self.inputs.to_json(), "targets": self.targets.to_json()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Facts":
        layouts: dict[str, Any] = {side: Layout.from_json(values[side]) for side in ("inputs", "targets")}
        return cls(**values | layouts)
