"""A model with its masks, its fixed-point grids and the record of its removed units."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.attributes import Attributes, load_attributes, save_attributes
from tune_sr.compression.fixed_point.attention import expose_projections
from tune_sr.compression.fixed_point.deployment import deploy
from tune_sr.compression.fixed_point.quantized import Quantized

Masks = dict[str, Tensor]  # by parameter name, on the CPU; True keeps the weight
Cut = dict[str, list[int]]  # by layer name: the output units that one round removed
Grids = dict[str, Any]  # `layers` holds each `Quantized`, as it is stored; `double_inputs` is for `deploy`
Sizes = dict[str, int | tuple[int, ...]]

# Attributes of a model, which every copy of it keeps.
BUILD_SEED = "_tune_sr_build_seed"  # only a user's model has it
TRAINED_LOSS = "_tune_sr_trained_loss"  # the state of a user's loss that was trained with the model

# The attributes in which torch's layers repeat their parameters' shapes.
_SIZES = (
    *("in_features", "out_features", "in_channels", "out_channels", "groups", "num_features", "num_channels"),
    *("normalized_shape", "num_parameters", "embedding_dim", "embed_dim", "head_dim", "kdim", "vdim"),
    *("input_size", "hidden_size", "num_groups"),
)


@dataclass(frozen=True)
class ModelState:
    """A model's saved state. It holds only tensors and plain values, so it loads with weights_only=True."""

    model: dict[str, Any]  # the state dict
    masks: Masks = field(default_factory=dict)
    cuts: list[Cut] = field(default_factory=list)
    sizes: dict[str, Sizes] = field(default_factory=dict)  # of each module, if units were removed
    grids: Grids | None = None
    seed: int | None = None  # a user's model's build seed; another seed could draw other constants
    attributes: Attributes = field(default_factory=dict)  # what that model holds outside its state dict
    loss: dict[str, Any] | None = None  # see TRAINED_LOSS

    def weights_for(self, fresh: nn.Module) -> dict[str, Any]:
        return self.model


@dataclass(frozen=True)
class PartialState(ModelState):
    """A state that may lack some weights. Those keep the values that the model was built with."""

    def weights_for(self, fresh: nn.Module) -> dict[str, Any]:
        weights = fresh.state_dict()
        weights.update(self.model)
        return weights


@dataclass
class CompressedModel:
    model: nn.Module
    masks: Masks = field(default_factory=dict)
    cuts: list[Cut] = field(default_factory=list)  # one for each structured round so far
    grids: Grids | None = None  # if it is quantised; `model` holds the weights that training moves

    def deployed(self) -> nn.Module:
        """Return the model that is validated, given to users and exported: `model`, unless quantised."""
        if self.grids is None:
            return self.model
        return deploy(self.model, self._quantized(self.grids), double_inputs=self.grids["double_inputs"])

    def bops(self) -> float | None:
        """Return the bit operations for one event, or None if the model is not quantised."""
        return sum(layer.bops(self.model) for layer in self._quantized(self.grids)) if self.grids else None

    def _quantized(self, grids: Grids) -> list[Quantized]:
        expose_projections(self.model)
        device = next(self.model.parameters()).device
        return [Quantized.restored(layer, device) for layer in grids["layers"]]

    def state(self) -> ModelState:
        sizes = _all_sizes(self.model) if self.cuts else {}
        seed, loss = vars(self.model).get(BUILD_SEED), vars(self.model).get(TRAINED_LOSS)
        attributes = {} if seed is None else save_attributes(self.model)
        weights = self.model.state_dict()
        return ModelState(weights, self.masks, self.cuts, sizes, self.grids, seed, attributes, loss)

    @classmethod
    def restore(
        cls, fresh: nn.Module, state: ModelState, device: torch.device | None = None
    ) -> "CompressedModel":
        """Load the state into a newly built model, first shrinking it where units were removed.

        `device` is where the model will run. Saved tensors that its `forward` had created are put there.
        """
        for name, sizes in state.sizes.items():
            vars(fresh.get_submodule(name)).update(sizes)
        if state.cuts:
            for name, tensor in fresh.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor):
                    tensor.data = tensor.new_empty(state.model[name].shape)
        if state.seed is not None:
            _fit_buffers(fresh, state.model)
        fresh.load_state_dict(state.weights_for(fresh))
        load_attributes(fresh, state.attributes, device)
        if state.loss:
            vars(fresh)[TRAINED_LOSS] = state.loss
        return cls(fresh, state.masks, state.cuts, state.grids)


def _fit_buffers(fresh: nn.Module, weights: dict[str, Any]) -> None:
    """Make room for the buffers that training has filled in or resized."""
    for prefix, module in fresh.named_modules():
        for name, buffer in list(module._buffers.items()):
            saved = weights.get(f"{prefix}.{name}".lstrip("."))
            if isinstance(saved, Tensor) and (buffer is None or buffer.shape != saved.shape):
                module._buffers[name] = torch.empty_like(saved)


def _all_sizes(model: nn.Module) -> dict[str, Sizes]:
    return {name: sizes for name, module in model.named_modules() if (sizes := _sizes(module))}


def _sizes(module: nn.Module) -> Sizes:
    attributes = vars(module)
    return {key: attributes[key] for key in _SIZES if isinstance(attributes.get(key), int | tuple)}
