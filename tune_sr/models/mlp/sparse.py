"""Products with a masked weight matrix that touch only the weights which the mask keeps."""

import warnings
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

WORTH_IT = 0.2  # If more of the weights are kept, the dense product is about as quick on a CPU.


class _Rows:
    """A mask's kept entries, row by row. `places` are their positions in the flat weight."""

    def __init__(self, mask: Tensor, places: Tensor) -> None:
        self.columns, self.places = mask.nonzero()[:, 1].contiguous(), places[mask]
        self.offsets = nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))

    def times(self, weight: Tensor, values: Tensor) -> Tensor:
        """Return `weight @ values` as an embedding bag, which is twice as quick as a CSR product."""
        kept = weight.flatten().index_select(0, self.places)
        return nn.functional.embedding_bag(
            self.columns, values, self.offsets, mode="sum", per_sample_weights=kept, include_last_offset=True
        )


class Pattern:
    """A mask's forms for sparse products. They are made when first needed, which in a stack is never."""

    def __init__(self, mask: Tensor) -> None:
        self._mask, self._places = mask, torch.arange(mask.numel()).view_as(mask)

    @cached_property
    def rows(self) -> _Rows:
        return _Rows(self._mask, self._places)

    @cached_property
    def transposed(self) -> _Rows:
        return _Rows(self._mask.t(), self._places.t())

    @cached_property
    def matrix(self) -> Tensor:
        offsets, columns = self.rows.offsets, self.rows.columns
        with warnings.catch_warnings(action="ignore"):  # torch calls its CSR tensors a beta.
            return torch.sparse_csr_tensor(offsets, columns, torch.zeros(len(columns)), self._mask.shape)

    def __deepcopy__(self, memo: object) -> "Pattern":
        return self  # It never changes, and torch cannot copy a CSR tensor.


class SparseProduct(torch.autograd.Function):
    """Compute `weight @ values` for values of (inputs, events). A masked weight's gradient is zero."""

    @staticmethod
    def forward(context: Any, weight: Tensor, values: Tensor, pattern: Pattern) -> Tensor:
        context.save_for_backward(weight, values)
        context.pattern = pattern
        return pattern.rows.times(weight.detach(), values.detach())

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        weight, values = (tensor.detach() for tensor in context.saved_tensors)
        grad, pattern = grads[0].contiguous(), context.pattern
        kept = torch.sparse.sampled_addmm(pattern.matrix, grad, values.t(), beta=0).values()
        gradient = weight.new_zeros(weight.numel()).scatter_(0, pattern.rows.places, kept).view_as(weight)
        of_values = pattern.transposed.times(weight, grad) if context.needs_input_grad[1] else None
        return gradient, of_values, None
