"""Gradual pruning: update the masks in many small steps during training, and let weights regrow."""

import functools
import math

import torch
from torch import Tensor

from tune_sr.compression.criteria import weight_scores
from tune_sr.compression.masks import Masking, apply_masks, top_masks
from tune_sr.compression.method import Gradients, Loop, Progress
from tune_sr.compression.state import CompressedModel, Masks
from tune_sr.compression.weights import to_prune
from tune_sr.spec.settings import Pruning

_STAGES = 50
_REGROWN_UNTIL = 0.7  # of the training, in a round that prunes at once


def cubic_ramp(start: int, end: int, progress: float) -> int:
    """Return how many weights are left under the cubic schedule of Zhu and Gupta, 2017."""
    return end + round((start - end) * max(0.0, 1 - progress) ** 3)


def swapped(mask: Tensor, score: Tensor, gradient: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Return the mask without this share of its weakest weights, and the mask after as many regrow.

    The pruned weights with the largest gradients regrow, as in RigL (Evci et al., 2020) and GraNet (Liu et
    al., 2021).
    """
    pull = gradient.abs().nan_to_num(0).masked_fill(mask, 0).flatten()
    count = min(int(share * mask.sum()), int(pull.count_nonzero()))
    kept = mask.flatten().clone()
    kept[score.masked_fill(~mask, torch.inf).flatten().topk(count, largest=False).indices] = False
    regrown = kept.index_fill(0, pull.topk(count).indices, True)
    return kept.view_as(mask), regrown.view_as(mask)


class GradualPruning(Masking):
    """Prunes down to `keep` weights during a trial. Every prunable weight needs a mask from the start."""

    name = "gradual_pruning"

    def __init__(self, compressed: CompressedModel, loop: Loop, *, pruning: Pruning, keep: int) -> None:
        super().__init__(compressed, loop)
        self._pruning = pruning
        self._names = list(to_prune(compressed.model, pruning))
        self._start = self._kept()
        self._keep = min(keep, self._start)

    def before_step(self, progress: Progress) -> None:
        stage = self._stage(progress.end)
        if stage == self._stage(progress.start):
            return
        gradients = functools.cache(self.loop.gradients)
        scores = weight_scores(self.compressed.model, self._pruning, gradients, self.loop.code)
        left = cubic_ramp(self._start, self._keep, stage / _STAGES)
        masks = self.compressed.masks
        if left < self._kept():
            masks = top_masks(scores, masks, left, self._pruning.method)
        if share := self._pruning.regrow * (1 + math.cos(math.pi * stage / _STAGES)) / 2:
            masks = self._regrown(masks, scores, gradients(), share)
        self.use_masks(masks)

    @torch.no_grad()
    def _regrown(self, masks: Masks, scores: dict[str, Tensor], gradients: Gradients, share: float) -> Masks:
        """Swap the weakest weights for pruned ones, which restart from zero, and return the new masks."""
        masks = dict(masks)
        for name in self._names:
            kept, masks[name] = swapped(masks[name], scores[name], gradients[name].cpu(), share)
            apply_masks(self.compressed.model, {name: kept})
        return masks

    def _stage(self, progress: float) -> int:
        return min(_STAGES, int(progress / (self._pruning.gradual or _REGROWN_UNTIL) * _STAGES + 1e-6))

    def is_complete(self) -> bool:
        return self._kept() <= self._keep

    def _kept(self) -> int:
        return sum(int(self.compressed.masks[name].sum()) for name in self._names)

    def state_dict(self) -> dict[str, Tensor | float]:
        return {"start": self._start}

    def load_state_dict(self, state: dict[str, Tensor | float]) -> None:
        self._start = int(state["start"])
