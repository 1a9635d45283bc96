"""End a training by freezing the weights, the largest first, while the rest make up for their rounding.

Otherwise a weight near the edge of a step jumps back and forth until the very end, and stays where it happens
to be. After Zhou et al., 2017. The biases train on to the last step.

A batch normalisation that folds into a layer would still move frozen weights across those edges, since its
running variance never rests. So its gain then follows that variance, and the folded weights stay put.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tune_sr.compression.fixed_point.live import LiveLayer
from tune_sr.compression.fixed_point.sites import by_input
from tune_sr.compression.method import Progress, Workers

SETTLED_FROM = 0.7  # After this share of the training, the scales and the widths stay as they are.
_FROZEN_FROM = 0.95
_STAGES = 25


class Freezer:
    def __init__(self, layers: Sequence[LiveLayer], workers: Workers) -> None:
        self._layers, self._workers = layers, workers
        self.frozen = [torch.zeros_like(layer.layer.weight, dtype=torch.bool) for layer in layers]
        self._before: list[Tensor] = []
        folded = ((one.model, name) for one in layers for name in (one.site.norm_before, one.site.norm_after))
        norms: list[Any] = [model.get_submodule(name) for model, name in folded if name is not None]
        self._norms = [norm for norm in norms if norm.weight is not None]
        self._factors: list[Tensor] = []

    @torch.no_grad()
    def before_step(self, progress: Progress) -> None:
        if freezing_stage(progress.start):
            self._before = [layer.layer.weight.clone() for layer in self._layers]
            self._factors = [norm.weight / (norm.running_var + norm.eps).sqrt() for norm in self._norms]

    @torch.no_grad()
    def after_step(self, progress: Progress) -> None:
        for norm, factor in zip(self._norms, self._factors, strict=False):
            norm.weight.copy_(factor * (norm.running_var + norm.eps).sqrt())
        for layer, frozen, before in zip(self._layers, self.frozen, self._before, strict=False):
            torch.where(frozen, before, layer.layer.weight, out=layer.layer.weight)
        if freezing_stage(progress.start) != freezing_stage(progress.end):
            self.freeze_more(progress)

    def freeze_more(self, progress: Progress) -> None:
        chosen = [_largest(layer, freezing_stage(progress.end) / _STAGES).cpu() for layer in self._layers]
        for frozen, largest in zip(self.frozen, self._workers.first(chosen), strict=True):
            frozen |= largest.to(frozen.device)

    def state_dict(self) -> dict[str, Tensor | float]:
        return {f"frozen_{place}": frozen.cpu() for place, frozen in enumerate(self.frozen)}

    def load_state_dict(self, state: dict[str, Tensor | float]) -> None:
        for place, frozen in enumerate(self.frozen):
            frozen.copy_(torch.as_tensor(state[f"frozen_{place}"]))


def freezing_stage(progress: float) -> int:
    return max(0, min(_STAGES, int(_STAGES * (progress - SETTLED_FROM) / (_FROZEN_FROM - SETTLED_FROM))))


def _largest(layer: LiveLayer, share: float) -> Tensor:
    """Flag this share of the nonzero rounded weights, by their largest products. At 1, flag every weight."""
    quantized = layer.quantized
    sizes = quantized.rounded_weight(layer.model).abs() * by_input(layer.layer, -quantized.inputs.low)
    ranks = sizes.flatten().argsort(descending=True, stable=True).argsort().view_as(sizes)
    return ranks < (share * sizes.count_nonzero() if share < 1 else sizes.numel())
