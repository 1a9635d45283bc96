"""Magnitude masks. They are kept apart from the weights, which stay plain parameters."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tune_sr.errors import InputError

Masks = dict[str, Tensor]  # by parameter name; True keeps the weight


def scores(magnitudes: Tensor, method: str) -> Tensor:
    """Scores of one layer's flat magnitudes, such that one threshold over all layers applies the method."""
    ordered, order = magnitudes.double().sort(descending=True, stable=True)
    if method == "lamp":  # Lee et al., 2021: a square, over the sum of the squares that are no smaller
        ordered = ordered.square() / ordered.square().cumsum(0).clamp(min=1e-300)
    elif method == "layer":
        ordered = -(torch.arange(len(order), dtype=torch.float64) + 0.5) / len(order)
    ordered[0] = torch.inf  # no layer is emptied
    return torch.empty_like(ordered).scatter_(0, order, ordered)


def magnitude_masks(weights: Mapping[str, Tensor], masks: Masks, keep: int, method: str) -> Masks:
    """Masks that keep exactly `keep` of the weights that `masks` keeps. Of equal weights, the first stay."""
    if keep < len(weights):
        raise InputError(
            f"pruning.sparsity: leaves {keep} weights for {len(weights)} layers, and each needs one. "
            "Lower the last sparsity, or use a larger model."
        )
    ranked = []
    for name, weight in weights.items():
        magnitudes = weight.detach().abs().flatten().cpu()
        alive = (
            masks[name].flatten().cpu() if name in masks else torch.ones(len(magnitudes), dtype=torch.bool)
        )
        if method == "layer":  # fractions of the whole layer, so the dead count too, behind all the living
            ranked.append(scores(magnitudes.masked_fill(~alive, -1), method).masked_fill(~alive, -torch.inf))
        else:
            dead = torch.full((len(alive),), -torch.inf, dtype=torch.float64)
            ranked.append(dead.masked_scatter(alive, scores(magnitudes[alive], method)))
    everything = torch.cat(ranked)
    living = (everything > -torch.inf).nonzero()[:, 0]
    kept = torch.zeros(len(everything), dtype=torch.bool)
    kept[living[everything[living].argsort(descending=True, stable=True)[:keep]]] = True
    parts = kept.split([len(part) for part in ranked])
    return {name: part.view(w.shape).clone() for (name, w), part in zip(weights.items(), parts, strict=True)}


def shuffled(masks: Masks, generator: torch.Generator) -> Masks:
    """Random masks that keep as many weights in each layer."""
    return {
        name: mask.flatten()[torch.randperm(mask.numel(), generator=generator)].view(mask.shape)
        for name, mask in masks.items()
    }


def gradual_keep(start: int, end: int, progress: float) -> int:
    """The cubic ramp of Zhu and Gupta, 2017: quick at first, slow near the end."""
    return end + round((start - end) * max(0.0, 1 - progress) ** 3)


class Enforcer:
    """Holds masked weights at zero. Call `weights` after every optimiser step."""

    def __init__(self, model: torch.nn.Module, masks: Masks) -> None:
        parameters = dict(model.named_parameters())
        self._weights: list[Tensor] = [parameters[name] for name in masks]
        self._factors = [mask.to(parameters[name]) for name, mask in masks.items()]

    @torch.no_grad()
    def weights(self) -> None:
        if self._weights:
            torch._foreach_mul_(self._weights, self._factors)

    def gradients(self) -> None:
        for weight, factor in zip(self._weights, self._factors, strict=True):
            if weight.grad is not None:
                weight.grad.mul_(factor)
