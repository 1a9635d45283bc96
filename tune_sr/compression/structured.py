"""Remove whole neurons and channels, with everything that depends on them, through Torch-Pruning."""

import bisect
import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.allocation import comparable
from tune_sr.compression.layers import CompressionAware
from tune_sr.compression.state import Cut
from tune_sr.compression.weights import LAYERS, prunable, size
from tune_sr.data.events import Images, flatten
from tune_sr.errors import InputError, require
from tune_sr.spec.settings import Pruning


def _graph(model: nn.Module, example: Images) -> Any:
    library = require("torch_pruning", "structured", "Structured pruning")
    for parameter in model.parameters():  # the graph is traced through autograd
        parameter.requires_grad_(parameter.is_floating_point())
    traced = model.traceable() if isinstance(model, CompressionAware) else model
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        return library.DependencyGraph().build_dependency(
            traced, example_inputs=example, forward_fn=lambda module, inputs: module(inputs), verbose=False
        )


def _group(graph: Any, layer: nn.Module, units: list[int]) -> Any:
    return graph.get_pruning_group(layer, graph.get_pruner_of_module(layer).prune_out_channels, units)


def apply_cut(model: nn.Module, example: Images, cut: Cut) -> nn.Module:
    """A smaller copy of the model."""
    smaller = copy.deepcopy(model).eval()
    graph = _graph(smaller, example)
    for name, units in cut.items():
        if units:
            _group(graph, smaller.get_submodule(name), units).prune()
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    for name, parameter in smaller.named_parameters():
        parameter.requires_grad_(name not in frozen)
    return smaller


def width(layer: Any) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def _is_sound(model: nn.Module, example: Images, cut: Cut, exclude: Sequence[str] | None) -> bool:
    """Whether the cut model still runs, with the same outputs, ties and excluded layers.

    That rules out the output layers, and any width that the model's own code relies on.
    """

    def signature(net: nn.Module) -> tuple[Any, ...]:
        whole = prunable(net).keys() - prunable(net, exclude).keys()
        with torch.no_grad():
            output = flatten(net.eval()(example)).shape
        return output, len(list(net.parameters())), {name: net.get_parameter(name).shape for name in whole}

    expected = signature(model)
    try:
        return signature(apply_cut(model, example, cut)) == expected
    except Exception:  # whatever the model's code raises about shapes
        return False


def _unit_scores(
    model: nn.Module, example: Images, scores: Mapping[str, Tensor], pruning: Pruning
) -> dict[str, Tensor]:
    """A unit's score is the norm of the scores of all the weights that go with it."""
    library = require("torch_pruning", "structured", "Structured pruning")
    scored = copy.deepcopy(model).eval()  # Torch-Pruning takes norms of weights, so the scores stand in
    for name, score in scores.items():
        scored.get_parameter(name).data = score
    graph = _graph(scored, example)
    names = {module: name for name, module in scored.named_modules()}
    norms = library.importance.GroupMagnitudeImportance(p=2, normalizer="mean", target_types=list(LAYERS))
    found = {}
    for group in graph.get_all_groups(root_module_types=LAYERS):
        layer = group[0].dep.target.module
        if width(layer) > 1 and _is_sound(model, example, {names[layer]: [0]}, pruning.exclude):
            found[names[layer]] = comparable(norms(group).sqrt().nan_to_num(), pruning.method)
    return found


def _steps(name: str, scores: Tensor, multiple: int) -> list[tuple[float, str, list[int]]]:
    """A layer's units from the weakest on, in steps that each leave a multiple, with their mean scores."""
    weakest = scores.argsort(stable=True)
    odd = len(scores) % multiple if len(scores) > multiple else 0
    steps = [(-torch.inf, name, weakest[:odd].tolist())] if odd else []
    for start in range(odd, len(scores) - multiple, multiple):
        units = weakest[start : start + multiple]
        steps.append((float(scores[units].mean()), name, units.tolist()))
    return steps


def choose_cut(
    model: nn.Module, example: Images, scores: Mapping[str, Tensor], keep: int, pruning: Pruning
) -> Cut:
    """The fewest of the weakest units whose removal leaves at most `keep` prunable weights."""
    ranked, exclude = _unit_scores(model, example, scores, pruning), pruning.exclude
    units = sorted(step for name, own in ranked.items() for step in _steps(name, own, pruning.multiple_of))
    rounding = sum(score == -torch.inf for score, _, _ in units)

    def cut_of(count: int) -> Cut:
        cut: Cut = {layer: [] for layer in ranked}
        for _, layer, gone in units[: max(count, rounding)]:
            cut[layer] = sorted(cut[layer] + gone)
        return cut

    def left(count: int) -> int:
        return size(prunable(apply_cut(model, example, cut_of(count)), exclude).values())

    count = bisect.bisect_left(range(len(units) + 1), True, key=lambda count: left(count) <= keep)
    if count > len(units):
        raise InputError(
            "pruning.sparsity: "
            f"removing units can leave no fewer than {left(len(units)):,} weights of this model, "
            f"and {keep:,} are asked for. Lower the sparsity, exclude less, or remove pruning.structured."
        )
    if not _is_sound(model, example, cut_of(count), exclude):
        raise InputError(
            f"pruning.structured: the model no longer runs without units of {', '.join(ranked)}. "
            "Name the layers whose widths it relies on in pruning.exclude."
        )
    return cut_of(count)
