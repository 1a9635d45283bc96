"""Mark the parts of a user's model that are frozen, and those that run only in training.

The marks are attributes of the modules, so every copy of a model keeps them. A model without marks is
trained, pruned and counted whole.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from tune_sr.support.generators import seeded

IN_EVAL_MODE = "_tune_sr_in_eval_mode"  # the user put this module in eval mode, and not the whole model
_KEEPS_STATISTICS = "_tune_sr_keeps_statistics"
_FROZEN = "_tune_sr_frozen"  # the names of the module's own parameters that need no gradient
_TRAINING_ONLY = "_tune_sr_training_only"  # the names of its parameters that eval mode does not use
# This mark has no prefix, so that checkpoints save it as they do the user's own attributes.
_MEASURES_STATISTICS = "_measures_statistics"


def mark_eval_modes(model: nn.Module) -> None:
    """Remember which modules of a newly built model are in eval mode, unless the model as a whole is."""
    for module in model.modules() if model.training else ():
        if not module.training:
            vars(module)[IN_EVAL_MODE] = True


def mark_frozen(model: nn.Module) -> None:
    """Remember the frozen parameters of a newly built model, and the modules whose buffers must stay."""
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        if frozen := {name for name, value in own.items() if not value.requires_grad}:
            vars(module)[_FROZEN] = frozen
        if not _is_frozen(module):
            continue
        for inner in module.modules():
            # Another module with frozen parameters, such as a codebook, may update those by its own rule.
            is_norm = hasattr(inner, "running_mean")
            if is_norm or (list(inner.buffers(recurse=False)) and not list(inner.parameters())):
                is_in_block = inner is not module or vars(inner).get(_KEEPS_STATISTICS) == "always"
                vars(inner)[_KEEPS_STATISTICS] = "always" if is_in_block else "if measured"


def _is_frozen(module: nn.Module) -> bool:
    needs_gradient = [value.requires_grad for value in module.parameters()]
    return bool(needs_gradient) and not any(needs_gradient)


def mark_training_only(model: nn.Module, parameters: set[int]) -> None:
    """Mark the parameters with these ids as used in training alone."""
    for module in model.modules():
        if names := {name for name, one in module.named_parameters(recurse=False) if id(one) in parameters}:
            vars(module)[_TRAINING_ONLY] = names


def train_mode(model: nn.Module) -> None:
    """Put the model in training mode, except for its frozen parts."""
    model.train()
    restore_eval_modes(model)


def use_branches(model: nn.Module, *, training: bool) -> nn.Module:
    """Put the user's modules in training or eval mode. torch's own layers, such as dropout, stay in eval."""
    for module in model.eval().modules():
        module.training = training and not type(module).__module__.startswith("torch.nn.")
    return model


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Let the model run without gradients in the middle of its training, and use up no random number."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), seeded(0):
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def restore_eval_modes(model: nn.Module) -> None:
    """Put the frozen parts back in eval mode, after `train()` has taken them out of it."""
    for module in model.modules():
        if _stays_in_eval_mode(module):
            module.training = False


def _stays_in_eval_mode(module: nn.Module) -> bool:
    """Return whether the user put this module in eval mode, or froze it with its running statistics.

    The exception is a normalisation layer that has no statistics yet, and is frozen by itself or is in a
    teacher. It goes on measuring them, and only its scale and shift are fixed.
    """
    marks, mean = vars(module), getattr(module, "running_mean", None)
    if IN_EVAL_MODE in marks or _KEEPS_STATISTICS not in marks:
        return IN_EVAL_MODE in marks
    if marks[_KEEPS_STATISTICS] == "always" and _TRAINING_ONLY not in marks:
        return True
    if isinstance(mean, torch.Tensor) and not mean.any():
        marks[_MEASURES_STATISTICS] = 1.0
    return _MEASURES_STATISTICS not in marks


def _marked(model: nn.Module, mark: str) -> Iterator[nn.Parameter]:
    for module in model.modules():
        names = vars(module).get(mark, ())
        yield from (value for name, value in module.named_parameters(recurse=False) if name in names)


def frozen_ids(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that the user has frozen."""
    return set(map(id, _marked(model, _FROZEN)))


def training_only_ids(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that eval mode does not use."""
    return set(map(id, _marked(model, _TRAINING_ONLY)))


def deployed_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by name, without those that only training uses."""
    left_out = training_only_ids(model)
    return {name: value for name, value in model.named_parameters() if id(value) not in left_out}


@torch.no_grad()
def copy_frozen(source: nn.Module, target: nn.Module) -> None:
    """Give another build of the same network the frozen parameters and the fixed statistics of `source`."""
    for name, module in source.named_modules():
        fixed = list(vars(module).get(_FROZEN, ()))
        if _stays_in_eval_mode(module):
            fixed += [key for key, _ in module.named_buffers(recurse=False)]
        for key in fixed:
            getattr(target.get_submodule(name), key).copy_(getattr(module, key))


def without_training_parts(model: nn.Module) -> nn.Module:
    """Return a copy whose training-only parameters are empty, or the model itself if it has none."""
    unused = training_only_ids(model)
    if not unused:
        return model
    empty = {id(one): nn.Parameter(one.new_empty(0), False) for one in _marked(model, _TRAINING_ONLY)}
    smaller = copy.deepcopy(model, empty)
    for module in smaller.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase) and _TRAINING_ONLY in vars(module):
            module._buffers.update(dict.fromkeys(module._buffers))
    return smaller
