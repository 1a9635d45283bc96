"""Turn the graph of a quantised model into hls4ml's layers, from the rounding of the inputs to the output."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

import tune_sr.export.targets.hls4ml.layers as layers
import tune_sr.export.targets.hls4ml.merges as merges
from tune_sr.export.targets.hls4ml.layers import HlsLayer, HlsValue
from tune_sr.graph.nodes import Graph, Node, UnsupportedError
from tune_sr.graph.ops import Kind
from tune_sr.graph.passes.numbering import gather_features
from tune_sr.graph.passes.per_event import affine
from tune_sr.graph.types import FLOAT32_BITS, FixedType

_REFUSED = {
    "affine": "a scaling, or a batch normalisation that folds into no layer,",
    "softmax": "a softmax",
    "clamp": "clamping",
    "mul": "a product of its own values",
    "div": "a division (a sum times a power of two would be exact)",
}
_NAMES = {
    "InputLayer": "inputs",
    "FixedPointQuantizer": "round",
    "Conv2D": "conv",
    "BatchNormalization": "scale",
}
_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")


class HlsNetwork:
    """The layers for a graph of `passes.per_event`. Its `ports` are the nodes that prepare.py computes."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, graph.uses()
        self._inside = graph.after(lambda node: node.op == "quantize")
        self._values: dict[Node, HlsValue] = {}
        self._masks: dict[tuple, HlsLayer] = {}
        self.ports: list[tuple[Node, HlsValue]] = []
        self.layers: list[HlsLayer] = []
        # Taking the layers in turn keeps the recursion shallow.
        for node in (*(node for node in graph.layers() if node in self._inside), graph.outputs[0]):
            output = self._value(node)
            self._collect(output.layer)
        self.order = output.order  # It has the model's feature for each place of the output.
        self.ports.sort(key=lambda port: self.layers.index(port[1].layer))
        readers = Counter(source for layer in self.layers for source in layer.sources)
        self.is_branched = len(self.ports) > 1 or max(readers.values(), default=1) > 1
        kernels = [one.attributes["weight_data"] for one in self.layers if one.kind == "Conv2D"]
        if self.is_branched and any(kernel.shape[:2] != (1, 1) for kernel in kernels):
            raise UnsupportedError("convolutions with a skip connection, or with layers beside them")

    @property
    def is_unrolled(self) -> bool:
        """Whether all particles are computed at once, in one pipeline."""
        return self.is_branched or any("parallelization_factor" in one.attributes for one in self.layers)

    @property
    def can_stream(self) -> bool:
        """Whether images can go through pixel by pixel. Channels with widths of their own cannot."""
        kinds = {layer.kind for layer in self.layers}
        return "Conv2D" in kinds and "FixedPointQuantizer" not in kinds and not self.is_unrolled

    def _collect(self, layer: HlsLayer) -> None:
        if layer not in self.layers:
            for source in layer.sources:
                self._collect(source)
            layer.name = f"{_NAMES.get(layer.kind, layer.kind.lower())}{len(self.layers) or ''}"
            self.layers.append(layer)

    def _value(self, node: Node) -> HlsValue:
        if node not in self._inside:
            raise UnsupportedError("values that come from none of its layers, in its outputs or in a sum")
        if node not in self._values:
            self._values[node] = self._built(node)
        return self._values[node]

    def _built(self, node: Node) -> HlsValue:
        source = node.sources[0]
        if node.op == "quantize" and source not in self._inside:
            return self._input(node)
        if node.op == "quantize":
            return layers.rounded(self._value(source), node, may_fuse=self._is_private(source))
        if node.op == "gather_features":
            return merges.gathered(
                list(map(self._value, node.sources)), node["indices"], len(node.shape) == 2
            )
        if node.op == "relu":
            value = self._value(source)
            return value.then("Activation", replace(value.type, signed=False), activation="relu")
        if node.kind in (Kind.LAYER, Kind.POOLING):
            return (layers.weighted if node.kind is Kind.LAYER else layers.pooled)(self._value(source), node)
        if node.op in ("add", "sum", "amax"):
            value = self._added(node) if node.op == "add" else self._reduced(node)
            if node.op != "amax" and node.type.dtype is torch.float32 and value.type.bits > FLOAT32_BITS:
                raise UnsupportedError("a float32 sum that may need over 24 bits (add with .double())")
            return value
        if node.op == "affine" and (exponent := _exponent(node)) is not None:
            return merges.scaled(self._value(source), exponent)
        if masking := self._masking(node):
            value = self._value(masking[0])
            return merges.masked(value, self._mask(value, masking[1]))
        raise UnsupportedError(f"{_name_of(node)} between its layers")

    def _is_private(self, node: Node) -> bool:
        """Return whether only one node reads this one's layer."""
        is_view = node.op == "gather_features"
        return self._uses[node] == 1 and (not is_view or self._is_private(node.sources[0]))

    def _input(self, node: Node) -> HlsValue:
        kind, later = node.type.fixed, self._graph.after(lambda one: one is node)
        assert kind is not None
        readers = (
            one for one in self._graph.nodes if one in later and one.kind in (Kind.LAYER, Kind.POOLING)
        )
        first, size = next(readers, None), node.type.size
        shape: tuple[int, ...] = (size,)
        order = np.arange(size)
        if first and first.sources[0].type.size == size:
            if first.op != "linear":
                shape, order = layers.image_of(first.sources[0])
            elif (width := first.sources[0].shape[-1]) < size:
                shape = (1, size // width, width)
        value = self._port(node, shape, order, kind.enclosing())
        # prepare.py has rounded each input to its own scale, and an image streams only without a quantiser.
        is_enough = kind.is_uniform or (len(shape) > 1 and len(kind.bits.unique()) == 1)
        return value if is_enough and (kind.bits > 0).all() else layers.rounded_by_feature(value, node)

    def _port(self, node: Node, shape: tuple[int, ...], order: np.ndarray, kind: FixedType) -> HlsValue:
        layer = HlsLayer("InputLayer", [], shape, {"result": kind}, {"input_shape": list(shape)}, rounds=True)
        self.ports.append((node, HlsValue(layer, order)))
        return self.ports[-1][1]

    def _added(self, node: Node) -> HlsValue:
        whole, other = sorted(node.sources, key=_is_repeated)
        is_view = other.op == "gather_features" and len(other.sources) == 1 and _is_repeated(other)
        indices = other["indices"] if is_view else np.arange(other.type.size)
        return merges.added(self._value(whole), self._value(other.sources[0] if is_view else other), indices)

    def _reduced(self, node: Node) -> HlsValue:
        source = view = node.sources[0]
        if view.op == "gather_features" and len(view.sources) == 1:
            source = view.sources[0]
        masking = self._masking(source) if node.op == "sum" else None
        value = self._value(masking[0] if masking else source)
        mask = self._mask(value, masking[1]) if masking else None
        if view is not source:
            value = merges.gathered([value], view["indices"], is_vector=False)
        if view.shape[-1] != len(value.rows):
            raise UnsupportedError("a sum or a maximum that does not run over all particles or pixels")
        return merges.reduced(value, node.op, mask)

    def _masking(self, node: Node) -> tuple[Node, Node] | None:
        """Return the values and the flags, if the node keeps some values and sets the others to zero."""
        if node.op == "mul":
            flags, values = sorted(node.sources, key=self._inside.__contains__)
        elif node.op == "where" and _is_zero(node["other"]):
            flags, values = node["condition"], node["self"]
        elif node.op == "where" and _is_zero(node["self"]):
            flags, values = _negated(node["condition"]), node["other"]
        else:
            return None
        is_ahead = self._inside.isdisjoint(Graph.between([], [flags]).nodes)
        return (values, flags) if is_ahead and _is_flag(flags) else None

    def _mask(self, value: HlsValue, flags: Node) -> HlsLayer:
        """Return the port that has a flag for each row of the value."""
        is_view = flags.op == "gather_features"
        sources = flags.sources if is_view else [flags]
        indices = (flags["indices"] if is_view else np.arange(flags.type.size))[value.rows]
        if len(value.layer.shape) != 3 or (indices != indices[:, :1]).any():
            raise UnsupportedError("a mask that differs among the features of one particle")
        key = (*sources, *indices[:, 0])
        if key not in self._masks:
            node, bit = (
                gather_features(sources, indices[:, 0], flags.type.dtype),
                FixedType.spanning(1, 0, False),
            )
            self._masks[key] = self._port(node, value.layer.shape[:2], np.arange(len(indices)), bit).layer
        return self._masks[key]


def _name_of(node: Node) -> str:
    """Return what the model called. A function such as layer_norm has parts, whose scalings have no name."""
    part = node
    while part.op in ("affine", "gather_features"):
        part = part.sources[0]
    named = part if part.op in ("mul", "div") else node
    return _REFUSED.get(named.op, named.op) if named.called_as in ("", named.op) else named.called_as


def _exponent(affine: Node) -> float | None:
    """Return the exponent, if the node only multiplies all features by one power of two."""
    scale = affine["scale"]
    is_exact = (scale == scale[0]).all() and not affine["shift"].any() and math.frexp(scale[0])[0] == 0.5
    return math.log2(scale[0]) if is_exact else None


def _is_repeated(node: Node) -> bool:
    return node.op == "gather_features" and len(np.unique(node["indices"])) < node.type.size


def _is_zero(node: Node) -> bool:
    return node.op == "constant" and not node.value.any()


def _negated(flags: Node) -> Node:
    if flags.op == "gather_features":
        return flags.changed(tensors=list(map(_negated, flags.sources)))
    return affine(flags, -1, 1)


def _is_flag(node: Node) -> bool:
    """Return whether the node's values can only be 0 and 1."""
    if node.op in _COMPARISONS or node.type.dtype is torch.bool:
        return True
    is_negation = node.op == "affine" and (node["scale"] == -1).all() and (node["shift"] == 1).all()
    keeps_flags = is_negation or node.op in ("gather_features", "amax", "mul", "maximum", "minimum")
    return keeps_flags and all(map(_is_flag, node.sources))
