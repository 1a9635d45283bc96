"""Turn one round's winner into the next round's starting point."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from tune_sr.compression.criteria import weight_scores
from tune_sr.compression.gradual import GradualPruning
from tune_sr.compression.masks import Masking, apply_masks, shuffled, top_masks
from tune_sr.compression.method import Gradients, MethodFactory
from tune_sr.compression.state import CompressedModel, Cut, Masks
from tune_sr.compression.structured.choice import cut_to, random_cut, replayed
from tune_sr.compression.weights import to_prune
from tune_sr.data.loading.events import Images
from tune_sr.spec.settings import Pruning
from tune_sr.spec.usercode import Code

KEEP_MASKS: tuple[MethodFactory, ...] = (Masking,)  # the methods of a trial that prunes no further


@dataclass(frozen=True)
class Probe:
    """Gives pruning what it needs to know about a model besides its weights."""

    events: Images  # a few real inputs, on which a cut is checked
    gradients: Callable[[nn.Module], Gradients]
    say: Callable[[str], None]  # gets a line for each group of units that stays whole
    code: Code | None = None  # loads what the space names


def next_round(
    last: CompressedModel, keep: int, pruning: Pruning, probe: Probe
) -> tuple[CompressedModel, tuple[MethodFactory, ...]]:
    """Return the starting model and the methods for the trials of a round that keeps `keep` weights."""
    at_once = pruned(last, keep, pruning, probe)  # also refuses a sparsity that is out of reach
    gradual = partial(GradualPruning, pruning=pruning, keep=keep)
    if not pruning.gradual:
        return at_once, (gradual,) if pruning.regrow else KEEP_MASKS
    weights = to_prune(last.model, pruning)
    whole = {name: torch.ones_like(weight, dtype=torch.bool) for name, weight in weights.items()}
    return replace(last, masks=whole | last.masks), (gradual,)


def pruned(compressed: CompressedModel, keep: int, pruning: Pruning, probe: Probe) -> CompressedModel:
    """Return a copy with only the `keep` best prunable weights, or at most that many if units are removed."""
    model = compressed.model
    scores = weight_scores(model, pruning, partial(probe.gradients, model), probe.code)
    if pruning.structured:
        smaller = cut_to(compressed, scores, keep, pruning, probe.events, probe.say)
    else:
        smaller = _masked_copy(model, top_masks(scores, compressed.masks, keep, pruning.method), [])
    return replace(smaller, grids=compressed.grids)


def transplanted(pattern: CompressedModel, dense: nn.Module, example: Images) -> CompressedModel:
    """Apply the pattern's masks, grids and removed units to the weights and buffers of a dense model."""
    moved = _masked_copy(replayed(dense, pattern.cuts, example), pattern.masks, pattern.cuts)
    return replace(moved, grids=pattern.grids)


def randomised(pattern: CompressedModel, dense: nn.Module, example: Images, seed: int) -> CompressedModel:
    """Return a random pattern that keeps as much of each layer as the given one."""
    generator = torch.Generator().manual_seed(seed)
    cut = random_cut(dense, pattern.model, example, generator) if pattern.cuts else {}
    return CompressedModel(pattern.model, shuffled(pattern.masks, generator), [cut] if cut else [])


def _masked_copy(model: nn.Module, masks: Masks, cuts: list[Cut]) -> CompressedModel:
    model = copy.deepcopy(model)
    apply_masks(model, masks)
    return CompressedModel(model, masks, cuts)
