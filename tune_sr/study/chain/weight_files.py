"""Read a file of trained weights. Nothing in it is ever run."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tune_sr.errors import InputError, listing
from tune_sr.training.checkpoint import from_bytes

# What training scripts save beside their weights. None of it is needed, so each is read as a placeholder.
_PASSED_OVER = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace", "builtins.range"),
    *(f"{module}.{name}Path" for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
    *("builtins.list", "builtins.dict", "builtins.int", "builtins.float"),  # a defaultdict's factory
    *("datetime.datetime", "datetime.date", "datetime.timedelta", "torch.torch_version.TorchVersion"),
)


class _Placeholder:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _plain_dict(*arguments: object) -> dict[object, object]:
    return {}


_STAND_INS: list[Any] = [(_Placeholder, name) for name in _PASSED_OVER]
_STAND_INS.append((_plain_dict, "collections.defaultdict"))


def read_weights(path: str) -> Any:
    """Return the content of a safetensors file, or of a file that `torch.save` wrote."""
    with Path(path).open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # its JSON header follows that header's length
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_STAND_INS):
            return from_bytes(Path(path).read_bytes())
    except Exception as error:  # the libraries raise errors of every type
        raise InputError(f"{path} {_cause(path, error)}") from None


def _cause(path: str, error: Exception) -> str:
    what = type(error).__name__
    if isinstance(error, pickle.UnpicklingError):
        with suppress(Exception):
            found = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            if objects := sorted(set(found) - {name for _, name in _STAND_INS}):
                what = f"it holds {listing(objects, 3)}, and unpickling could run code"
    return (
        f"is no safetensors file, and does not load with weights_only=True ({what}). "
        "Save it with torch.save(model.state_dict(), path)."
    )
