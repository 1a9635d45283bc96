"""The loss of the `shares` heads and its gradient in one pass, written out for ReLU in float32.

The matrices are small, so autograd's bookkeeping would take a fifth of each step. The tests compare the two.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tune_sr.models.losses import CellLoss
from tune_sr.models.shares.energies import correction_step, divided
from tune_sr.models.shares.head import SharesHead
from tune_sr.models.shares.penalty import EnergyPenalty


class _HeadPass:
    """One head's forward pass, with what its backward pass needs."""

    def __init__(self, table: Tensor, parameters: Sequence[Tensor], head: SharesHead) -> None:
        self._weights, biases, self._calibration = parameters[::2], parameters[1::2], head.calibration
        features = self._weights[0].shape[1]
        self._inputs, known = [table[:, :features]], table[:, features:].t().contiguous()
        for weight, bias in zip(self._weights[:-1], biases, strict=False):
            self._inputs.append(torch.addmm(bias, self._inputs[-1], weight.t()).relu_())
        outputs = torch.addmm(biases[-1][:, None], self._weights[-1], self._inputs[-1].t())
        outputs = head.without_absent(outputs, self._inputs[0], dim=0)
        self._shares, self._energies = divided(outputs, known[:1], head.calibration, dim=0)
        self._predicted = self._energies if self._shares is None else self._shares * self._energies
        self.residual, self._measured = self._predicted - known[1:], known[:1]

    def gradients(self, loss: CellLoss, of_penalty: Tensor | None) -> list[Tensor]:
        """Return the parameters' gradients. `of_penalty` is the penalty's gradient by each row's energy."""
        shares, grad, of_outputs = self._shares, loss.grad(self.residual), []
        if shares is not None:
            pulled = self._predicted.mul_(grad)  # This passes the gradient through the softmax.
            of_outputs.append(torch.addcmul(pulled, shares, pulled.sum(0), value=-1))
        if self._calibration.is_estimated:
            of_energies = grad if shares is None else (shares * grad).sum(0, keepdim=True)
            of_energies = of_energies if of_penalty is None else of_energies + of_penalty
            step = correction_step(self._measured.abs(), self._calibration)
            of_outputs.append(of_energies * step * self._energies.sign())
        grad = (torch.cat(of_outputs) if of_outputs[1:] else of_outputs[0]).t()
        gradients: list[Tensor] = []
        for n in reversed(range(len(self._weights))):
            gradients[:0] = [grad.t() @ self._inputs[n], grad.sum(0)]
            if n:
                grad = grad @ self._weights[n]
                torch.ops.aten.threshold_backward.grad_input(grad, self._inputs[n], 0, grad_input=grad)
        return gradients


class SummedLoss(torch.autograd.Function):
    """Sum the heads' losses and the penalty. The last of the tables holds the fixed residuals.

    `parameters` are the weight and the bias of each layer, head after head.
    """

    @staticmethod
    def forward(
        context: Any,
        tables: list[Tensor],
        heads: list[SharesHead],
        loss: CellLoss,
        penalty: EnergyPenalty | None,
        *parameters: Tensor,
    ) -> Tensor:
        each = len(parameters) // len(heads)
        passes = [
            _HeadPass(tables[n], parameters[n * each : (n + 1) * each], head) for n, head in enumerate(heads)
        ]
        total = torch.stack([loss.of(one.residual).sum() for one in passes]).sum()
        of_penalty: Sequence[Tensor | None] = [None] * len(passes)
        if penalty:
            errors = penalty.errors([*(one.residual for one in passes), tables[-1].t()])
            total, of_penalty = total + penalty.of(*errors), penalty.gradients(*errors)
        by_head = [one.gradients(loss, grad) for one, grad in zip(passes, of_penalty, strict=True)]
        context.gradients = [gradient for gradients in by_head for gradient in gradients]
        return total

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(gradient * grads[0] for gradient in context.gradients)
