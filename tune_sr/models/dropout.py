"""Dropout that is several times quicker than torch's, which takes longer than a small network's layers.

A mask is a window into one fixed table of uniform numbers, and only the window's start is drawn.
"""

import functools

import torch
from torch import Tensor, nn

STARTS = 2**16


class WindowDropout(nn.Dropout):
    """Dropout on (events, channels)."""

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p):
            return values
        window = windows(values.numel(), values.device)[int(torch.randint(STARTS, ()))]
        factors = window.clone().ge_(self.p).div_(1 - self.p)
        return values * factors.view(values.shape[::-1]).t().to(values.dtype)


@functools.lru_cache(64)
def windows(size: int, device: torch.device) -> Tensor:
    """Return a view with one window for each start."""
    return _table((STARTS + size).bit_length(), device).unfold(0, size, 1)


@functools.cache
def _table(bits: int, device: torch.device) -> Tensor:
    return torch.rand(2**bits, generator=torch.Generator().manual_seed(0)).to(device)
