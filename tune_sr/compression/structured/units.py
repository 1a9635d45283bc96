"""Find the *units*, channels that must be removed together, and *group* them by their source layers."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tune_sr.compression.layers import CompressionAware
from tune_sr.compression.state import Cut
from tune_sr.compression.structured.layouts import ChannelLayout, Side, layout_of
from tune_sr.compression.structured.wiring import Wiring, trace
from tune_sr.compression.weights import prunable
from tune_sr.data.loading.events import Images


@dataclass(frozen=True)
class Channels:
    """The input or the output channels of one layer."""

    layer: str
    is_output: bool
    side: Side
    units: Tensor  # the unit of each channel

    def tensors(self) -> Iterator[tuple[str, int]]:
        """Yield each tensor's full name in the model, with its channel axis."""
        return ((f"{self.layer}.{name}".lstrip("."), axis) for name, axis in self.side.tensors)


@dataclass(frozen=True)
class UnitGroup:
    name: str  # of its first layer, by whose output channels a cut is recorded
    units: Tensor
    unit_of_channel: Tensor  # for that layer
    members: tuple[Channels, ...]
    obstacle: str | None  # the reason why none of its units can be removed

    def channels(self, units: Tensor) -> list[int]:
        return torch.isin(self.unit_of_channel, units).nonzero()[:, 0].tolist()


@dataclass(frozen=True)
class ModelUnits:
    layers: Mapping[str, ChannelLayout]
    channels: tuple[Channels, ...]
    count: int  # of unit numbers
    groups: tuple[UnitGroup, ...]

    def removed_by(self, cut: Cut) -> Tensor:
        """Return a flag for each unit, which says whether the cut removes it."""
        removed = torch.zeros(self.count, dtype=torch.bool)
        for channels in self.channels:
            if channels.is_output and cut.get(channels.layer):
                removed[channels.units[cut[channels.layer]]] = True
        return removed


def find_units(model: nn.Module, example: Images) -> ModelUnits:
    traced = copy.deepcopy(model)
    traced = traced.traceable() if isinstance(traced, CompressionAware) else traced
    layers = {name: known for name, layer in traced.named_modules() if (known := layout_of(layer))}
    wiring = trace(traced, layers, example)
    sides = {(name, False): one.reads for name, one in layers.items() if one.reads}
    sides |= {(name, True): one.writes for name, one in layers.items() if one.writes}
    widths = [side.width for side in sides.values()]
    numbers = dict(zip(sides, torch.arange(sum(widths)).split(widths), strict=True))
    pairs = [(numbers[a.writer, True][a.written], numbers[a.reader, False][a.read]) for a in wiring.links]
    for name, one in layers.items():
        if one.blocks:
            inputs, outputs = (numbers[name, side].view(one.blocks, -1) for side in (False, True))
            whole = torch.cat([inputs, outputs], dim=1)
            pairs.append((whole.flatten(), whole[:, :1].expand_as(whole).flatten()))
    unit_of = _components(sum(widths), pairs)
    channels = tuple(Channels(*key, side, unit_of[numbers[key]]) for key, side in sides.items())
    return ModelUnits(layers, channels, sum(widths), tuple(_groups(model, layers, channels, wiring)))


def _components(count: int, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Label each number with the smallest number in its connected component."""
    labels = torch.arange(count)
    if not pairs:
        return labels
    ends = torch.stack([torch.cat(side) for side in zip(*pairs, strict=True)])
    while not torch.equal(*labels[ends]):
        roots = labels[ends]
        labels = labels.scatter_reduce(0, roots.amax(0), roots.amin(0), "amin")
        while not torch.equal(labels, labels[labels]):
            labels = labels[labels]
    return labels


def _groups(
    model: nn.Module, layers: Mapping[str, ChannelLayout], channels: tuple[Channels, ...], wiring: Wiring
) -> Iterator[UnitGroup]:
    makers = {one.layer: one for one in channels if one.is_output and not layers[one.layer].blocks}
    makers_of_unit = defaultdict(list)
    for name, one in makers.items():
        for unit in one.units.unique().tolist():
            makers_of_unit[unit].append(name)
    units_of_makers = defaultdict(list)
    for unit, own in makers_of_unit.items():
        units_of_makers[tuple(own)].append(unit)
    with_weights = {name.rpartition(".")[0] for name in prunable(model)}
    for names, listed in units_of_makers.items():
        units = torch.tensor(listed)
        wholly_inside = [name for name in names if torch.isin(makers[name].units, units).all()]
        first = next((name for name in wholly_inside if name in with_weights), None)
        if first is not None:
            members = tuple(one for one in channels if torch.isin(one.units, units).any())
            obstacle = _obstacle(model, members, len(units), wiring)
            obstacle = obstacle or _unseen_reader(layers, members, wiring)
            yield UnitGroup(first, units, makers[first].units, members, obstacle)


def _unseen_reader(
    layers: Mapping[str, ChannelLayout], members: tuple[Channels, ...], wiring: Wiring
) -> str | None:
    """Return an obstacle if a layer that was never called has the right width to read these units."""
    widths = {one.side.width for one in members}
    for name, layout in layers.items():
        is_attentions_own = name.endswith(".out_proj")  # attention uses its weights without calling it
        is_unseen = name not in wiring.called and not is_attentions_own
        if is_unseen and layout.reads and layout.reads.width in widths:
            return f"{name} was not called for the events that were tried, and may read it"
    return None


def _obstacle(model: nn.Module, members: tuple[Channels, ...], units: int, wiring: Wiring) -> str | None:
    for one in members:
        if one.is_output and one.layer in wiring.lost:
            return wiring.lost[one.layer]
    if all(one.is_output for one in members):
        return "no layer is seen to read it"
    for one in members:
        layer = model.get_submodule(one.layer)
        if isinstance(layer, nn.LayerNorm | nn.RMSNorm) or (isinstance(layer, nn.GroupNorm) and units == 1):
            return f"{one.layer} normalises its units together, so each that goes would change the others"
    holders = Counter(id(value) for layer in model.modules() for value in layer.parameters(recurse=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for one in members:
        for name, _ in one.tensors():
            if name in parameters and holders[id(parameters[name])] > 1:
                return f"{name} is tied to another layer"
    return None
