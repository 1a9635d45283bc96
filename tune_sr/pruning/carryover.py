"""From one round's winner to the next round's starting point."""

import copy

import torch
from torch import nn

from tune_sr.data.events import Images
from tune_sr.pruning import structured
from tune_sr.pruning.masks import Enforcer, Masks, magnitude_masks, shuffled
from tune_sr.pruning.state import Network
from tune_sr.pruning.weights import prunable
from tune_sr.spec.settings import Pruning


def pruned(network: Network, keep: int, settings: Pruning, example: Images) -> Network:
    """A copy with only the `keep` strongest prunable weights; at most that many, if units are removed."""
    model = network.model
    if settings.structured:
        cut = structured.choose_cut(model, example, keep, settings.method, settings.exclude)
        return Network(structured.apply_cut(model, example, cut), {}, [*network.cuts, cut])
    masks = magnitude_masks(prunable(model, settings.exclude), network.masks, keep, settings.method)
    return _masked(copy.deepcopy(model), masks, [])


def with_whole_masks(network: Network, settings: Pruning) -> Network:
    """The same network, with a mask on every prunable weight, for a round that prunes as it trains."""
    weights = prunable(network.model, settings.exclude)
    whole = {name: torch.ones_like(weight, dtype=torch.bool) for name, weight in weights.items()}
    return Network(network.model, whole | network.masks)


def transplanted(pattern: Network, dense: nn.Module, example: Images) -> Network:
    """The pattern's masks and removed units, on the weights and buffers of a dense model."""
    for cut in pattern.cuts:
        dense = structured.apply_cut(dense, example, cut)
    return _masked(copy.deepcopy(dense), pattern.masks, pattern.cuts)


def randomised(pattern: Network, dense: nn.Module, seed: int) -> Network:
    """A pattern that keeps as much of each layer, chosen at random."""
    generator = torch.Generator().manual_seed(seed)
    names = {name: None for cut in pattern.cuts for name in cut}
    cut = {}
    for name in names:
        units = structured.width(dense.get_submodule(name))
        gone = units - structured.width(pattern.model.get_submodule(name))
        cut[name] = sorted(torch.randperm(units, generator=generator)[:gone].tolist())
    return Network(pattern.model, shuffled(pattern.masks, generator), [cut] if cut else [])


def _masked(model: nn.Module, masks: Masks, cuts: list[structured.Cut]) -> Network:
    Enforcer(model, masks).weights()
    return Network(model, masks, cuts)
