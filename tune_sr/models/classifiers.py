"""Classifiers. They return one logit for each label code, in the codes' sorted order."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tune_sr.data.events import Images, flatten
from tune_sr.data.facts import Facts
from tune_sr.models.layers import Pad, Standardise, activation, perceptron
from tune_sr.models.sparse import WORTH_IT, Pattern, SparseProduct
from tune_sr.spec.trial import ConvClassifierSettings, PerceptronSettings


class Perceptron(nn.Module):
    used: Tensor | None  # the input cells that an exported network still reads

    def __init__(self, settings: PerceptronSettings, facts: Facts, periodic: Sequence[str]) -> None:
        super().__init__()
        self.register_buffer("used", None, persistent=False)
        self.standardise = Standardise(settings.transform, facts)
        widths = [facts.inputs.size, *settings.widths, len(facts.classes)]
        self.net = perceptron(widths, settings.activation, settings.dropout)
        self._dropout = settings.dropout
        self._patterns: dict[str, Pattern] = {}

    def train_under(self, masks: Mapping[str, Tensor], sparse: bool) -> None:
        """Dropout falls with the root of the weights kept (Han et al., 2015): pruning regularises too.

        With `sparse`, a training pass skips the masked weights of thin layers. That needs float32 on a CPU.
        """
        kept = {name.split(".")[1]: (mask, float(mask.float().mean())) for name, mask in masks.items()}
        self._patterns = {
            n: Pattern(mask) for n, (mask, share) in kept.items() if sparse and share <= WORTH_IT
        }
        share = sum(int(mask.sum()) for mask in masks.values()) / sum(mask.numel() for mask in masks.values())
        for layer in self.net:
            if isinstance(layer, nn.Dropout):
                layer.p = self._dropout * math.sqrt(share)

    def forward(self, images: Images) -> Tensor:
        cells = flatten(images)
        values = self.standardise(cells if self.used is None else cells.index_select(1, self.used))
        if not (self.training and self._patterns):
            return self.net(values)
        values = values.t()[None].contiguous()[0]  # torch's own routine for two axes is slower
        for name, layer in self.net.named_children():
            if not isinstance(layer, nn.Linear):
                values = layer(values)
            elif name in self._patterns:
                values = SparseProduct.apply(layer.weight, values, self._patterns[name]) + layer.bias[:, None]
            else:
                values = torch.addmm(layer.bias[:, None], layer.weight, values)
        return values.t()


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
