"""The loss of the `shares` heads and its gradient in one pass, written out for ReLU in float32.

The matrices are small, so autograd's bookkeeping would take a fifth of each step. The tests compare the two.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tune_sr.models.losses import CellLoss


def _head(table: Tensor, parameters: Sequence[Tensor], loss: CellLoss) -> tuple[Tensor, list[Tensor]]:
    weights, biases = parameters[::2], parameters[1::2]
    features = weights[0].shape[1]
    inputs, known = [table[:, :features]], table[:, features:].t().contiguous()
    for weight, bias in zip(weights[:-1], biases, strict=False):
        inputs.append(torch.addmm(bias, inputs[-1], weight.t()).relu_())
    shares = torch.addmm(biases[-1][:, None], weights[-1], inputs[-1].t()).softmax(0)
    predicted = shares * known[:1]
    residual = predicted - known[1:]
    pulled = predicted.mul_(loss.grad(residual))
    grad = torch.addcmul(pulled, shares, pulled.sum(0), value=-1).t()  # It passes through the softmax.
    gradients: list[Tensor] = []
    for n in reversed(range(len(weights))):
        gradients[:0] = [grad.t() @ inputs[n], grad.sum(0)]
        if n:
            grad = grad @ weights[n]
            torch.ops.aten.threshold_backward.grad_input(grad, inputs[n], 0, grad_input=grad)
    return loss.of(residual).sum(), gradients


class SummedLoss(torch.autograd.Function):
    """Sum the heads' losses. `parameters` are the weight and the bias of each layer, head after head."""

    @staticmethod
    def forward(context: Any, tables: list[Tensor], loss: CellLoss, *parameters: Tensor) -> Tensor:
        each = len(parameters) // len(tables)
        found = [_head(table, parameters[n * each : (n + 1) * each], loss) for n, table in enumerate(tables)]
        context.gradients = [gradient for _, gradients in found for gradient in gradients]
        return torch.stack([total for total, _ in found]).sum()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * grads[0] for gradient in context.gradients)
