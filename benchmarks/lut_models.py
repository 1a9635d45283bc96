"""Users' models for luts.py, on lists that come as (events, branches, particles)."""

import torch
from torch import nn


def _compressed(lists):
    return lists.sign() * torch.log1p(lists.abs() / 20)


class Pooled(nn.Module):
    def __init__(self, pooling: str):
        super().__init__()
        self.pooling, self.each, self.head = pooling, nn.Linear(4, 6), nn.Linear(6, 5)

    def forward(self, lists):
        values, mask = self.each(_compressed(lists.mT)).relu(), lists.mT[..., :1] > 0
        if self.pooling == "mean":
            return self.head((values * mask).sum(1) / mask.sum(1).clamp(min=1))
        return self.head((values * mask).amax(1))


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv1d(4, 3, 2), nn.ReLU(), nn.MaxPool1d(3), nn.Flatten(), nn.Linear(3, 5)
        self.layers = nn.Sequential(*layers)

    def forward(self, lists):
        return self.layers(lists / 64)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(16, 8), nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, lists):
        values = self.first(lists.flatten(1) / 100).relu()
        return self.last(values + self.second(values).relu())
