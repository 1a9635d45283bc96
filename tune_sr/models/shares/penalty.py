"""The term that training adds to the loss so that `shares` estimates energies without a bias.

An absolute error is least at each fine cell's median, and those medians sum to too little energy. Early in
training, when the shares are still wrong, it is even least at zero, from where a layer never recovers.
So the errors of each hit's energy and of each event's total energy count too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tune_sr.models.losses import CellLoss


@dataclass(frozen=True)
class EnergyPenalty:
    """The penalty for a batch of tables, of which the last holds the fixed residuals."""

    weight: float
    loss: CellLoss
    owners: list[Tensor]  # They hold the event of each row in each table.
    events: int

    def errors(self, residuals: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the errors of the hits' energies and of the events', from tables of (fine cells, rows)."""
        rows = torch.cat([residual.sum(0) for residual in residuals])
        of_events = rows.new_zeros(self.events).index_add(0, torch.cat(self.owners), rows)
        return rows[: len(rows) - len(self.owners[-1])], of_events

    def of(self, of_hits: Tensor, of_events: Tensor) -> Tensor:
        return self.weight * (self.loss.of(of_hits).sum() + self.loss.of(of_events).sum())

    def gradients(self, of_hits: Tensor, of_events: Tensor) -> Sequence[Tensor]:
        """Return the penalty's gradient by each hit's energy, head by head."""
        by_total = self.loss.grad(of_events).index_select(0, torch.cat(self.owners[:-1]))
        grad = self.weight * (self.loss.grad(of_hits) + by_total)
        return grad.split([len(owners) for owners in self.owners[:-1]])
