"""Find a model's weight matrices and kernels."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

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


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern names this parameter or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _weight_names(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, nn.MultiheadAttention):
        return _PROJECTIONS
    return ("weight",) if isinstance(module, LAYERS) else ()


def prunable(model: nn.Module, exclude: Sequence[str] | None = None) -> dict[str, nn.Parameter]:
    """By parameter name. A tied weight comes once, and is excluded if any of its names is."""
    wanted: set[int] = set()
    for module in model.modules():
        names = _weight_names(module)
        wanted |= {id(value) for name, value in module.named_parameters(recurse=False) if name in names}
    for name, value in model.named_parameters(remove_duplicate=False):
        if any(matches(name, pattern) for pattern in exclude or ()):
            wanted.discard(id(value))
    return {name: value for name, value in model.named_parameters() if id(value) in wanted}


def matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """All weight matrices and kernels, prunable or not."""
    norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm | nn.RMSNorm))
    scales = {id(value) for module in norms for value in module.parameters()}
    return {
        name: value
        for name, value in model.named_parameters()
        if value.ndim > 1 and id(value) not in scales and "bias" not in name.rpartition(".")[2]
    }


def size(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def nonzero(weights: Iterable[Tensor]) -> int:
    return sum(int(weight.count_nonzero()) for weight in weights)
