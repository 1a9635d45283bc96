"""A network with its masks and the record of its removed units, as checkpoints hold it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tune_sr.pruning.masks import Masks

# The attributes in which torch's layers repeat their parameters' shapes.
_SIZES = (
    *("in_features", "out_features", "in_channels", "out_channels", "groups", "num_features", "num_channels"),
    *("normalized_shape", "num_parameters", "embedding_dim", "embed_dim", "head_dim", "kdim", "vdim"),
    *("input_size", "hidden_size"),
)


@dataclass
class Network:
    model: nn.Module
    masks: Masks = field(default_factory=dict)
    cuts: list[dict[str, list[int]]] = field(default_factory=list)  # one for each structured round so far

    def state(self) -> dict[str, Any]:
        """Tensors and plain values only, so that it loads with weights_only=True."""
        sizes = {
            name: {key: vars(module)[key] for key in _SIZES if isinstance(vars(module).get(key), int | tuple)}
            for name, module in self.model.named_modules()
        }
        return {
            "model": self.model.state_dict(),
            "masks": self.masks,
            "cuts": self.cuts,
            "sizes": sizes if self.cuts else {},
        }

    @classmethod
    def restore(cls, fresh: nn.Module, state: dict[str, Any]) -> "Network":
        """Load into a newly built model, first shrinking it where units were removed."""
        for name, sizes in state["sizes"].items():
            vars(fresh.get_submodule(name)).update(sizes)
        if state["cuts"]:
            for name, tensor in fresh.state_dict(keep_vars=True).items():
                if isinstance(tensor, torch.Tensor):
                    tensor.data = tensor.new_empty(state["model"][name].shape)
        fresh.load_state_dict(state["model"])
        return cls(fresh, state["masks"], state["cuts"])
