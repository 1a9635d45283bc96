"""Choose the units to remove, and replay a recorded cut."""

import bisect
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tune_sr.compression.allocation import comparable
from tune_sr.compression.parts import frozen_ids
from tune_sr.compression.state import CompressedModel, Cut
from tune_sr.compression.structured.cutting import UnsoundCut, checked_cut, cut_masks, remove
from tune_sr.compression.structured.layouts import by_channel
from tune_sr.compression.structured.units import ModelUnits, UnitGroup, find_units
from tune_sr.compression.structured.wiring import OUTPUT
from tune_sr.compression.weights import OutOfReach, prunable
from tune_sr.data.loading.events import Images, each
from tune_sr.errors import InputError
from tune_sr.spec.settings import Pruning


@dataclass(frozen=True)
class _Step:
    """Units of one group that are removed together."""

    score: float
    group: str
    channels: list[int]


def cut_to(
    compressed: CompressedModel,
    scores: Mapping[str, Tensor],
    keep: int,
    pruning: Pruning,
    events: Images,
    say: Callable[[str], None],
) -> CompressedModel:
    """Return a copy whose weakest units are removed, until at most `keep` of the scored weights are left.

    A group whose cut fails the check stays whole, and the other groups lose more.
    """
    model = compressed.model
    units = find_units(model, each(events, lambda tensor: tensor[:2]))
    whole = _obstacles(model, units, scores)
    while True:
        groups = [group for group in units.groups if group.name not in whole]
        steps = [step for group in groups for step in _steps(group, units, scores, pruning)]
        cut = _weakest(sorted(steps, key=lambda step: step.score), units, scores, keep, whole)
        try:
            smaller = checked_cut(model, units, units.removed_by(cut), events)
            break
        except UnsoundCut as error:
            whole |= _failing(model, units, cut, events, str(error))
    for line in _explained(whole):
        say(line)
    masks = cut_masks(compressed.masks, units, units.removed_by(cut))
    return CompressedModel(smaller, masks, [*compressed.cuts, cut])


def _obstacles(model: nn.Module, units: ModelUnits, scores: Mapping[str, Tensor]) -> dict[str, str]:
    frozen, found = frozen_ids(model), {}
    spared = dict.fromkeys(prunable(model).keys() - scores.keys(), "excluded")
    for name, value in model.named_parameters():
        if id(value) in frozen and value.ndim > 1 and name not in scores:
            spared[name] = "frozen"
    for group in units.groups:
        touched = [name for one in group.members for name, _ in one.tensors() if name in spared]
        if group.obstacle:
            found[group.name] = group.obstacle
        elif touched:
            found[group.name] = f"{touched[0]} is {spared[touched[0]]}"
    return found


def _explained(whole: Mapping[str, str]) -> list[str]:
    """Return a line for each group that stays whole, except for the model's outputs, which always do."""
    return [f"{name} stays whole: {why}." for name, why in whole.items() if why != OUTPUT]


def _steps(
    group: UnitGroup, units: ModelUnits, scores: Mapping[str, Tensor], pruning: Pruning
) -> list[_Step]:
    """Return a group's steps, weakest first. Each leaves a width divisible by `pruning.multiple_of`."""
    squares = torch.zeros(units.count, dtype=torch.float64)
    for one in group.members:
        for name, axis in one.tensors():
            if name in scores:
                by_unit = by_channel(scores[name].double(), one.side, axis)
                squares.index_add_(0, one.units, by_unit.square().sum(1))
    own = squares[group.units]
    ranked = comparable((own / own.mean()).sqrt().nan_to_num(), pruning.method)
    weakest, count = ranked.argsort(stable=True), len(group.units)
    stride = pruning.multiple_of // math.gcd(pruning.multiple_of, len(group.unit_of_channel) // count)
    odd = count % stride if count > stride else 0
    steps = [_Step(-math.inf, group.name, group.channels(group.units[weakest[:odd]]))] if odd else []
    for start in range(odd, count - stride, stride):
        chosen = weakest[start : start + stride]
        steps.append(_Step(float(ranked[chosen].mean()), group.name, group.channels(group.units[chosen])))
    return steps


def _weakest(
    steps: Sequence[_Step],
    units: ModelUnits,
    scores: Mapping[str, Tensor],
    keep: int,
    whole: Mapping[str, str],
) -> Cut:
    def cut_of(count: int) -> Cut:
        cut: Cut = {}
        for step in steps[:count]:
            cut.setdefault(step.group, []).extend(step.channels)
        return {name: sorted(channels) for name, channels in cut.items()}

    def left(count: int) -> int:
        return _weights_left(units, units.removed_by(cut_of(count)), scores)

    roundings = sum(step.score == -math.inf for step in steps)
    count = bisect.bisect_left(range(len(steps) + 1), True, lo=roundings, key=lambda n: left(n) <= keep)
    if count > len(steps):
        reasons = "".join(f"{line} " for line in _explained(whole)[:5])
        raise OutOfReach(
            f"pruning.sparsity: removing units can leave no fewer than {left(len(steps)):,} weights of this "
            f"model, and {keep:,} are asked for. {reasons}"
            "Lower the sparsity, exclude less, or remove pruning.structured."
        )
    return cut_of(count)


def _weights_left(units: ModelUnits, removed: Tensor, weights: Mapping[str, Tensor]) -> int:
    left = {name: weight.numel() for name, weight in weights.items()}
    for one in units.channels:
        kept = int((~removed[one.units]).sum())
        for name, _ in one.tensors():
            if name in left:
                left[name] = left[name] * kept // one.side.width
    return sum(left.values())


def _failing(model: nn.Module, units: ModelUnits, cut: Cut, events: Images, cause: str) -> dict[str, str]:
    """Return the groups that make a cut unsound, with the reasons, by adding one group at a time."""
    if not cut:
        raise InputError(f"pruning.structured: no cut can be checked, since even with none {cause}.")
    sound: Cut = {}
    failing = {}
    for name, channels in cut.items():
        try:
            checked_cut(model, units, units.removed_by(sound | {name: channels}), events)
            sound[name] = channels
        except UnsoundCut as error:
            failing[name] = str(error)
    return failing or {name: cause}


def replayed(model: nn.Module, cuts: Sequence[Cut], example: Images) -> nn.Module:
    """Return a copy of the model without the units that these cuts removed from the same architecture."""
    smaller = copy.deepcopy(model).eval()
    for cut in cuts:
        units = find_units(smaller, example)
        remove(smaller, units, units.removed_by(cut))
    return smaller


def random_cut(dense: nn.Module, smaller: nn.Module, example: Images, generator: torch.Generator) -> Cut:
    """Return a random cut that removes as many units from each group as `smaller` lacks."""
    widths = {one.layer: one.side.width for one in find_units(smaller, example).channels if one.is_output}
    cut = {}
    for group in find_units(dense, example).groups:
        count, width = len(group.units), len(group.unit_of_channel)
        gone = count - count * widths[group.name] // width
        if gone:
            cut[group.name] = group.channels(group.units[torch.randperm(count, generator=generator)[:gone]])
    return cut
