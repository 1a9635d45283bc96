"""Find the layers to quantise, and the batch normalisations that fold into them, in one forward pass."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from tune_sr.compression.fixed_point.products import Product, intercepting_products
from tune_sr.compression.fixed_point.sites import NORMS, Site, named
from tune_sr.compression.parts import training_only_ids
from tune_sr.compression.weights import LAYERS, matrices
from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import Images, flatten
from tune_sr.errors import InputError, listing
from tune_sr.support.nested import map_tensors, tensors_in

_TABLES = (nn.Embedding, nn.EmbeddingBag)  # no products: the next layer rounds what they give
_NORM_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


class _Watcher(TorchFunctionMode):
    """Records what flows into and out of each product and each normalisation.

    It keeps every tensor alive, so that an id stands for its tensor.
    """

    def __init__(self, layers: dict[str, nn.Module], norms: dict[str, Any], events: Images) -> None:
        super().__init__()
        self.products: dict[str, list[tuple[Product, Tensor]]] = defaultdict(list)  # with their results
        self.normalised: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # inputs and outputs
        self.uses: Counter[int] = Counter()
        self.firsts: set[str] = set()  # the layers that read nothing from another layer
        self.input_readers: set[str] = set()  # those that read inputs, perhaps beside another layer's results
        self.misused: set[str] = set()
        self._from_layers: set[int] = set()
        self._from_inputs = {id(tensor) for tensor in tensors_in(events)}  # by a way through no layer
        self._owners = {id(layer.weight): name for name, layer in layers.items()}
        self._norms = {id(norm.running_var): (name, norm) for name, norm in norms.items()}
        self._running: list[str] = []
        self._alive: list[Tensor] = []

    def watch(self, name: str, layer: nn.Module, stack: ExitStack) -> None:
        def before(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            self._running.append(name)
            if not inputs:
                self.misused.add(name)

        def after(*_: object) -> None:
            self._running.pop()

        stack.enter_context(layer.register_forward_pre_hook(before))
        stack.enter_context(layer.register_forward_hook(after, prepend=True))
        stack.enter_context(intercepting_products(layer, partial(self._multiply, name)))

    def _multiply(self, name: str, product: Product) -> Tensor:
        if id(product.input) not in self._from_layers:
            self.firsts.add(name)
        if id(product.input) in self._from_inputs:
            self.input_readers.add(name)
        output = product.compute()
        self.products[name].append((product, output))
        self._from_layers.add(id(output))
        self._from_inputs.discard(id(output))
        return output

    def _note_normalisation(self, arguments: dict[str, Any], output: Tensor) -> None:
        """Record the call if it is what the module's own statistics, parameters and `eps` describe."""
        name, norm = self._norms.get(id(arguments["running_var"]), ("", None))
        if norm is None or arguments["training"] or arguments["eps"] != norm.eps:
            return
        stored = norm._buffers | norm._parameters
        if all(key in stored and arguments[key] is stored[key] for key in _NORM_ARGUMENTS[1:5]):
            self.normalised[name].append((arguments["input"], output))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        given = list(tensors_in((args, kwargs)))
        results = given[:1] if name == "__setitem__" else list(tensors_in(output))
        if not results or "dropout" in name:  # outside training, it returns its input
            return output
        self._alive += given + results
        self.uses.update(map(id, given))
        owners = {self._owners[id(tensor)] for tensor in given if id(tensor) in self._owners}
        self.misused |= owners - set(self._running)
        if not self._from_layers.isdisjoint(map(id, given)):
            self._from_layers.update(map(id, results))
        if not self._from_inputs.isdisjoint(map(id, given)):  # a mask holds nothing of the inputs' scale
            self._from_inputs.update(id(tensor) for tensor in results if tensor.dtype != torch.bool)
        if func is functional.batch_norm:
            self._note_normalisation(dict(zip(_NORM_ARGUMENTS, args, strict=False)) | kwargs, output)
        return output


@torch.no_grad()
def find_sites(model: nn.Module, events: Images) -> list[Site]:
    """Return the layers to quantise, in call order.

    The model must be in eval mode. Raises InputError, naming the layer, if one cannot be quantised.
    """
    modules = dict(model.named_modules())
    layers: dict[str, Any] = {name: one for name, one in modules.items() if isinstance(one, LAYERS)}
    norms = {name: one for name, one in modules.items() if _can_be_neutralised(one)}
    _refuse_other_weights(model, layers)
    inputs = map_tensors(events, torch.clone)  # the model may change them in place
    watcher = _Watcher(layers, norms, inputs)
    with ExitStack() as stack:
        for name, layer in layers.items():
            watcher.watch(name, layer, stack)
        with watcher:
            returned = call(model, inputs)
    watcher.uses.update(map(id, tensors_in(returned)))
    _refuse_other_products(layers, watcher)
    sites = [_site(name, layers[name], watcher, len(flatten(events))) for name in watcher.products]
    if not sites:
        raise InputError("quantization: the model calls no Linear or convolution layer.")
    return _with_norms(sites, layers, norms, watcher)


def _overrides(module: nn.Module, *methods: str) -> bool:
    """Return whether a subclass, or the object itself, replaces one of these methods of torch's class."""
    base = next(kind for kind in (*LAYERS, *NORMS) if isinstance(module, kind))
    return any(
        name in vars(module) or getattr(type(module), name, None) is not getattr(base, name, None)
        for name in methods
    )


def _can_be_neutralised(module: Any) -> bool:
    """Return whether this is a batch normalisation that `reset_parameters` turns into the identity."""
    return (
        isinstance(module, NORMS)
        and module.running_var is not None
        and module.track_running_stats
        and not _overrides(module, "reset_parameters", "reset_running_stats")
    )


def _refuse_other_weights(model: nn.Module, layers: dict[str, Any]) -> None:
    undeployed = training_only_ids(model)
    layers = {name: one for name, one in layers.items() if not set(map(id, one.parameters())) <= undeployed}
    for name, layer in layers.items():
        if parametrize.is_parametrized(layer):
            raise InputError(
                f"quantization: {named(name)} has a parametrisation, such as weight normalisation, so it "
                "would multiply by values in float. Take it off with "
                "torch.nn.utils.parametrize.remove_parametrizations."
            )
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


def _refuse_other_products(layers: dict[str, Any], watcher: _Watcher) -> None:
    if watcher.misused:
        raise InputError(
            f"quantization: the model uses the weight of {listing(sorted(watcher.misused))} other than by "
            "calling the layer with its input, so that product would stay in float. Write layer(x)."
        )
    for name, layer in layers.items():
        products = watcher.products.get(name, [])
        if watcher.uses[id(layer.weight)] and not products:
            raise InputError(
                f"quantization: the product of {named(name)} would stay in float, since its forward "
                "does not pass its weight to F.linear or to a convolution. Call super().forward(x) in it."
            )
        if not all(_keeps_grid(product.weight, layer.weight) for product, _ in products):
            raise InputError(
                f"quantization: {named(name)} computes new weights in its forward, as by standardising "
                "them, so it would multiply by values in float. Use a layer that multiplies by its weight "
                "as it is stored."
            )


def _keeps_grid(used: Tensor, stored: Tensor) -> bool:
    """Return whether `used` is the stored weight, but for a mask and for one factor on the whole."""
    if used.shape != stored.shape:
        return False
    factors = (used / stored)[(used != 0) & ~used.isnan()]
    return not len(factors) or torch.allclose(factors, factors[0], rtol=1e-5, atol=0)


def _site(name: str, layer: Any, watcher: _Watcher, events: int) -> Site:
    is_transposed = getattr(layer, "transposed", False)  # then the weight's first axis is the input's
    values = sum((one.input if is_transposed else output).numel() for one, output in watcher.products[name])
    return Site(
        name,
        is_first=name in watcher.firsts,
        positions=values / len(layer.weight) / events,
        has_own_forward=_overrides(layer, "forward", "_conv_forward"),
        has_input_scales=name in watcher.firsts | watcher.input_readers,
    )


def _with_norms(
    sites: list[Site], layers: dict[str, Any], norms: dict[str, Any], watcher: _Watcher
) -> list[Site]:
    """Fold a normalisation where a tensor goes straight from it to a product, or back, and nowhere else."""
    free = {
        name: calls[0]
        for name, calls in watcher.normalised.items()
        if _are_used_once(watcher, *norms[name].parameters(), *norms[name].buffers())
    }
    foldable = [site for site in sites if _takes_a_fold(layers[site.layer], site, watcher)]
    found = {site.layer: site for site in sites}
    reading = {id(read): name for name, (read, _) in free.items()}
    for site in foldable:
        output = watcher.products[site.layer][0][1]
        if id(output) in reading and _joins(layers[site.layer], output, watcher):
            del free[reading[id(output)]]
            found[site.layer] = replace(site, norm_after=reading[id(output)])
    # The rounding moves ahead of such a normalisation, so neither module may compute anything else.
    writing = {id(out): name for name, (_, out) in free.items() if not _overrides(norms[name], "forward")}
    for site in foldable:
        layer, read = layers[site.layer], watcher.products[site.layer][0][0].input
        # Ahead of a first layer it is the inputs' standardisation. Zero padding would not get its shift.
        is_foldable = not (site.is_first or site.has_own_forward or _pads(layer))
        if is_foldable and id(read) in writing and _joins(layer, read, watcher):
            found[site.layer] = replace(found[site.layer], norm_before=writing[id(read)])
    return list(found.values())


def _takes_a_fold(layer: Any, site: Site, watcher: _Watcher) -> bool:
    """Return whether the layer's weight and bias serve one product as they are, and nothing else."""
    (product, _), *further = watcher.products[site.layer]
    is_own = product.weight is layer.weight and product.bias is layer.bias
    return is_own and not further and _are_used_once(watcher, layer.weight, layer.bias)


def _are_used_once(watcher: _Watcher, *tensors: Tensor | None) -> bool:
    return all(watcher.uses[id(tensor)] <= 1 for tensor in tensors)


def _joins(layer: Any, tensor: Tensor, watcher: _Watcher) -> bool:
    return watcher.uses[id(tensor)] == 1 and tensor.ndim == layer.weight.ndim


def _pads(layer: Any) -> bool:
    if isinstance(layer, nn.Linear):
        return False
    return layer.transposed or (layer.padding != "valid" and any(layer.padding))
