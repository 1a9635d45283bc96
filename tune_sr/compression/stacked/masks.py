"""Masks and gradual pruning in a stack."""

from collections.abc import Sequence

import torch

from tune_sr.compression.layers import CompressionAware
from tune_sr.compression.masks import Masking
from tune_sr.compression.method import Progress
from tune_sr.compression.stacked.method import StackedMethod
from tune_sr.compression.stacked.weights import StackedWeights
from tune_sr.compression.state import Masks


class StackedMasking(StackedMethod[Masking]):
    def __init__(self, methods: Sequence[Masking], weights: StackedWeights) -> None:
        super().__init__(methods, weights)
        self._factors, self._grad_factors = torch.ones_like(weights.values), torch.ones_like(weights.values)
        self._known: list[Masks | None] = [None] * len(methods)
        self._has_sparse_layers = False

    def before_step(self, progress: Progress) -> None:
        for row, method in enumerate(self.methods):
            method.before_step(progress)
            if method.compressed.masks is not self._known[row]:
                self._take_masks(row)

    def _take_masks(self, row: int) -> None:
        model, masks = self.methods[row].compressed.model, self.methods[row].compressed.masks
        self._known[row], self._factors[row] = masks, self.weights.row(masks, 1)
        sparse = model.sparse_weights() if isinstance(model, CompressionAware) else []
        self._grad_factors[row] = self.weights.row({name: masks[name] for name in sparse}, 1)
        self._has_sparse_layers |= bool(sparse)

    def after_backward(self) -> None:
        """Zero the gradients that a trial alone would not compute, since regrown weights inherit moments."""
        if self._has_sparse_layers:
            self.weights.grads.mul_(self._grad_factors)

    def before_clipping(self) -> None:
        self.weights.grads.mul_(self._factors)

    def after_step(self, progress: Progress) -> None:
        self.weights.values.mul_(self._factors)
