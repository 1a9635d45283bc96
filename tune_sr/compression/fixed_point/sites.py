"""Find the layers to quantise, by watching one forward pass."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tune_sr.compression.weights import LAYERS, matrices
from tune_sr.data.calling import call
from tune_sr.data.events import Images, flatten
from tune_sr.errors import InputError, listing
from tune_sr.support.nested import tensors_in

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_TABLES = (nn.Embedding, nn.EmbeddingBag)  # no products: the next layer rounds what they give


@dataclass(frozen=True)
class Site:
    layer: str
    is_first: bool  # it reads the inputs, rather than another layer's results
    positions: float  # how often each weight is used for an event, on average
    norm_before: str | None = None  # the batch normalisations that fold into it
    norm_after: str | None = None

    @property
    def reader(self) -> str:
        """The module whose input is rounded."""
        return self.layer if self.norm_before is None else self.norm_before


def by_input(layer: Any, values: Tensor) -> Tensor:
    """One value for each input channel, shaped to broadcast over the weight."""
    return _along(layer, values, first_axis=getattr(layer, "transposed", False))


def by_output(layer: Any, values: Tensor) -> Tensor:
    return _along(layer, values, first_axis=not getattr(layer, "transposed", False))


def _along(layer: Any, values: Tensor, *, first_axis: bool) -> Tensor:
    weight, groups = layer.weight, getattr(layer, "groups", 1)
    kernel = [1] * (weight.ndim - 2)
    if not values.ndim:
        return values
    if first_axis:
        return values.view(-1, 1, *kernel)
    rows = values.view(groups, -1, *kernel)
    return rows if groups == 1 else rows.repeat_interleave(len(weight) // groups, 0)


def sum_by_input(layer: Any, values: Tensor) -> Tensor:
    """From the weight's shape to one sum for each input channel."""
    return _summed(layer, values, first_axis=getattr(layer, "transposed", False))


def sum_by_output(layer: Any, values: Tensor) -> Tensor:
    return _summed(layer, values, first_axis=not getattr(layer, "transposed", False))


def _summed(layer: Any, values: Tensor, *, first_axis: bool) -> Tensor:
    pairs = values.flatten(2).sum(2) if values.ndim > 2 else values
    if first_axis:
        return pairs.sum(1)
    return pairs.view(getattr(layer, "groups", 1), -1, pairs.shape[1]).sum(1).flatten()


def over_channels(layer: Any, values: Tensor) -> Tensor:
    """One value for each channel, shaped to broadcast over what the layer reads."""
    return values.view(-1, *[1] * (layer.weight.ndim - 2)) if values.ndim else values


def input_channels(layer: Any) -> int:
    return layer.in_features if isinstance(layer, nn.Linear) else layer.in_channels


class _Watcher(TorchFunctionMode):
    """Keeps every tensor alive, so that its id stands for it."""

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        super().__init__()
        self.calls: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # each one's input and output
        self.uses: Counter[int] = Counter()
        self.computed: dict[int, Tensor] = {}  # from a layer's results
        self.firsts: set[str] = set()
        self.misused: set[str] = set()
        self._layers = layers
        self._owners = {id(layer.weight): name for name, layer in layers.items()}
        self._running: str | None = None
        self._alive: list[Tensor] = []

    def watch(self, name: str, module: nn.Module, stack: ExitStack) -> None:
        def before(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            self._running = name
            if not inputs:
                self.misused.add(name)
            elif id(inputs[0]) not in self.computed:
                self.firsts.add(name)

        def after(_: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
            self._running = None
            if inputs:
                self.calls[name].append((inputs[0], output))
            if name in self._layers:
                self.computed[id(output)] = output

        stack.enter_context(module.register_forward_pre_hook(before))
        stack.enter_context(module.register_forward_hook(after, prepend=True))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        given, results = list(tensors_in((args, kwargs))), list(tensors_in(output))
        if not results or "dropout" in getattr(
            func, "__name__", ""
        ):  # outside training, it returns its input
            return output
        self._alive += given + results
        self.uses.update(map(id, given))
        owners = {self._owners[id(tensor)] for tensor in given if id(tensor) in self._owners}
        self.misused |= owners - {self._running}
        if any(id(tensor) in self.computed for tensor in given):
            self.computed |= {id(tensor): tensor for tensor in results}
        return output


@torch.no_grad()
def find_sites(model: nn.Module, events: Images) -> list[Site]:
    """In the order of their first calls.

    The model is in eval mode. Raises InputError if it cannot be quantised.
    """
    modules = dict(model.named_modules())
    layers: dict[str, nn.Module] = {
        name: module for name, module in modules.items() if isinstance(module, LAYERS)
    }
    norms = {
        name: one for name, one in modules.items() if isinstance(one, NORMS) and one.running_var is not None
    }
    _refuse_other_weights(model, layers)
    watcher = _Watcher(layers)
    with ExitStack() as stack:
        for name, module in (layers | norms).items():
            watcher.watch(name, module, stack)
        with watcher:
            call(model, events)
    if misused := watcher.misused & layers.keys():
        raise InputError(
            f"quantization: the model uses the weight of {listing(sorted(misused))} other than by calling "
            "the layer with its input, so that product would stay in float. Write layer(x)."
        )
    sites = [
        _site(name, layers[name], watcher, len(flatten(events))) for name in watcher.calls if name in layers
    ]
    if not sites:
        raise InputError("quantization: the model calls no Linear or convolution layer.")
    return _with_norms(sites, layers, [name for name in norms if len(watcher.calls[name]) == 1], watcher)


def _refuse_other_weights(model: nn.Module, layers: dict[str, nn.Module]) -> None:
    weights = Counter(id(layer._parameters.get("weight")) for layer in layers.values())
    tables = {id(module.weight) for module in model.modules() if isinstance(module, _TABLES)}
    others = [name for name, matrix in matrices(model).items() if id(matrix) not in (*weights, *tables)]
    others += [name for name, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule)]
    if others:
        raise InputError(
            "quantization: serves plain Linear and convolution layers, "
            f"and {listing(others, 3)} would stay in "
            "float. Recurrent and attention layers, weight normalisation and TorchScript are not supported."
        )
    for name, layer in layers.items():
        if weights[id(layer.weight)] > 1 or id(layer.weight) in tables:
            raise InputError(f"quantization: {name} shares its weight with another layer. Give each its own.")
        if layer.weight.dtype != torch.float32:
            raise InputError(f"quantization: the weight of {name} is {layer.weight.dtype}. Make it float32.")


def _site(name: str, layer: Any, watcher: _Watcher, events: int) -> Site:
    side = 0 if getattr(layer, "transposed", False) else 1  # whose channels are the weight's first axis
    values = sum(pair[side].numel() for pair in watcher.calls[name])
    return Site(name, name in watcher.firsts, values / len(layer.weight) / events)


def _with_norms(sites: list[Site], layers: dict[str, Any], norms: list[str], watcher: _Watcher) -> list[Site]:
    """A normalisation folds where a tensor goes straight from it to a layer, or back, and nowhere else."""
    reading = {id(watcher.calls[name][0][0]): name for name in norms}
    found, free = [], set(norms)
    for site in sites:
        (_, output), *further = watcher.calls[site.layer]
        norm = reading.get(id(output))
        if norm is not None and not further and _joins(layers[site.layer], output, watcher):
            free.remove(norm)
            site = replace(site, norm_after=norm)
        found.append(site)
    writing = {id(watcher.calls[name][0][1]): name for name in free}
    for number, site in enumerate(found):
        layer, ((read, _), *further) = layers[site.layer], watcher.calls[site.layer]
        # Ahead of a first layer it is the inputs' standardisation. Zero padding would not get its shift.
        is_foldable = not (site.is_first or further or _pads(layer)) and _joins(layer, read, watcher)
        if is_foldable and id(read) in writing:
            found[number] = replace(site, norm_before=writing[id(read)])
    return found


def _joins(layer: Any, tensor: Tensor, watcher: _Watcher) -> bool:
    return watcher.uses[id(tensor)] == 1 and tensor.ndim == layer.weight.ndim


def _pads(layer: Any) -> bool:
    if isinstance(layer, nn.Linear):
        return False
    return layer.transposed or (layer.padding != "valid" and any(layer.padding))
