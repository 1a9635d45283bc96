"""Prepare the numbers of `data.conditions` for a super-resolution network."""

import torch
from torch import Tensor

from tune_sr.data.layout import Layout
from tune_sr.data.loading.events import Images, flatten
from tune_sr.data.statistics.conditions import SCALE_KEYS
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.layers import Preparation


def cells_and_conditions(inputs: Images, layout: Layout) -> tuple[Tensor, Tensor | None]:
    """Return a batch's coarse images as (events, cells), and its conditions as (events, numbers) if any."""
    if not layout.conditions:
        return flatten(inputs).float(), None
    branches = list(inputs.unbind(1)) if isinstance(inputs, Tensor) else inputs
    return flatten(branches[: -layout.conditions]).float(), flatten(branches[-layout.conditions :]).float()


class ScaledConditions(Preparation):
    """Maps each condition's range in the training events to 0 to 1. A value beyond it counts as its end."""

    origin: Tensor
    size: Tensor
    low: Tensor
    span: Tensor

    def __init__(self, summary: DataSummary) -> None:
        super().__init__()
        for name, key in zip(("origin", "size", "low", "span"), SCALE_KEYS, strict=True):
            self.register_buffer(name, torch.tensor(summary.fitted.get(key, [])), persistent=False)
        self.count = len(self.origin)

    def forward(self, conditions: Tensor) -> Tensor:
        scaled = (conditions.to(self.dtype) - self.origin) / self.size
        compressed = scaled.abs().log1p() * scaled.sign()
        return ((compressed - self.low) / self.span).clamp(0, 1)
