"""The trainable parameters of several models of one shape, held as the rows of one matrix."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn


class StackedWeights:
    """Each model's parameters become views of its row, so the models stay usable by themselves."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        rows = [
            {name: one for name, one in model.named_parameters() if one.requires_grad} for model in models
        ]
        self.shapes = {name: parameter.shape for name, parameter in rows[0].items()}
        self.values = torch.stack([self.joined(row.values()) for row in rows])
        self.grads = torch.zeros_like(self.values)
        for name, part in self.parts(self.values).items():
            for row, own in zip(rows, part, strict=True):
                row[name].data = own
        self._models = models

    @cached_property
    def constants(self) -> dict[str, Tensor]:
        """Stack the buffers and the frozen parameters, and make each model's own a view of its part."""
        rows = [dict(model.named_buffers()) | dict(model.named_parameters()) for model in self._models]
        stacked = {}
        for name, tensor in rows[0].items():
            if not tensor.requires_grad:
                stacked[name] = torch.stack([row[name] for row in rows])
                for row, own in zip(rows, stacked[name], strict=True):
                    row[name].data = own
        return stacked

    @staticmethod
    def joined(tensors: Iterable[Tensor]) -> Tensor:
        """Return one model's row, from a tensor for each parameter."""
        return torch.cat([tensor.detach().flatten() for tensor in tensors])

    def parts(self, flat: Tensor) -> dict[str, Tensor]:
        """Return views of one row or of all rows by parameter name, each in its parameter's shape."""
        pieces = flat.split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            name: piece.view(*flat.shape[:-1], *shape) if shape else piece[..., 0]
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }

    def row(self, given: Mapping[str, Tensor | float], otherwise: float) -> Tensor:
        """Return a row with the given values for some parameters."""
        row = torch.full_like(self.values[0], otherwise)
        for name, part in self.parts(row).items():
            if name in given:
                part[...] = given[name]
        return row
