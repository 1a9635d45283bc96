"""Models and losses that a plain training loop gets wrong. The models take 6×6 images."""

import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

STEPS = [0]
STRAY = nn.Parameter(torch.zeros(()))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(36, 16), nn.Linear(16, 3)

    def features(self, x):
        return x

    def forward(self, images):
        return self.head(self.hidden(self.features(images.flatten(1))).relu())


class Mixer:
    def __init__(self, generator):
        self.signs = generator.choice([-1.0, 1.0], 36).astype("f4")


class Loose(Base):
    """Most of its constants come from a generator that no seed reaches."""

    def __init__(self):
        super().__init__()
        generator = np.random.default_rng()

        def drawn(*shape):
            return torch.tensor(generator.normal(size=shape), dtype=torch.float32)

        self.projection, self.nested = drawn(36, 36) / 6, {"a": [drawn(36), torch.tanh]}
        self.register_buffer("shift", drawn(36), persistent=False)
        self.order, self.mixer = generator.permutation(36).tolist(), Mixer(generator)
        self.options = SimpleNamespace(gain=generator.uniform(1, 2), offset=np.float32(generator.normal()))
        self.unregistered = [nn.Linear(36, 36)]
        shuffled = random.sample(range(36), 36)
        self.shuffle = lambda x: x[:, shuffled]

    def features(self, x):
        x = self.shuffle(x[:, self.order] * torch.from_numpy(self.mixer.signs)) @ self.projection + self.shift
        x = self.nested["a"][1](x + self.nested["a"][0]) * self.options.gain + float(self.options.offset)
        return x + self.unregistered[0](x)


class Changing(Base):
    def __init__(self):
        super().__init__()
        self.steps, self.phase, self.recent, self.first = 0, "warm", deque(maxlen=3), None
        self.register_buffer("mean", None)

    def features(self, x):
        if self.training:
            self.steps += 1
            self.phase = "warm" if self.steps < 4 else "hot"
            self.recent.append(float(x.std()))
            self.mean = x.mean(0)
            self.first = x[0].clone() if self.first is None else self.first
        if not self.steps:
            return x
        return (x - self.mean + self.first) / np.mean(self.recent) * (self.steps / 10 + (self.phase == "hot"))


class Global(Base):
    def features(self, x):
        STEPS[0] += self.training
        return x * (1 + STEPS[0])


class Unsteady(Base):
    def __init__(self, how):
        super().__init__()
        self.how, self.generator, self.calls = how, np.random.default_rng(0), 0
        self.scale, self.norm = nn.Parameter(torch.zeros(())), nn.BatchNorm1d(36, track_running_stats=False)

    def features(self, x):
        self.calls += 1
        return {
            "dropout": lambda: functional.dropout(x, 0.1),
            "numpy": lambda: x + 0.01 * np.random.normal(),
            "now and then": lambda: x.flip(1) if random.random() < 0.1 else x,
            "own generator": lambda: x + self.generator.normal(),
            "behind a zero": lambda: x + self.scale * torch.randn_like(x),
            "counter": lambda: x * self.calls,
            "batch statistics": lambda: self.norm(x),
            "batch maximum": lambda: x / x.max(),
            "place in the batch": lambda: x + torch.arange(len(x))[:, None],
            "unused draw": lambda: x + self.training * torch.randn_like(x),
        }[self.how]()


class Frozen(nn.Module):
    def __init__(self, gradient=False, evaluates=True):
        super().__init__()
        layers = nn.Flatten(), nn.Linear(36, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)
        self.trunk = nn.Sequential(*layers).requires_grad_(gradient).train(not evaluates)
        self.top = nn.Sequential(nn.Linear(16, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 3))

    def forward(self, images):
        return self.top(self.trunk(images))


class FixedScale(Base):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(36).requires_grad_(False)

    def features(self, x):
        return self.norm(x)


class Taught(Base):
    def __init__(self, asserts=False):
        super().__init__()
        self.asserts, self.auxiliary = asserts, nn.Linear(16, 3)
        self.teacher = nn.Sequential(nn.Linear(36, 400), nn.BatchNorm1d(400), nn.Linear(400, 3))
        self.teacher.requires_grad_(False)

    def forward(self, images):
        x = images.flatten(1).to(self.teacher[0].weight.device)
        assert not self.asserts or x.isfinite().all()
        hidden = self.hidden(x).relu()
        logits = self.head(hidden)
        return logits + 0.1 * (self.teacher(x) + self.auxiliary(hidden)) if self.training else logits


class Experts(Base):
    """No made-up event reaches its second expert in eval mode."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(36, 36)

    def features(self, x):
        chosen = (x[:, 0] - 0.123456).abs() < 1e-6
        if self.training:
            chosen |= torch.rand(len(x)) < 0.9
        return torch.where(chosen[:, None], self.rare(x), x) if chosen.any() else x


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.reduction = nn.Parameter(torch.zeros(())), "mean"

    def forward(self, logits, labels):
        return functional.cross_entropy(logits, labels, reduction=self.reduction) + (self.offset - 3) ** 2


def stray_loss(logits, labels):
    return functional.cross_entropy(logits, labels) + (STRAY - 1) ** 2


def noisy_loss(logits, labels):
    return functional.cross_entropy(logits + torch.randn_like(logits), labels) + torch.zeros(
        (), requires_grad=True
    )


def plain_loss(logits, labels):
    return functional.cross_entropy(logits, labels)


def share_right(logits, labels):
    return (logits.argmax(1) == labels).float().mean()
