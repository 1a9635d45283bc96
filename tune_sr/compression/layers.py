"""How compression changes what a layer computes, and how a model's fast path keeps up with that.

A fast path computes a layer without calling it. So it takes each weight from `weight_of`, and is used only
if `can_bypass` allows it. Parameters stay plain, and a state dict keeps its keys.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

_TRANSFORM = "_weight_transform"


class CompressionAware(nn.Module):
    """A model that takes part in its own compression."""

    def use_masks(self, masks: Mapping[str, Tensor]) -> None:
        """Called in training, whenever the masks have changed."""

    def traceable(self) -> nn.Module:
        """A module that calls the same layers, in a way that structured pruning can follow."""
        return self


class OutputHook:
    """A forward hook that only rescales what a whole model returns. It needs no layer to be called."""


def transform_weight(layer: nn.Module, transform: Callable[[Tensor], Tensor]) -> None:
    """From now on the layer computes with `transform(weight)`, such as the weight rounded to a grid."""
    if _TRANSFORM not in vars(layer):
        layer.register_forward_pre_hook(_show_transformed)
        layer.register_forward_hook(_hide_transformed, always_call=True)
    vars(layer)[_TRANSFORM] = transform


def weight_of(layer: Any) -> Tensor:
    """The weight that the layer computes with."""
    transform = vars(layer).get(_TRANSFORM)
    return transform(layer.weight) if transform else layer.weight


def can_bypass(model: nn.Module) -> bool:
    """False if a hook, such as one that rounds activations, needs the layers to be called."""
    ours = (_show_transformed, _hide_transformed)
    for module in model.modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if any(hook not in ours and not isinstance(hook, OutputHook) for hook in hooks):
            return False
    return True


def is_plain(model: nn.Module) -> bool:
    """Whether every layer computes with its parameters as they are."""
    return can_bypass(model) and not any(_TRANSFORM in vars(module) for module in model.modules())


def _show_transformed(layer: nn.Module, inputs: object) -> None:
    vars(layer)["weight"] = weight_of(layer)  # an attribute is found before a parameter of the same name


def _hide_transformed(layer: nn.Module, inputs: object, output: object) -> None:
    vars(layer).pop("weight", None)
