"""How compression changes what a layer computes, and how a model's fast path keeps up with that.

A fast path computes a layer without calling it. So it takes each weight from `weight_of`, and is used only
if `can_bypass` allows it; one that can also call its layers asks `only_layers_are_changed`. Parameters stay
plain, and a state dict keeps its keys.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

_TRANSFORM = "_weight_transform"
_INPUT_TRANSFORM = "_input_transform"


class CompressionAware(nn.Module):
    """A model that takes part in its own compression."""

    def use_masks(self, masks: Mapping[str, Tensor]) -> None:
        """Take note of the masks. Training calls this whenever they have changed."""

    def sparse_weights(self) -> list[str]:
        """Return the names of the weights whose masked entries get no gradient in training."""
        return []

    def traceable(self) -> nn.Module:
        """Return a module that calls the same layers, in a way that structured pruning can follow."""
        return self

    def run_for_scales(self, images: Any) -> None:
        """Call the layers on the values that are to set their fixed-point scales, which padding must not."""
        self(images)

    def prepare_inputs_in_double(self) -> None:
        """Compute whatever comes ahead of the first layers in float64 from now on."""


class OutputHook:
    """A forward hook that only rescales what a whole model returns. It needs no layer to be called."""


@dataclass(eq=False)
class ForwardWithin:
    """A stand-in for a layer's `forward`, which runs it within a new context on each call."""

    forward: Callable[..., Any]
    context: Callable[[], AbstractContextManager[Any]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.context():
            return self.forward(*args, **kwargs)


def transform_weight(layer: nn.Module, transform: Callable[[Tensor], Tensor]) -> None:
    """Make the layer compute with `transform(weight)`, such as the weight rounded to a grid."""
    if _TRANSFORM not in vars(layer):
        layer.register_forward_pre_hook(_show_transformed)
        layer.register_forward_hook(_hide_transformed, always_call=True)
    vars(layer)[_TRANSFORM] = transform


def transform_input(layer: nn.Module, transform: Callable[[Tensor], Tensor]) -> None:
    """Make the layer read `transform(input)`."""
    if _INPUT_TRANSFORM not in vars(layer):
        layer.register_forward_pre_hook(_transformed_input)
    vars(layer)[_INPUT_TRANSFORM] = transform


def untransformed_copy(model: nn.Module) -> nn.Module:
    """Return a copy whose layers compute with their parameters and their inputs as they are."""
    own = [vars(module) for module in model.modules()]
    keys = (_TRANSFORM, _INPUT_TRANSFORM)
    left_out: dict[int, Any] = {id(one[key]): None for one in own for key in keys if key in one}
    wrapped = [one["forward"] for one in own if _is_wrapped_for_training(one)]
    left_out |= {id(forward.context): None for forward in wrapped}
    # The older weight_norm keeps a computed weight, with its graph, which could not be copied.
    left_out |= {
        id(value): value.detach() for one in own for value in one.values() if isinstance(value, Tensor)
    }
    plain = copy.deepcopy(model, left_out)
    for module in plain.modules():
        if _is_wrapped_for_training(vars(module)):
            vars(module)["forward"] = vars(module)["forward"].forward
        vars(module).pop(_TRANSFORM, None)
        vars(module).pop(_INPUT_TRANSFORM, None)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if hook in (_show_transformed, _hide_transformed, _transformed_input):
                    del hooks[key]
                    module._forward_hooks_always_called.pop(key, None)
    return plain


def _is_wrapped_for_training(attributes: Mapping[str, Any]) -> bool:
    return _TRANSFORM in attributes and isinstance(attributes.get("forward"), ForwardWithin)


def weight_of(layer: Any) -> Tensor:
    """Return the weight that the layer computes with."""
    transform = vars(layer).get(_TRANSFORM)
    return transform(layer.weight) if transform else layer.weight


def can_bypass(model: nn.Module) -> bool:
    """Return False if a hook, such as one that rounds activations, needs the layers to be called."""
    return _has_no_hooks_but(model, _show_transformed, _hide_transformed)


def only_layers_are_changed(model: nn.Module) -> bool:
    """Return whether a path that calls only the Linear and convolution layers would miss no hook."""
    return _has_no_hooks_but(model, _show_transformed, _hide_transformed, _transformed_input)


def _has_no_hooks_but(model: nn.Module, *ours: object) -> bool:
    tables = (table for one in model.modules() for table in (one._forward_pre_hooks, one._forward_hooks))
    return all(hook in ours or isinstance(hook, OutputHook) for table in tables for hook in table.values())


def _show_transformed(layer: nn.Module, inputs: object) -> None:
    vars(layer)["weight"] = weight_of(layer)  # An attribute is found before a parameter of that name.


def _hide_transformed(layer: nn.Module, inputs: object, output: object) -> None:
    vars(layer).pop("weight", None)


def _transformed_input(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (vars(layer)[_INPUT_TRANSFORM](inputs[0]), *inputs[1:])
