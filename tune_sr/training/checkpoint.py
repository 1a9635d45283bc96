"""Save and read checkpoints, and restore a winner's model from one."""

import io
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from torch import Tensor

from tune_sr.compression.state import CompressedModel, ModelState
from tune_sr.errors import SearchError
from tune_sr.models.factory import ModelFactory
from tune_sr.store.migrations import upgraded_checkpoint
from tune_sr.store.records import FORMAT_VERSION, CheckpointFile
from tune_sr.store.run import Run, Winner
from tune_sr.support.nested import map_tensors
from tune_sr.training.run_manager import ManagerState


@dataclass
class Position:
    epoch: int = 0  # completed epochs
    samples: int = 0  # into the next one
    train_seconds: float = 0.0  # spent on those samples


@dataclass(frozen=True)
class Checkpoint:
    """A trial's state, saved as a flat mapping of tensors and plain values for weights_only=True."""

    model: ModelState
    optimizer: list[dict[str, Any]]  # the state of each trainable parameter, or the state dicts of a user's
    scaler: dict[str, float]
    compression: dict[str, dict[str, Tensor | float]]  # the state of each method, by its name
    position: Position
    manager: ManagerState

    def to_bytes(self) -> bytes:
        content = vars(self.model) | {name: value for name, value in vars(self).items() if name != "model"}
        content |= {"position": asdict(self.position), "format_version": FORMAT_VERSION}
        return to_bytes(map_tensors(content, Tensor.cpu))

    @classmethod
    def from_bytes(cls, content: bytes) -> "Checkpoint":
        saved = upgraded_checkpoint(from_bytes(content))
        model = {field.name: saved[field.name] for field in fields(ModelState) if field.name in saved}
        saved |= {"model": ModelState(**model), "position": Position(**saved["position"])}
        return cls(**{field.name: saved[field.name] for field in fields(cls)})


def to_bytes(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def from_bytes(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def read_checkpoint(run: Run, file: CheckpointFile) -> Checkpoint:
    content = run.read_checkpoint(file)
    if content is None:
        raise SearchError(
            f"{run.location}/{file.file} is missing or damaged. "
            "Run the search command again: it trains that trial anew."
        )
    return Checkpoint.from_bytes(content)


def load_winner(models: ModelFactory, winner: Winner) -> CompressedModel:
    checkpoint = read_checkpoint(winner.experiment.run, winner.result.checkpoint)
    return models.restore(winner.result.config.model, checkpoint.model)
