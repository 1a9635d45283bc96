"""Spell out a quantised model's rounding in operations that C has.

Most hidden values are exact in float32. Long sums and the inputs' standardisation are not, so they become
formulas in double, as in the model. Otherwise a value would now and then land on the next step.

A `formula` node computes each feature as the C expression `text`. That reads `nn_in(k)`, the source's feature
`inputs[feature, k]`, and `p[k]`, the number `parameters[feature, k]`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from tune_sr.graph.nodes import Graph, Node
from tune_sr.graph.passes.per_event import affine, gather_features, of_each_feature
from tune_sr.graph.passes.ranges import weight_and_bias

_IN_DOUBLE = {
    **{name: f"{name}(@)" for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "asinh")},
    "abs": "fabs(@)",
    "sign": "nn_sign_of(@)",
    "square": "pow(@, 2)",
    "reciprocal": "(1 / @)",
    "relu": "nn_within(@, 0, INFINITY)",
}


@dataclass(frozen=True)
class _Piece:
    """One expression for some features. Arrays of integers stand for inputs, and others for constants."""

    places: np.ndarray  # These rising positions are among the features that were asked for.
    parts: tuple[str | np.ndarray, ...]

    def at(self, places: np.ndarray) -> tuple[str | np.ndarray, ...]:
        chosen = np.searchsorted(self.places, places)
        return tuple(part if isinstance(part, str) else part[chosen] for part in self.parts)


class _NoFormula(Exception):
    pass


def _grid(node: Node) -> list[np.ndarray]:
    return [of_each_feature(node, name) for name in ("step", "low", "high")]


def _pieces(node: Node, features: np.ndarray) -> list[_Piece]:
    everywhere = np.arange(len(features))
    if node.op in ("input", "constant"):
        part = features if node.op == "input" else node.value.numpy().ravel()[features]
        return [_Piece(everywhere, (part,))]
    if node.op == "gather_features":
        found, indices = [], node["indices"][features]
        for source in node.sources:
            if len(own := np.flatnonzero((indices >= 0) & (indices < source.type.size))):
                found += [replace(piece, places=own[piece.places]) for piece in _pieces(source, indices[own])]
            indices = indices - source.type.size
        return found
    if node.op in ("add", "mul"):
        left, right = (_pieces(source, features) for source in node.sources)
        return _paired(left, " + " if node.op == "add" else " * ", right)
    before, after = (_Piece(everywhere, parts) for parts in _around(node, features))
    inner = _pieces(node.sources[0], features)
    return [_Piece(one.places, (*before.at(one.places), *one.parts, *after.at(one.places))) for one in inner]


def _around(node: Node, features: np.ndarray) -> list[tuple[str | np.ndarray, ...]]:
    """Return the parts of the node's expression that stand before its source, and those after it."""
    if node.op == "affine":
        return [("(",), (" * ", node["scale"][features] + 0.0, " + ", node["shift"][features] + 0.0, ")")]
    if node.op == "quantize":
        step, low, high = (part[features] for part in _grid(node))
        return [("nn_on_grid(",), (", ", step, ", ", low, ", ", high, ")")]
    if node.op == "clamp":
        low, high = (
            sign + "INFINITY" if x is None or np.isinf(x) else repr(x)
            for sign, x in (("-", node["min"]), ("", node["max"]))
        )
        return [("nn_within(",), (f", {low}, {high})",)]
    if node.op not in _IN_DOUBLE:
        raise _NoFormula
    return [(text,) for text in _IN_DOUBLE[node.op].split("@")]


def _paired(left: Sequence[_Piece], sign: str, right: Sequence[_Piece]) -> list[_Piece]:
    shared = [(np.intersect1d(one.places, other.places), one, other) for one in left for other in right]
    return [_Piece(at, ("(", *one.at(at), sign, *other.at(at), ")")) for at, one, other in shared if len(at)]


def _formula(piece: _Piece, source: Node) -> Node:
    inputs: list[np.ndarray] = []
    parameters: list[np.ndarray] = []
    text = ""
    for part in piece.parts:
        if isinstance(part, str):
            text += part
        elif part.dtype.kind == "i":
            text += f"nn_in({len(inputs)})"
            inputs.append(part)
        elif not np.isfinite(part).all():
            raise _NoFormula
        elif (part == part[0]).all():
            text += repr(float(part[0]))
        else:
            text += f"p[{len(parameters)}]"
            parameters.append(part)
    count = len(piece.places)
    read, numbers = (np.reshape(columns, (len(columns), count)).T for columns in (inputs, parameters))
    arguments = {"self": source, "text": text, "inputs": read.astype(int), "parameters": numbers}
    return Node("formula", arguments, source.changed((None, count)).type)


def _in_double(node: Node, start: Node) -> Node:
    pieces = _pieces(node, np.arange(node.type.size))
    order = np.argsort(np.concatenate([piece.places for piece in pieces])).reshape(node.shape[1:])
    return gather_features([_formula(piece, start) for piece in pieces], order, node)


def _in_float(node: Node) -> Node:
    step, low, high = (part.reshape(node.shape[1:]) for part in _grid(node))

    def then(source: Node, op: str, **bounds: float) -> Node:
        return Node(op, {"self": source, **bounds}, node.type)

    steps = then(affine(node["values"], 1 / step, 0), "nearest")
    if node.type.fixed and node.type.fixed.is_uniform:
        return affine(then(steps, "clamp", min=(low / step).flat[0], max=(high / step).flat[0]), step, 0)
    # A C function has one bound for all features, so two ReLUs clamp each feature to its own range.
    above_low = then(affine(steps, 1, -low / step), "relu")
    return affine(then(affine(above_low, -1, (high - low) / step), "relu"), -step, high)


def _long_sums(node: Node) -> Node:
    """Sum each unit's nonzero products in double, and round the sum to the one grid of all units."""
    layer = node["values"]
    weight, bias = (part.numpy() for part in weight_and_bias(layer))
    terms = max(1, int(np.count_nonzero(weight, axis=1).max()))
    inputs = np.argsort(weight == 0, axis=1, kind="stable")[:, :terms]
    numbers = np.column_stack([np.take_along_axis(weight, inputs, 1), bias])
    rows = np.arange(0, layer["input"].type.size, weight.shape[1])
    bounds = ", ".join(repr(float(part[0])) for part in _grid(node))
    arguments = {
        "self": layer["input"],
        "text": f"nn_on_grid(nn_long_sum((float *)x + lane, lanes, from, p, {terms}), {bounds})",
        "inputs": (rows[:, None, None] + inputs).reshape(-1, terms),
        "parameters": np.tile(numbers, (len(rows), 1)),
    }
    return Node("formula", arguments, node.type)


def spell_out_rounding(graph: Graph) -> Graph:
    """Return a graph in the form of `per_event` without its `quantize` nodes."""

    def spelt_out(_: Node, node: Node) -> Node:
        if node.op != "quantize":
            return node
        if node.type.dtype is torch.float64:
            if node["values"].op == "linear" and node.type.fixed and node.type.fixed.is_uniform:
                return _long_sums(node)
            with suppress(_NoFormula):
                return _in_double(node, graph.inputs[0])
        return _in_float(node)

    return graph.rewritten(spelt_out)
