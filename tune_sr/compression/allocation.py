"""Divide the kept weights or units among the layers, as `pruning.method` says."""

import torch
from torch import Tensor


def comparable(scores: Tensor, method: str) -> Tensor:
    """Rescale one layer's flat scores, so that a single threshold over all layers applies the method."""
    ordered, order = scores.double().sort(descending=True, stable=True)
    if method == "lamp":  # Lee et al., 2021: a square, over the sum of the squares that are no smaller
        ordered = ordered.square() / ordered.square().cumsum(0).clamp(min=1e-300)
    elif method == "layer":
        ordered = -(torch.arange(len(order), dtype=torch.float64) + 0.5) / len(order)
    ordered[:1] = torch.inf  # no layer is emptied
    return torch.empty_like(ordered).scatter_(0, order, ordered)
