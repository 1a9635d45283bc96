"""Masks for unstructured pruning. They are stored apart from the weights, which stay plain parameters."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tune_sr.compression.allocation import comparable
from tune_sr.compression.layers import CompressionAware
from tune_sr.compression.method import Loop, Method
from tune_sr.compression.state import CompressedModel, Masks
from tune_sr.compression.weights import OutOfReach


def top_masks(scores: Mapping[str, Tensor], masks: Masks, keep: int, method: str) -> Masks:
    """Return masks that keep the `keep` best of the weights that `masks` keeps. Ties go to the first."""
    if keep < len(scores):
        raise OutOfReach(
            f"pruning.sparsity: leaves {keep} weights for {len(scores)} layers, and each needs one. "
            "Lower the last sparsity, or use a larger model."
        )
    ranked = []
    for name, score in scores.items():
        alive = masks[name] if name in masks else torch.ones_like(score, dtype=torch.bool)
        ranked.append(_ranked(score.flatten(), alive.flatten(), method))
    everything = torch.cat(ranked)
    living = (everything > -torch.inf).nonzero()[:, 0]
    best_first = everything[living].argsort(descending=True, stable=True)
    kept = torch.zeros(len(everything), dtype=torch.bool)
    kept[living[best_first[:keep]]] = True
    parts = kept.split([len(part) for part in ranked])
    chosen = {name: part.view(scores[name].shape).clone() for name, part in zip(scores, parts, strict=True)}
    return masks | chosen  # an excluded layer keeps the mask that it came with


def _ranked(scores: Tensor, alive: Tensor, method: str) -> Tensor:
    """Return scores that are comparable between layers, with −∞ for the weights that are already pruned."""
    if method == "layer":  # ranks are fractions of the whole layer, so pruned weights count, and come last
        return comparable(scores.masked_fill(~alive, -1), method).masked_fill(~alive, -torch.inf)
    dead = torch.full((len(alive),), -torch.inf, dtype=torch.float64)
    return dead.masked_scatter(alive, comparable(scores[alive], method))


def shuffled(masks: Masks, generator: torch.Generator) -> Masks:
    """Return random masks that keep as many weights in each layer."""
    return {
        name: mask.flatten()[torch.randperm(mask.numel(), generator=generator)].view(mask.shape)
        for name, mask in masks.items()
    }


@torch.no_grad()
def apply_masks(model: nn.Module, masks: Masks) -> None:
    for name, mask in masks.items():
        weight = model.get_parameter(name)
        weight.mul_(mask.to(weight))


class Masking(Method):
    """Holds the masked weights at zero."""

    name = "masking"

    def __init__(self, compressed: CompressedModel, loop: Loop) -> None:
        super().__init__(compressed, loop)
        self.use_masks(compressed.masks)

    def use_masks(self, masks: Masks) -> None:
        model = self.compressed.model
        self.compressed.masks = masks
        self._weights = [model.get_parameter(name) for name in masks]
        self._factors = [mask.to(model.get_parameter(name)) for name, mask in masks.items()]
        self.after_step()
        if masks and isinstance(model, CompressionAware):
            model.use_masks(masks)

    def before_clipping(self) -> None:
        for weight, factor in zip(self._weights, self._factors, strict=True):
            if weight.grad is not None:
                weight.grad.mul_(factor)

    @torch.no_grad()
    def after_step(self) -> None:
        for weight, factor in zip(self._weights, self._factors, strict=True):
            weight.mul_(factor)

    @torch.no_grad()
    def end(self) -> None:
        for weight in self._weights:
            weight.add_(0.0)  # masking leaves −0.0, which compresses badly
