"""Pieces that the built-in networks share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.statistics.scaling import fit_scale
from tune_sr.data.statistics.summary import DataSummary


def activation(name: str) -> nn.Module:
    return nn.ReLU(inplace=True) if name == "relu" else nn.SiLU()


def perceptron(
    widths: Sequence[int], kind: str, dropout: float = 0.0, dropout_kind: type[nn.Dropout] = nn.Dropout
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths[:-1]):
        layers += [nn.Linear(fan_in, fan_out), activation(kind), dropout_kind(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


def root(values: Tensor) -> Tensor:
    """The square root. At an exact zero torch's is several times slower, and its gradient is infinite."""
    return (values + 1e-24).sqrt()


class Preparation(nn.Module):
    """The base class of the input preprocessing that comes before a built-in network's first layer."""

    dtype = torch.float32  # the type that it computes in


class Standardise(Preparation):
    """Compresses the cells' range, then scales them to mean 0 and variance 1 on the training events."""

    def __init__(self, transform: str, summary: DataSummary) -> None:
        super().__init__()
        self.transform, self.signed, self.scale = transform, summary.signed, math.exp(summary.log_mean)
        self.mean, self.spread = summary.moments[transform]

    def forward(self, cells: Tensor) -> Tensor:
        return (self._compressed(cells.to(self.dtype)) - self.mean).mul_(1 / self.spread)

    def _compressed(self, cells: Tensor) -> Tensor:
        if self.transform == "linear":
            return cells
        size = cells.abs()
        size = root(size) if self.transform == "sqrt" else torch.log1p(size * (1 / self.scale))
        return size * cells.sign() if self.signed else size


class ClampedStandardise(Standardise):
    """Standardises all cells by one `Scale`, which is robust against missing-value markers and offsets."""

    def __init__(self, transform: str, summary: DataSummary) -> None:
        super().__init__(transform, summary)
        fitted = summary.scales[transform]
        self.signed, self.scale = fitted.signed, fitted.size
        self.mean, self.spread = fitted.mean, fitted.spread
        self.origin, self.low, self.high = fitted.origin, fitted.low, fitted.high

    def _compressed(self, cells: Tensor) -> Tensor:
        return super()._compressed(cells - self.origin if self.origin else cells).clamp(self.low, self.high)


class StandardiseEach(Preparation):
    """Compresses and standardises each input by its own size, mean and spread."""

    inverse_size: Tensor
    mean: Tensor
    inverse_spread: Tensor

    def __init__(self, transform: str, inputs: int) -> None:
        super().__init__()
        self.transform = transform
        self.register_buffer("inverse_size", torch.ones(inputs))
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("inverse_spread", torch.ones(inputs))

    @property
    def is_fitted(self) -> bool:
        return bool(self.mean.any() or (self.inverse_spread != 1).any())

    def fit(self, cells: Tensor) -> None:
        """Fit each column of (events, inputs). Its size is the geometric mean of its nonzero values."""
        nonzero = cells != 0
        logs = cells.double().abs().log().where(nonzero, 0)
        self.inverse_size.copy_((-logs.sum(0) / nonzero.sum(0).clamp(min=1)).exp().clamp(1e-30, 1e30))
        values = self._compressed(cells.float()).double()
        spread = values.std(0, correction=0)
        self.mean.copy_(values.mean(0))
        self.inverse_spread.copy_(1 / spread.where(spread > 1e-6 * self.mean.abs(), 1))

    def _compressed(self, cells: Tensor) -> Tensor:
        if self.transform == "linear":
            return cells
        size = cells.abs() * self.inverse_size
        return (root(size) if self.transform == "sqrt" else torch.log1p(size)) * cells.sign()

    def forward(self, cells: Tensor) -> Tensor:
        return (self._compressed(cells.to(self.dtype)) - self.mean) * self.inverse_spread


class ClampedStandardiseEach(StandardiseEach):
    """Standardises each input by its own `Scale`, which is robust against markers and offsets.

    An input is clamped to `middle` ± `reach` by way of the range ±1, since the exports to C and to firmware
    take one pair of bounds for all inputs.
    """

    origin: Tensor
    middle: Tensor
    reach: Tensor

    def __init__(self, transform: str, inputs: int) -> None:
        super().__init__(transform, inputs)
        self.register_buffer("origin", torch.zeros(inputs))
        self.register_buffer("middle", torch.zeros(inputs))
        self.register_buffer("reach", torch.full((inputs,), 2.0**60))  # these three change no value

    def fit(self, cells: Tensor) -> None:
        columns = cells.float().t().contiguous().numpy()
        scales = [fit_scale(*np.unique(column, return_counts=True), self.transform) for column in columns]
        origin, size, low, high, spread = np.array(
            [(one.origin, one.size, one.low, one.high, one.spread) for one in scales]
        ).T
        middle = (low + high) / 2
        if self.transform == "linear":  # C would merge the two shifts, and round their sum to a float
            origin, middle = origin + middle, 0 * middle
        fitted = {"origin": origin, "inverse_size": 1 / size, "middle": middle, "reach": (high - low) / 2}
        for name, values in (fitted | {"inverse_spread": 1 / spread}).items():
            self.get_buffer(name).copy_(torch.from_numpy(values))
        # The clamped markers count here: padded lists train better if each input has the mean zero.
        self.mean.copy_(self._compressed(cells.float()).double().mean(0))

    def _compressed(self, cells: Tensor) -> Tensor:
        values = super()._compressed(cells - self.origin)
        return ((values - self.middle) / self.reach).clamp(-1, 1) * self.reach + self.middle

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Also accept the state of a `StandardiseEach`, and then compute the same as that did."""
        for name in ("origin", "middle", "reach"):
            state_dict.setdefault(prefix + name, self.get_buffer(name))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def standardiser(
    transform: str, summary: DataSummary, *, each: bool = False
) -> Standardise | StandardiseEach:
    """Return the layer that standardises the inputs. It clamps them if the summary has `scales`."""
    if each:
        return (ClampedStandardiseEach if summary.scales else StandardiseEach)(transform, summary.inputs.size)
    return (ClampedStandardise if summary.scales else Standardise)(transform, summary)


class Pad(nn.Module):
    """Pads each periodic axis by wrapping one cell around. The convolution pads the other axes with zeros."""

    def __init__(self, periodic: Sequence[str]) -> None:
        super().__init__()
        self.rows, self.columns = "rows" in periodic, "columns" in periodic

    def forward(self, images: Tensor) -> Tensor:
        if self.rows:
            images = torch.cat([images[:, :, -1:], images, images[:, :, :1]], dim=2)
        if self.columns:
            images = torch.cat([images[..., -1:], images, images[..., :1]], dim=3)
        return images

    @property
    def zeros(self) -> tuple[int, int]:
        """The padding that is left to the convolution."""
        return int(not self.rows), int(not self.columns)
