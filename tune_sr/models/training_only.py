"""Find the parameters that a user's model does not use in eval mode, such as a teacher's."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tune_sr.compression.attributes import save_attributes
from tune_sr.compression.layers import untransformed_copy
from tune_sr.compression.parts import use_branches
from tune_sr.compression.structured.wiring import run_on_copy
from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import Images, each
from tune_sr.support.generators import random_state, seeded
from tune_sr.support.nested import map_tensors, tensors_in

# The functions through which a tensor's values can decide which layers run.
_DECIDING = {"__bool__", "__int__", "__index__", "__float__", "__contains__", "__array__", "item", "tolist"}
_DECIDING |= {"numpy", "equal", "allclose", "is_nonzero", "nonzero", "argwhere", "unique", "masked_select"}
_PROBES, _PROBED_EVENTS = 8, 16


class _Uses(TorchFunctionMode):
    """Records which tensors are read, and whether any tensor's values affect Python's control flow."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()
        self.branches = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        given = list(tensors_in((args, kwargs)))
        if name != "__get__" or isinstance(output, Tensor):  # asking for a shape or a device reads no values
            self.read.update(map(id, given))
        selects = name == "__getitem__" and any(one.dtype == torch.bool for one in given[1:])
        self.branches |= name in _DECIDING or selects or (name == "where" and len(args) == 1)
        return output


def used_parameters(model: nn.Module, inputs: Images, *, training: bool = False) -> tuple[set[str], bool]:
    """Run the model. Return the names of the parameters that it read, and whether it branched on values."""
    with _Uses() as uses:
        run_on_copy(use_branches(model, training=training), inputs)
    scripted = [one for one in model.modules() if isinstance(one, torch.jit.ScriptModule)]  # not traceable
    read = uses.read | {id(value) for one in scripted for value in one.parameters()}
    return {name for name, value in model.named_parameters() if id(value) in read}, uses.branches


def training_only(model: nn.Module, example: Callable[[int], Images]) -> set[str]:
    """Return the names of the parameters that only training uses, and of those in layers that never run.

    `example(n)` makes a batch of n events. If the data choose the layers, as in a mixture of experts, a layer
    that no example reaches may serve other events. So it is returned only if it runs in training mode.
    """
    probe = untransformed_copy(model)
    used, branches = used_parameters(probe, example(2))
    unused = {name for name, _ in probe.named_parameters()} - used
    if not (unused and used):
        return set()
    numbers = _numbers(probe)
    in_training, _ = used_parameters(probe, example(2), training=True)
    if not branches and _numbers(probe) == numbers:  # a count of the steps may switch a layer on later
        running = {name.rsplit(".", depth)[0] for name in used for depth in range(1, name.count(".") + 1)}
        return {
            name for name in unused if name in in_training or name.rpartition(".")[0] not in ("", *running)
        }
    if branches and _draws_in_training(probe, example(2)):  # noise may have chosen another expert
        in_training &= {name for name, value in probe.named_parameters() if not value.requires_grad}
    unused &= in_training
    for seed in range(_PROBES if branches and unused else 0):
        with seeded(seed):
            inputs = each(example(_PROBED_EVENTS), _scattered)
        with suppress(Exception):  # the model may reject made-up inputs
            unused -= used_parameters(probe, inputs)[0]
    return unused


def _numbers(model: nn.Module) -> object:
    """Return the model's attributes, with its tensors left out."""
    return map_tensors(save_attributes(model), lambda tensor: None)


@torch.no_grad()
def _draws_in_training(model: nn.Module, inputs: Images) -> bool:
    with seeded(0):
        before = random_state()
        call(use_branches(model, training=True), inputs)
        return random_state() != before


def _scattered(ones: Tensor) -> Tensor:
    """Return random inputs of this shape: of many magnitudes, of one or both signs, and with some zeros."""
    if not ones.is_floating_point():
        return ones
    values = (torch.randn_like(ones) + 2 * torch.randn(())) * 10 ** (5 * torch.rand(()) - 2)
    return values * (torch.rand_like(ones) > torch.rand(()))
