"""Remove units, and check that the smaller network computes what the larger does with them switched off.

A unit is switched off by zeroing the weights and biases that compute it. If it then gives a constant other
than zero, as after a sigmoid, the smaller network has that constant in the biases of the layers that read it.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.parts import use_branches
from tune_sr.compression.state import Masks
from tune_sr.compression.structured.layouts import by_channel
from tune_sr.compression.structured.units import Channels, ModelUnits
from tune_sr.compression.structured.wiring import TRAINING_STEP, run_on_copy, step_of
from tune_sr.data.loading.events import Images

_TOLERANCE = 1e-4  # of the largest output


class UnsoundCut(Exception):
    """A cut changes what the model computes. The message says how."""


def _affected(units: ModelUnits, removed: Tensor) -> Iterator[tuple[Channels, Tensor]]:
    """Yield each side of a layer that loses channels, with a flag for each channel that is removed."""
    return ((one, removed[one.units]) for one in units.channels if removed[one.units].any())


def _without(tensor: Tensor, channels: Channels, gone: Tensor, axis: int) -> Tensor:
    kept = channels.side.places(~gone, tensor, axis)
    return tensor.index_select(axis, kept.nonzero()[:, 0])


@torch.no_grad()
def remove(model: nn.Module, units: ModelUnits, removed: Tensor) -> None:
    """Remove units from the model in place. `removed` has a flag for each unit."""
    for channels, gone in _affected(units, removed):
        layer, side = model.get_submodule(channels.layer), channels.side
        for name, axis in side.tensors:
            tensor = getattr(layer, name)
            tensor.data, tensor.grad = _without(tensor.data, channels, gone, axis), None
        left, stated = int((~gone).sum()), getattr(layer, side.attribute)
        setattr(layer, side.attribute, (left, *stated[1:]) if isinstance(stated, tuple) else left)
        layout = units.layers[channels.layer]
        if layout.blocks_attribute:
            setattr(layer, layout.blocks_attribute, layout.blocks * left // side.width)


def cut_masks(masks: Masks, units: ModelUnits, removed: Tensor) -> Masks:
    masks = dict(masks)
    for channels, gone in _affected(units, removed):
        for name, axis in channels.tensors():
            if name in masks:
                masks[name] = _without(masks[name], channels, gone, axis)
    return masks


def checked_cut(model: nn.Module, units: ModelUnits, removed: Tensor, events: Images) -> nn.Module:
    """Return a smaller copy in eval mode. Raise UnsoundCut if it gives wrong outputs on these events."""
    larger, smaller = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
    _switch_off(larger, units, removed)
    _fold_constants(larger, smaller, units, removed, events)
    remove(smaller, units, removed)
    for training in (False, True):
        _compare(larger, smaller, events, training)
    if (error := _step_error(smaller)) and not _step_error(larger):
        raise UnsoundCut(f"without some of its units the training step raises {_described(error)}")
    return smaller.eval()


@torch.no_grad()
def _switch_off(model: nn.Module, units: ModelUnits, removed: Tensor) -> None:
    for channels, gone in _affected(units, removed):
        for name, axis in channels.side.tensors:
            if channels.is_output and name != "running_var":
                tensor = getattr(model.get_submodule(channels.layer), name)
                tensor.movedim(axis, 0)[channels.side.places(gone, tensor, axis)] = 0


def _fold_constants(
    larger: nn.Module, target: nn.Module, units: ModelUnits, removed: Tensor, events: Images
) -> None:
    constants: dict[str, Tensor] = {}

    def note(channels: Channels, gone: Tensor, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].numel():
            constants[channels.layer] = by_channel(inputs[0], channels.side, channels.side.axis)[:, 0] * gone

    readers = [pair for pair in _affected(units, removed) if not pair[0].is_output]
    with ExitStack() as hooks:
        for channels, gone in readers:
            layer = larger.get_submodule(channels.layer)
            hooks.enter_context(layer.register_forward_pre_hook(partial(note, channels, gone)))
        for training in (True, False):
            with suppress(Exception):  # the comparison runs it again, and reports what matters
                run_on_copy(use_branches(larger, training=training), events)
    for channels, _ in readers:
        layer = target.get_submodule(channels.layer)
        if channels.layer not in constants or units.layers[channels.layer].blocks:
            continue
        for name, axis in channels.side.tensors:
            weight, bias = getattr(layer, name), getattr(layer, name.replace("weight", "bias"), None)
            if isinstance(bias, Tensor):
                sums = weight.detach().movedim(axis, 1).reshape(len(bias), channels.side.width, -1).sum(2)
                bias.data += sums @ constants[channels.layer].to(sums)


def _compare(larger: nn.Module, smaller: nn.Module, events: Images, training: bool) -> None:
    larger, smaller = use_branches(larger, training=training), use_branches(smaller, training=training)
    mode = " in training" if training else ""
    try:
        wanted = run_on_copy(larger, events)
    except Exception as error:
        if training:  # the model may need inputs that only its training step provides
            return
        raise UnsoundCut(f"with some of its units at zero the model raises {_described(error)}") from None
    try:
        found = run_on_copy(smaller, events)
    except Exception as error:
        raise UnsoundCut(f"without some of its units the model raises{mode} {_described(error)}") from None
    if [output.shape for output in found] != [output.shape for output in wanted]:
        raise UnsoundCut(f"without some of its units the output{mode} has another shape")
    if training and not _agree(wanted, run_on_copy(larger, events, seed=1)):
        return  # the model draws random numbers, which differ once their shape does
    if not _agree(wanted, found):
        raise UnsoundCut(
            f"without some of its units the model computes{mode} other than with them switched off"
        )


def _step_error(model: nn.Module) -> Exception | None:
    """Run a user's training step on a copy. Its loss is not compared, since it may penalise the weights."""
    if TRAINING_STEP not in vars(model):
        return None
    try:
        step_of(use_branches(copy.deepcopy(model), training=True))()
    except Exception as error:
        return error
    return None


def _agree(wanted: list[Tensor], found: list[Tensor]) -> bool:
    for reference, output in zip(wanted, found, strict=True):
        finite = reference[reference.isfinite()].double().abs()
        if reference.numel() and not finite.numel():
            return False
        allowed = _TOLERANCE * float(finite.max()) if finite.numel() else 0.0
        if not torch.allclose(output.double(), reference.double(), rtol=0, atol=allowed, equal_nan=True):
            return False
    return True


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
