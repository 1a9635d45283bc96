"""Prune in many small steps while a trial trains."""

from torch import Tensor

from tune_sr.compression.criteria import weight_scores
from tune_sr.compression.masks import Masking, kept_count, top_masks
from tune_sr.compression.method import Loop, Progress
from tune_sr.compression.state import CompressedModel
from tune_sr.compression.weights import to_prune
from tune_sr.spec.settings import Pruning

_STAGES = 50


def cubic_ramp(start: int, end: int, progress: float) -> int:
    """The weights that are left, after Zhu and Gupta, 2017: quick at first, slow near the end."""
    return end + round((start - end) * max(0.0, 1 - progress) ** 3)


class GradualPruning(Masking):
    """Every prunable weight must have a mask from the start. `keep` of them are left at the end."""

    name = "gradual_pruning"

    def __init__(self, compressed: CompressedModel, loop: Loop, *, pruning: Pruning, keep: int) -> None:
        super().__init__(compressed, loop)
        self._pruning = pruning
        self._names = list(to_prune(compressed.model, pruning))
        self._start = self._kept()
        self._keep = keep

    def before_step(self, progress: Progress) -> None:
        stage = self._stage(progress.end)
        if stage == self._stage(progress.start):
            return
        left = cubic_ramp(self._start, self._keep, stage / _STAGES)
        scores = weight_scores(self.compressed.model, self._pruning, self.loop.gradients)
        self.use_masks(top_masks(scores, self.compressed.masks, left, self._pruning.method))

    def _stage(self, progress: float) -> int:
        return min(_STAGES, int(progress / self._pruning.gradual * _STAGES + 1e-6))

    def is_complete(self) -> bool:
        return self._kept() <= self._keep

    def _kept(self) -> int:
        return kept_count({name: self.compressed.masks[name] for name in self._names})

    def state_dict(self) -> dict[str, Tensor | float]:
        return {"start": self._start}

    def load_state_dict(self, state: dict[str, Tensor | float]) -> None:
        self._start = int(state["start"])
