"""A perceptron whose thin layers train with sparse products."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tune_sr.compression.layers import can_bypass, weight_of
from tune_sr.data.loading.events import Images, flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.models.dropout import WindowDropout
from tune_sr.models.layers import StandardiseEach, perceptron, standardiser
from tune_sr.models.mlp import PerceptronSettings
from tune_sr.models.mlp.sparse import WORTH_IT, Pattern, SparseProduct
from tune_sr.models.settings import ModelContext
from tune_sr.models.stacking import Apply, Stackable

_CENTRED_ON = 2000  # The means come from this many training events.
_SCALED_ON = 1_000_000  # The inputs' scales come from this many values.


class Perceptron(Stackable):
    varies_in_stack = ("dropout", "activation", "transform", "standardize")
    centre: Tensor | None  # It holds each standardised cell's mean.

    def __init__(self, settings: PerceptronSettings, context: ModelContext) -> None:
        super().__init__()
        cells = context.summary.inputs.size
        each = settings.standardize == "each" or (settings.standardize == "auto" and context.summary.tabular)
        self.register_buffer("centre", None if each else torch.zeros(cells))
        self.standardise = standardiser(settings.transform, context.summary, each=each)
        self.preparation = settings.transform, each
        dropout = nn.Dropout if "torch_dropout" in context.summary.fitted else WindowDropout
        widths = [cells, *settings.widths, context.outputs]
        self.net = perceptron(widths, settings.activation, settings.dropout, dropout)
        self._dropout = settings.dropout
        self._patterns: dict[str, Pattern] = {}  # Each thin layer has one, under its name in `net`.

    def fit(self, train: Split) -> None:
        """Scale and centre the inputs. A unit with few inputs left trains better if they are centred."""
        if isinstance(self.standardise, StandardiseEach) and not self.standardise.is_fitted:
            sample = train.sample(max(_CENTRED_ON, _SCALED_ON // len(self.standardise.mean)))
            self.standardise.fit(torch.cat([flatten(sample.take(at)[0]) for at in sample.chunks()]))
        if self.centre is not None and not self.centre.any():
            sample = train.sample(_CENTRED_ON)
            sums = [self.standardise(flatten(sample.take(at)[0])).sum(0) for at in sample.chunks()]
            self.centre.copy_(torch.stack(sums).sum(0) / len(sample))

    def use_masks(self, masks: Mapping[str, Tensor]) -> None:
        """Find the thin layers, and lower dropout with the root of the weights kept (Han et al., 2015)."""
        kept = sum(int(mask.sum()) for mask in masks.values()) / sum(mask.numel() for mask in masks.values())
        for layer in self.net:
            if isinstance(layer, nn.Dropout):
                layer.p = self._dropout * math.sqrt(kept)
        thin = [name for name, mask in masks.items() if float(mask.float().mean()) <= WORTH_IT]
        self._patterns = {name.split(".")[1]: Pattern(masks[name]) for name in thin}

    def sparse_weights(self) -> list[str]:
        are_used = self._patterns and self._sparse_products_serve(next(self.parameters()))
        return [f"net.{name}.weight" for name in self._patterns] if are_used else []

    def prepared(self, images: Images) -> Tensor:
        values = self.standardise(flatten(images))
        return values if self.centre is None else values.sub_(self.centre)

    def stacked_forward(self, inputs: Tensor, apply: Apply) -> Tensor:
        return apply(self.net, inputs.mT)

    def forward(self, images: Images) -> Tensor:
        values = self.prepared(images)
        if self.training and self._patterns and self._sparse_products_serve(values):
            return self._sparse_forward(values)
        return self.net(values)

    def _sparse_products_serve(self, values: Tensor) -> bool:
        return values.is_cpu and not torch.is_autocast_enabled("cpu") and can_bypass(self.net)

    def _sparse_forward(self, values: Tensor) -> Tensor:
        """Compute `net` on (cells, events), and skip the masked weights of the thin layers."""
        values = values.t()[None].contiguous()[0]  # torch's own routine for two axes is slower.
        for name, layer in self.net.named_children():
            if isinstance(layer, WindowDropout):
                values = layer(values.t()).t()
            elif not isinstance(layer, nn.Linear):
                values = layer(values)
            elif name in self._patterns:
                product = SparseProduct.apply(weight_of(layer), values, self._patterns[name])
                values = product + layer.bias[:, None]
            else:
                values = torch.addmm(layer.bias[:, None], weight_of(layer), values)
        return values.t()
