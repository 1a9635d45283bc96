"""Find the layers to quantise, and the batch normalisations that fold into them, in the model's graph."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from tune_sr.compression.fixed_point.attention import expose_projections
from tune_sr.compression.fixed_point.products import Product, intercepting_products
from tune_sr.compression.fixed_point.sites import NORMS, Site, named
from tune_sr.compression.parts import training_only_ids
from tune_sr.compression.weights import LAYERS, matrices
from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import Images
from tune_sr.errors import InputError, listing
from tune_sr.graph.capture import capture
from tune_sr.graph.nodes import Graph, Node
from tune_sr.graph.ops import Kind
from tune_sr.graph.passes.count import positions
from tune_sr.graph.passes.normalisation import STATISTICS

_TABLES = (nn.Embedding, nn.EmbeddingBag)  # They multiply nothing, and the next layer rounds what they give.


def find_sites(model: nn.Module, events: Images) -> list[Site]:
    """Return the layers to quantise, in call order.

    The model must be in eval mode. Raises InputError, naming the layer, if one cannot be quantised.
    """
    expose_projections(model)
    layers: dict[str, Any] = {name: one for name, one in model.named_modules() if isinstance(one, LAYERS)}
    _refuse_other_weights(model, layers)
    graph = _captured(model, layers, events)
    products = _products(graph, layers)
    if not products:
        raise InputError("quantization: the model calls no Linear or convolution layer.")
    calls = {node for own in products.values() for node in own}
    hidden, raw = graph.after(calls.__contains__), set(graph.inputs)
    for node in graph.nodes:  # The inputs keep their scale up to a layer, except in a mask.
        if node not in calls and node.type.dtype is not torch.bool and not raw.isdisjoint(node.sources):
            raw.add(node)
    sites = [
        Site(
            name,
            is_first=any(node["input"] not in hidden for node in own),
            positions=sum(map(positions, own)) / graph.inputs[0].shape[0],
            has_own_forward=_overrides(layers[name], "forward", "_conv_forward"),
            has_input_scales=any(node["input"] not in hidden or node["input"] in raw for node in own),
        )
        for name, own in products.items()
    ]
    return _with_norms(model, sites, products, graph)


def _captured(model: nn.Module, layers: dict[str, Any], events: Images) -> Graph:
    """Return the model's graph, with each layer's product written as training will intercept it."""
    faults: list[InputError] = []  # The model might catch an error that is raised within it.

    def check_call(name: str, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        faults.extend([] if inputs else [_misused([name])])

    def multiply(name: str, product: Product) -> Tensor:
        used[name].append(product.weight)
        return product.compute()

    used: dict[str, list[Tensor]] = {name: [] for name in layers}
    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(check_call, name)))
            stack.enter_context(intercepting_products(layer, partial(multiply, name)))
        graph = capture(partial(call, model), events, layers)
    if faults:
        raise faults[0]
    for name, weights in used.items():
        if not all(_keeps_grid(weight.detach(), layers[name].weight.detach()) for weight in weights):
            raise InputError(
                f"quantization: {named(name)} computes new weights in its forward, as by standardising "
                "them, so it would multiply by values in float. Use a layer that multiplies by its weight "
                "as it is stored."
            )
    return graph


def _misused(names: list[str]) -> InputError:
    return InputError(
        f"quantization: the model uses the weight of {listing(names)} other than by "
        "calling the layer with its input, so that product would stay in float. Write layer(x)."
    )


def _products(graph: Graph, layers: dict[str, Any]) -> dict[str, list[Node]]:
    """Return the nodes that multiply by each layer's weight. Refuse a weight that is used otherwise."""
    names = {id(layer.weight): name for name, layer in layers.items()}
    constants = (node for node in graph.nodes if node.op == "constant")
    owners = {node: names[id(node.value)] for node in constants if id(node.value) in names}
    uses = ((owners[one], node) for node in graph.nodes for one in node.sources if one in owners)
    if outside := {name for name, node in uses if name not in node.modules}:
        raise _misused(sorted(outside))
    products: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node.kind is Kind.LAYER and node["weight"] in owners:
            products.setdefault(owners[node["weight"]], []).append(node)
        elif made_from := [owners[one] for one in node.sources if owners.get(one) in node.modules]:
            owners[node] = made_from[0]  # A layer's forward may mask, scale or transpose its weight.
    for name in (name for name in layers if name in owners.values() and name not in products):
        raise InputError(
            f"quantization: the product of {named(name)} would stay in float, since its forward "
            "does not pass its weight to F.linear or to a convolution. Call super().forward(x) in it."
        )
    return products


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
    held = {name: list(one.parameters()) or [one.weight] for name, one in layers.items()}
    layers = {name: one for name, one in layers.items() if not set(map(id, held[name])) <= undeployed}
    for name, layer in layers.items():
        if parametrize.is_parametrized(layer):
            raise InputError(
                f"quantization: {named(name)} has a parametrisation, such as weight normalisation, so it "
                "would multiply by values in float. Take it off with "
                "torch.nn.utils.parametrize.remove_parametrizations."
            )
    weights = Counter(id(layer.weight) for layer in layers.values())
    tables = {id(module.weight) for module in model.modules() if isinstance(module, _TABLES)}
    others = [name for name, matrix in matrices(model).items() if id(matrix) not in (*weights, *tables)]
    others += [name for name, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule)]
    if others:
        raise InputError(
            "quantization: serves plain Linear, convolution and attention layers, "
            f"and {listing(others, 3)} would stay in "
            "float. Recurrent layers, weight normalisation and TorchScript are not supported."
        )
    for name, layer in layers.items():
        if weights[id(layer.weight)] > 1 or id(layer.weight) in tables:
            raise InputError(f"quantization: {name} shares its weight with another layer. Give each its own.")
        if layer.weight.dtype != torch.float32:
            raise InputError(f"quantization: the weight of {name} is {layer.weight.dtype}. Make it float32.")


def _keeps_grid(used: Tensor, stored: Tensor) -> bool:
    """Return whether `used` is the stored weight, but for a mask and for one factor on the whole."""
    if used.shape != stored.shape:
        return False
    factors = (used / stored)[(used != 0) & ~used.isnan()]
    return not len(factors) or torch.allclose(factors, factors[0], rtol=1e-5, atol=0)


def _with_norms(
    model: nn.Module, sites: list[Site], products: dict[str, list[Node]], graph: Graph
) -> list[Site]:
    """Fold a normalisation where a tensor goes straight from it to a product, or back, and nowhere else."""
    uses, modules = graph.uses(), dict[str, Any](model.named_modules())

    def is_only_user(node: Node, module: nn.Module, names: tuple[str, ...]) -> bool:
        """Return whether these arguments are the module's own tensors, which no other node reads."""
        stored = module._buffers | module._parameters
        given = {name: node[name] and node[name].arguments.get("value", False) for name in names}
        is_own = all(name in stored and given[name] is stored[name] for name in names)
        return is_own and all(uses[node[name]] <= 1 for name in names)

    norms = {id(one.running_var): name for name, one in modules.items() if _can_be_neutralised(one)}
    free: dict[Node, str] = {}
    for node in (node for node in graph.nodes if node.op == "batch_norm" and not node["training"]):
        name = norms.get(id(node["running_var"].arguments.get("value")), "")
        if name and node["eps"] == modules[name].eps and is_only_user(node, modules[name], STATISTICS):
            free[node] = name
    found, foldable = {site.layer: site for site in sites}, {}
    for name, (node, *further) in products.items():
        has_channels_second = len(node.shape) == len(node["weight"].shape)
        if has_channels_second and not further and is_only_user(node, modules[name], ("weight", "bias")):
            foldable[name] = node
    reading = {norm["input"]: norm for norm in free}
    for name, node in foldable.items():
        if node in reading and uses[node] == 1:
            found[name] = replace(found[name], norm_after=free.pop(reading[node]))
    for name, node in foldable.items():
        site, norm = found[name], free.get(node["input"])
        # Ahead of a first layer it is the inputs' standardisation. Zero padding would not get its shift.
        if norm is None or site.is_first or uses[node["input"]] > 1 or _pads(modules[name]):
            continue
        # The rounding moves ahead of the normalisation, so neither module may compute anything else.
        if not (site.has_own_forward or _overrides(modules[norm], "forward")):
            found[name] = replace(site, norm_before=norm)
    return list(found.values())


def _pads(layer: Any) -> bool:
    if isinstance(layer, nn.Linear):
        return False
    return layer.transposed or (layer.padding != "valid" and any(layer.padding))
