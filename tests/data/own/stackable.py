"""Classifiers of 6×6 images, of which torch.func can stack the first."""

import random

import torch
from torch import nn


class Plain(nn.Module):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.register_buffer("mixing", torch.randn(36, 36) / 6)
        self.frozen = nn.Linear(36, 12).requires_grad_(False)
        layers = nn.Linear(12, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(dropout)
        self.net, self.scale = nn.Sequential(*layers, nn.Linear(8, 3)), nn.Parameter(torch.ones(()))

    def forward(self, images):
        return self.net(self.frozen(images.flatten(1) @ self.mixing)) * self.scale


class Branching(Plain):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)


class Counting(Plain):
    calls = 0

    def forward(self, images):
        self.calls += self.training
        return super().forward(images) * (1 + (self.calls > 20))


class Drawing(Plain):
    def forward(self, images):
        return super().forward(images + (self.training and random.random() < 1e-3))


class WithConstant(Plain):
    def __init__(self):
        super().__init__()
        self.shift = torch.randn(6)  # no buffer, and another for each trial

    def forward(self, images):
        return super().forward(images + self.shift)


class WithSpare(Plain):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)


def smoothed(logits, labels):
    """It is no mean over the events, so it depends on the batches."""
    return nn.functional.cross_entropy(logits, labels, label_smoothing=0.2) + logits.mean(0).square().sum()


class Annealed(nn.Module):
    calls = 0

    def forward(self, logits, labels):
        self.calls += 1
        return nn.functional.cross_entropy(logits / (1 + (self.calls > 20)), labels)
