"""The user's trained weights, from which round 0 may start."""

from pathlib import Path
from typing import Any

from torch import Tensor

from tune_sr.compression.state import ModelState
from tune_sr.errors import InputError
from tune_sr.training.checkpoint import from_bytes


def initial_state(path: str | None) -> ModelState | None:
    """A state dict, by itself or under one of the usual keys."""
    if not path:
        return None
    try:
        found: Any = from_bytes(Path(path).read_bytes())
    except Exception as error:
        raise InputError(
            f"search.initial_weights: {path} does not load with weights_only=True ({type(error).__name__}). "
            "Save it with torch.save(model.state_dict(), path)."
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(found, dict) and isinstance(found.get(key), dict):
            found = found[key]
    if not isinstance(found, dict) or not any(isinstance(value, Tensor) for value in found.values()):
        raise InputError(f"search.initial_weights: {path} holds no state dict. Save model.state_dict().")
    return ModelState(found)
