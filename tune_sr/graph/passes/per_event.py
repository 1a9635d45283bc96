"""Rewrite a graph for the targets that compute one event at a time, such as C and firmware.

The result has one input and one output, which hold all features of an event in turn. The first axis of every
tensor is the events. No node broadcasts, softmax and sums run along the last axis, and it has two operations
of its own:

affine            `self * scale + shift` stands for all arithmetic with constants.
gather_features   `indices` into the flattened `tensors` of an event stand for any chain of movements.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tune_sr.graph.nodes import Graph, Node, UnsupportedError, aten_node, constant
from tune_sr.graph.ops import Kind
from tune_sr.graph.passes.normalisation import as_affine
from tune_sr.graph.passes.ranges import infer_ranges, is_plain_layer
from tune_sr.graph.types import TensorType

_EVENTS = 3  # Movements are tried on a batch of this size.
_ACROSS = "across the events of a batch"


def per_event(graph: Graph) -> Graph:
    """Return the rewritten graph with its ranges. Raises UnsupportedError for what has no such form."""
    if graph.escapes:
        raise UnsupportedError(graph.escapes[0])
    features, sizes = _Features(), [node.type.size for node in graph.inputs]
    start = Node("input", {}, TensorType((None, sum(sizes)), graph.inputs[0].type.dtype))
    for node, numbers in zip(graph.inputs, features.number(start).split(sizes, 1), strict=True):
        features.numbers[node] = numbers.reshape(_EVENTS, *node.shape[1:])
    for node in graph.nodes:
        features.add(node)
    outputs = torch.cat([features.of(node).reshape(_EVENTS, -1) for node in graph.outputs], 1)
    return infer_ranges(Graph.between([start], [features.node(outputs, graph.outputs[0])]))


def affine(source: Node, scale: Any, shift: Any) -> Node:
    """Return the node for `source * scale + shift`. It holds both as arrays with a value for each feature."""
    scale, shift = (np.broadcast_to(part, source.shape[1:]).ravel() for part in (scale, shift))
    return Node("affine", {"self": source, "scale": scale, "shift": shift}, source.changed().type)


def gather_features(sources: Sequence[Node], indices: np.ndarray, like: Node) -> Node:
    """Return the node that picks these features of its sources, in the shape of `indices`."""
    kind = TensorType((None, *indices.shape), like.type.dtype)
    return Node("gather_features", {"tensors": list(sources), "indices": indices.ravel()}, kind)


def of_each_feature(node: Node, name: str) -> np.ndarray:
    """Return a constant argument of an elementwise node, with one value for each feature."""
    return np.broadcast_to(node[name].value.double().numpy(), node.shape[1:]).ravel()


def _of_one_event(values: Tensor, rank: int) -> Tensor:
    """Return a constant that broadcasts over a tensor of this rank, without an axis for the events."""
    if values.ndim >= rank and (values.ndim > rank or (values != values[:1]).any()):
        raise UnsupportedError("a constant that differs between the events of a batch")
    return values[0] if values.ndim == rank else values


def _plain_elementwise(node: Node) -> Node:
    """Return the node without `sub` and `div`, and with numbers in place of a function's constant tensors."""
    first, *others = node.sources
    if node.op == "sub":
        return aten_node("add", node, self=first, other=affine(others[0], -1, 0))
    if node.op == "div" and not node.arguments.get("rounding_mode"):
        inverse = aten_node("reciprocal", node, self=node["other"])
        if first.is_constant:
            return affine(inverse, _of_one_event(first.value, len(node.shape)).numpy(), 0)
        return aten_node("mul", node, self=first, other=inverse)
    if node.op in ("add", "mul", "quantize"):
        return node
    if first.is_constant or not all(one.is_constant and one.type.size == 1 for one in others):
        raise UnsupportedError(f"{node.called_as} with a tensor as its parameter")
    return node.reading({first: first} | {one: one.value.item() for one in others})


class _Features:
    """Number each element as `feature * _EVENTS + event`, and move the numbers as the graph moves values."""

    def __init__(self) -> None:
        self.numbers: dict[Node, Tensor] = {}
        self._values: dict[Node, Tensor] = {}  # These nodes depend on no input.
        self._nodes: list[Node] = []
        self._starts = [0]

    def number(self, node: Node) -> Tensor:
        """Return new numbers for the elements of a rewritten node."""
        features = self._starts[-1] + torch.arange(node.type.size, dtype=torch.float64)
        self._nodes.append(node)
        self._starts.append(self._starts[-1] + node.type.size)
        return (features * _EVENTS + torch.arange(_EVENTS)[:, None]).reshape(_EVENTS, *node.shape[1:])

    def of(self, node: Node) -> Tensor:
        """Return the numbers of an original node. One that depends on no input becomes a constant."""
        if node not in self.numbers:
            values = self._values[node]
            if values.shape[:1] != (_EVENTS,):
                raise UnsupportedError(f"an operation {_ACROSS}")
            one = constant(_of_one_event(values, values.ndim).detach().double())
            self.numbers[node] = self.number(one.changed((None, *one.shape)))
        return self.numbers[node]

    def node(self, numbers: Tensor, like: Node) -> Node:
        """Return a rewritten node whose elements have these numbers."""
        if numbers.shape[:1] != (_EVENTS,):
            raise UnsupportedError(f"a tensor whose first axis is not the events, as {_ACROSS}")
        rows = numbers.reshape(_EVENTS, -1).long().numpy()
        features = rows[0] // _EVENTS
        if (rows != features * _EVENTS + np.arange(_EVENTS)[:, None]).any():
            raise UnsupportedError(f"an operation {_ACROSS}")
        owners = np.searchsorted(self._starts, features, side="right") - 1
        used, positions = np.unique(owners, return_inverse=True)
        sources = [self._nodes[owner] for owner in used]
        starts = np.cumsum([0, *(source.type.size for source in sources)])[:-1]
        offsets = starts - [self._starts[owner] for owner in used]
        indices = (features + offsets[positions]).reshape(numbers.shape[1:])
        is_whole = len(sources) == 1 and sources[0].shape[1:] == indices.shape
        if is_whole and np.array_equal(indices.ravel(), np.arange(indices.size)):
            return sources[0]
        return gather_features(sources, indices, like)

    def add(self, node: Node) -> None:
        variable = [source for source in node.sources if source not in self._values]
        if node.op == "full_like":
            filled = node.compute({node["self"]: self.of(node["self"])}, _EVENTS)
            self._values[node] = filled.to(node.type.dtype)
        elif not variable:
            self._values[node] = node.compute(self._values, _EVENTS)
        elif node.op == "cast" and node.type.dtype in (torch.float32, torch.float64):
            self.numbers[node] = self.numbers[variable[0]]
        elif node.kind is Kind.MOVEMENT:
            moved = dict.fromkeys(node.sources[: 1 if node.op.startswith("index") else None])
            if any(source not in moved for source in variable):
                raise UnsupportedError(f"{node.called_as} by computed positions")
            given = {one: self.of(one) if one in moved else self._values[one] for one in node.sources}
            self.numbers[node] = node.compute(given, _EVENTS)
        elif node.op in ("softmax", "log_softmax", "sum", "mean"):
            self.numbers[node] = self._along_last_axis(node)
        else:
            known = {one: one if one in variable else constant(self._values[one]) for one in node.sources}
            self.numbers[node] = self.number(self._rewritten(node.reading(known), variable))

    def _rewritten(self, node: Node, variable: list[Node]) -> Node:
        name, rank, parts = node.called_as, len(node.shape), as_affine(node)
        if node.op == "cast":
            raise UnsupportedError(f"values of the type {node.type.dtype}")
        is_known = node.kind in (Kind.ELEMENTWISE, Kind.POOLING) or is_plain_layer(node) or parts
        if not is_known or node.type.dtype is torch.bool:
            raise UnsupportedError(name)
        if not node.type.is_by_event or any(len(one.shape) != rank for one in variable):
            raise UnsupportedError(f"{name} {_ACROSS}")
        shape = (_EVENTS, *node.shape[1:]) if node.kind is Kind.ELEMENTWISE else [-1] * rank
        read = {one: self.node(self.numbers[one].expand(shape), one) for one in variable}
        if parts:
            return affine(read[parts[0]], *(_of_one_event(part, rank).numpy() for part in parts[1:]))
        node = node.reading({one: one for one in node.sources} | read)
        return _plain_elementwise(node) if node.kind is Kind.ELEMENTWISE else node

    def _along_last_axis(self, node: Node) -> Tensor:
        numbers, dims = self.numbers[node["self"]], node.arguments.get("dim")
        axes = [axis % numbers.ndim for axis in np.ravel([] if dims is None else dims).tolist()]
        if not axes or 0 in axes:
            raise UnsupportedError(f"{node.called_as} {_ACROSS}")
        last = list(range(-len(axes), 0))
        source = self.node(numbers.movedim(axes, last).flatten(-len(axes)), node)
        if "softmax" in node.op:
            return self.number(node.changed(source.shape, self=source, dim=-1)).movedim(-1, axes[0])
        total = aten_node("sum", node, source.shape[:-1], self=source, dim=[-1])
        total = affine(total, 1 / source.shape[-1], 0) if node.op == "mean" else total
        return self.number(total).reshape(_EVENTS, *node.shape[1:])
