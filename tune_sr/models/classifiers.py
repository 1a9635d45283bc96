"""Classifiers. They return one logit for each label code, in the codes' sorted order."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tune_sr.data.events import Images, Part, flatten
from tune_sr.data.facts import Facts
from tune_sr.models.layers import Pad, Standardise, activation, perceptron
from tune_sr.models.sparse import WORTH_IT, Pattern, SparseProduct
from tune_sr.spec.trial import ConvClassifierSettings, PerceptronSettings

_CENTRED_ON = 2000  # training events


class Perceptron(nn.Module):
    used: Tensor | None  # the input cells that an exported network still reads
    centre: Tensor | None  # each standardised cell's mean; an export folds it into the first bias

    def __init__(self, settings: PerceptronSettings, facts: Facts, periodic: Sequence[str]) -> None:
        super().__init__()
        self.register_buffer("used", None, persistent=False)
        self.register_buffer("centre", torch.zeros(facts.inputs.size))
        self.standardise = Standardise(settings.transform, facts)
        widths = [facts.inputs.size, *settings.widths, len(facts.classes)]
        self.net = perceptron(widths, settings.activation, settings.dropout)
        self._dropout = settings.dropout
        self._patterns: dict[str, Pattern] = {}

    def fit_centre(self, train: Part) -> None:
        """A unit that has lost most of its inputs trains better if each of the rest has the mean zero.

        Trained weights keep the centre that came with them.
        """
        if self.centre is not None and not self.centre.any():
            sample = train.sample(_CENTRED_ON)
            sums = [self.standardise(flatten(sample.take(at)[0])).sum(0) for at in sample.chunks()]
            self.centre.copy_(torch.stack(sums).sum(0) / len(sample))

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
        if self.centre is not None:
            values = values.sub_(self.centre)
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
