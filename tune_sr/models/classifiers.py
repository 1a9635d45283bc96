"""Classifiers. They return one logit for each label code, in the codes' sorted order."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from tune_sr.data.events import Images, flatten
from tune_sr.data.facts import Facts
from tune_sr.models.layers import Pad, Standardise, activation, perceptron
from tune_sr.spec.trial import ConvClassifierSettings, PerceptronSettings

_WORTH_GATHERING = 0.75


def _select(tensor: Tensor, axis: int, index: Tensor | None) -> Tensor:
    return tensor if index is None else tensor.index_select(axis, index)


class Perceptron(nn.Module):
    used: Tensor | None  # the input cells that an exported network still reads

    def __init__(self, settings: PerceptronSettings, facts: Facts, periodic: Sequence[str]) -> None:
        super().__init__()
        self.register_buffer("used", None, persistent=False)
        self.standardise = Standardise(settings.transform, facts)
        widths = [facts.inputs.size, *settings.widths, len(facts.classes)]
        self.net = perceptron(widths, settings.activation, settings.dropout)
        self._read: list[Tensor | None] = []

    def skip_unread(self, masks: Mapping[str, Tensor]) -> None:
        """In training, leave out the units and inputs that no weight reads. No output or gradient changes."""
        self._read = [None]  # for each layer's inputs, and last for the outputs; None is all of them
        for name, weight in reversed([pair for pair in self.named_parameters() if pair[1].ndim == 2]):
            mask = masks.get(name, torch.ones(weight.shape, dtype=torch.bool)).to(weight.device)
            read = (mask if self._read[0] is None else mask[self._read[0]]).any(0)
            self._read.insert(0, read.nonzero()[:, 0] if read.float().mean() < _WORTH_GATHERING else None)

    def forward(self, images: Images) -> Tensor:
        cells = flatten(images)
        if not (self.training and self._read):
            return self.net(self.standardise(_select(cells, 1, self.used)))
        values, sides = self.standardise(_select(cells, 1, self._read[0])), pairwise(self._read)
        for layer in self.net:
            if isinstance(layer, nn.Linear):
                inputs, outputs = next(sides)
                weight = _select(_select(layer.weight, 0, outputs), 1, inputs)
                values = nn.functional.linear(values, weight, _select(layer.bias, 0, outputs))
            else:
                values = layer(values)
        return values


class ConvClassifier(nn.Module):
    """The layers are its channels, each stretched to the finest grid among them."""

    def __init__(self, settings: ConvClassifierSettings, facts: Facts, periodic: Sequence[str]) -> None:
        super().__init__()
        self.layout, self.standardise = facts.inputs, Standardise(settings.transform, facts)
        rows, columns = self.grid = tuple(max(axis) for axis in zip(*self.layout.layers, strict=True))
        layers: list[nn.Module] = []
        channels, pad = len(self.layout.layers), Pad(periodic)
        for width in (settings.width * 2**n for n in range(settings.depth)):
            layers += [pad, nn.Conv2d(channels, width, 3, 2, pad.zeros), activation(settings.activation)]
            channels, rows, columns = width, (rows + 1) // 2, (columns + 1) // 2
        last = nn.Linear(channels * rows * columns, len(facts.classes))
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(settings.dropout), last)

    def forward(self, images: Images) -> Tensor:
        layers = self.layout.images(self.standardise(flatten(images)))
        channels = [nn.functional.interpolate(layer[:, None], size=self.grid) for layer in layers]
        return self.net(torch.cat(channels, dim=1))
