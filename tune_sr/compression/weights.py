"""Find a model's weight matrices and kernels."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from tune_sr.compression.parts import deployed_parameters, frozen_ids
from tune_sr.errors import InputError
from tune_sr.spec.settings import Pruning

LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_RECURRENT = re.compile(r"weight_(ih|hh|hr)(_l\d+(_reverse)?)?")


class OutOfReach(InputError):
    """The model cannot be pruned to the requested size."""


def matches(name: str, pattern: str) -> bool:
    """Return whether the pattern names this parameter or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _is_weight(module: nn.Module, name: str) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return name in _PROJECTIONS
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return _RECURRENT.fullmatch(name) is not None
    return isinstance(module, LAYERS) and name == "weight"


def to_prune(model: nn.Module, pruning: Pruning) -> dict[str, nn.Parameter]:
    """Return the weights that these settings prune, and that sparsity counts.

    Frozen weights are spared, unless they are all that there is to prune.
    """
    weights, frozen = prunable(model, pruning.exclude), frozen_ids(model)
    return {name: weight for name, weight in weights.items() if id(weight) not in frozen} or weights


def spared(model: nn.Module, pruning: Pruning) -> dict[str, int]:
    """Return the size of each weight matrix or kernel that these settings do not prune."""
    pruned = to_prune(model, pruning)
    return {name: matrix.numel() for name, matrix in matrices(model).items() if name not in pruned}


def prunable(model: nn.Module, exclude: Sequence[str] | None = None) -> dict[str, nn.Parameter]:
    """Return the prunable weights by name. A tied one appears once, unless any of its names is excluded."""
    wanted: set[int] = set()
    for module in model.modules():
        own = module.named_parameters(recurse=False)
        wanted |= {id(value) for name, value in own if _is_weight(module, name)}
    for name, value in model.named_parameters(remove_duplicate=False):
        if any(matches(name, pattern) for pattern in exclude or ()):
            wanted.discard(id(value))
    return {name: value for name, value in deployed_parameters(model).items() if id(value) in wanted}


def matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return all weight matrices and kernels that eval mode uses, prunable or not."""
    norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm | nn.RMSNorm))
    scales = {id(value) for module in norms for value in module.parameters()}
    return {
        name: value
        for name, value in deployed_parameters(model).items()
        if value.ndim > 1 and id(value) not in scales and "bias" not in name.rpartition(".")[2]
    }


def size(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def nonzero(weights: Iterable[Tensor]) -> int:
    return sum(int(weight.count_nonzero()) for weight in weights)
