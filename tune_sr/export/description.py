"""The metadata of an export: its inputs, its outputs, its round and its scores."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata

from tune_sr.data.layout import Shape
from tune_sr.results.stored import StoredRun
from tune_sr.spec.data import Data
from tune_sr.store.run import Winner
from tune_sr.support.json_values import finite


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    shape: Shape  # It is the shape of one event.
    unit: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Description:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    classes: tuple[int | str, ...]  # Each probability has its label code.
    task: str
    round: int
    metrics: dict[str, float | None]  # They have the names of their columns.
    tune_sr_version: str

    def properties(self) -> dict[str, str]:
        """Return each field as text. A field that is not text already becomes JSON."""
        fields = asdict(self)
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in fields.items()}


def describe(
    stored: StoredRun, winner: Winner, output_shapes: Sequence[Shape], noise: Sequence[Port] = ()
) -> Description:
    summary, task, data, result = stored.summary, stored.task, stored.settings.data, winner.result
    image = summary.inputs.image.names  # Conditions have units of their own.
    inputs = [
        Port(name, shape, _unit(task.roles.inputs, data) if name in image else None)
        for name, shape in zip(summary.inputs.names, summary.inputs.shapes, strict=True)
    ]
    outputs = zip(task.output_names(summary), output_shapes, strict=True)
    metrics = {"sparsity": result.sparsity, "nonzero_weights": result.nonzero_weights}
    if result.bops is not None:
        metrics["bops"] = result.bops
    metrics |= {f"val_{name}": value for name, value in result.val.items()}
    metrics |= {f"test_{name}": value for name, value in result.test.items()}
    return Description(
        inputs=(*inputs, *noise),
        outputs=tuple(Port(name, shape, _unit(task.roles.targets, data)) for name, shape in outputs),
        classes=tuple(summary.class_names),
        task=stored.settings.task,
        round=winner.experiment.round,
        metrics=finite(metrics),
        tune_sr_version=_version(),
    )


def _unit(role: str, data: Data) -> str | None:
    if role == "labels":
        return None
    return data.unit if role in ("features", "numbers") else data.cell_unit


def _version() -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("tune-sr")
    return "unknown"  # This source tree was never installed.
