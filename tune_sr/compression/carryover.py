"""From one round's winner to the next round's starting point."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tune_sr.compression import structured
from tune_sr.compression.criteria import weight_scores
from tune_sr.compression.gradual import GradualPruning
from tune_sr.compression.masks import Masking, apply_masks, shuffled, top_masks
from tune_sr.compression.method import Gradients, MethodFactory
from tune_sr.compression.state import CompressedModel, Cut, Masks
from tune_sr.compression.weights import prunable
from tune_sr.data.events import Images
from tune_sr.spec.settings import Pruning

KEEP_MASKS: tuple[MethodFactory, ...] = (Masking,)  # the methods of a trial that prunes no further


@dataclass(frozen=True)
class Probe:
    """What pruning may learn about a model beside its weights."""

    example: Images  # an input
    gradients: Callable[[nn.Module], Gradients]


def next_round(
    last: CompressedModel, keep: int, pruning: Pruning, probe: Probe
) -> tuple[CompressedModel, tuple[MethodFactory, ...]]:
    """What the trials of a round that keeps `keep` weights start from, and the methods that they apply."""
    at_once = pruned(last, keep, pruning, probe)  # also refuses a sparsity that is out of reach
    if not pruning.gradual:
        return at_once, KEEP_MASKS
    weights = prunable(last.model, pruning.exclude)
    whole = {name: torch.ones_like(weight, dtype=torch.bool) for name, weight in weights.items()}
    gradual = partial(GradualPruning, pruning=pruning, keep=keep)
    return CompressedModel(last.model, whole | last.masks), (gradual,)


def pruned(compressed: CompressedModel, keep: int, pruning: Pruning, probe: Probe) -> CompressedModel:
    """A copy with only the `keep` best prunable weights; at most that many, if units are removed."""
    model = compressed.model
    scores = weight_scores(model, pruning, partial(probe.gradients, model))
    if pruning.structured:
        cut = structured.choose_cut(model, probe.example, scores, keep, pruning)
        return CompressedModel(structured.apply_cut(model, probe.example, cut), {}, [*compressed.cuts, cut])
    return _masked_copy(model, top_masks(scores, compressed.masks, keep, pruning.method), [])


def transplanted(pattern: CompressedModel, dense: nn.Module, example: Images) -> CompressedModel:
    """The pattern's masks and removed units, on the weights and buffers of a dense model."""
    for cut in pattern.cuts:
        dense = structured.apply_cut(dense, example, cut)
    return _masked_copy(dense, pattern.masks, pattern.cuts)


def randomised(pattern: CompressedModel, dense: nn.Module, seed: int) -> CompressedModel:
    """A pattern that keeps as much of each layer, chosen at random."""
    generator = torch.Generator().manual_seed(seed)
    cut = {}
    for name in dict.fromkeys(name for earlier in pattern.cuts for name in earlier):
        units = structured.width(dense.get_submodule(name))
        gone = units - structured.width(pattern.model.get_submodule(name))
        cut[name] = sorted(torch.randperm(units, generator=generator)[:gone].tolist())
    return CompressedModel(pattern.model, shuffled(pattern.masks, generator), [cut] if cut else [])


def _masked_copy(model: nn.Module, masks: Masks, cuts: list[Cut]) -> CompressedModel:
    model = copy.deepcopy(model)
    apply_masks(model, masks)
    return CompressedModel(model, masks, cuts)
