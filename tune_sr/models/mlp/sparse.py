"""Products with a masked weight matrix that touch only the weights which the mask keeps."""

import warnings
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
    def __init__(self, mask: Tensor) -> None:
        places = torch.arange(mask.numel()).view_as(mask)
        self.rows, self.transposed = _Rows(mask, places), _Rows(mask.t(), places.t())
        with warnings.catch_warnings(action="ignore"):  # torch calls its CSR tensors a beta.
            self.matrix = torch.sparse_csr_tensor(
                self.rows.offsets, self.rows.columns, torch.zeros(len(self.rows.columns)), mask.shape
            )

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
