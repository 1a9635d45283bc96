"""Spell out a quantised model's rounding in operations that C has.

Most hidden values are exact in float32. Long sums and the inputs' standardisation are not, so they are
computed in double, as in the model. Otherwise a value would now and then land on the next step.

A `formula` node computes each feature as the C expression `text`, whose places `{0}`, `{1}` and so on hold
the same feature of its `operands`. A layer with a `grid` sums in double, and rounds to that step and those
bounds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from tune_sr.graph.nodes import Graph, Node
from tune_sr.graph.ops import Kind
from tune_sr.graph.passes.numbering import event_constant, gather_features
from tune_sr.graph.passes.per_event import affine, of_each_feature
from tune_sr.graph.types import TensorType

_FUNCTIONS = "abs sign square reciprocal relu sqrt exp expm1 log log1p tanh asinh sin cos"
# Each @ is an operand, in the order of the node's sources and then of `_constants`.
_IN_DOUBLE = {
    **{name: f"nn_double_{name}(@)" for name in _FUNCTIONS.split()},
    "add": "(@ + @)",
    "mul": "(@ * @)",
    "div": "(@ / @)",
    "where": "nn_double_where(@ != 0.0, @, @)",
    "affine": "(@ * @ + @)",
    "clamp": "nn_within(@, @, @)",
    "quantize": "nn_on_grid(@, @, @, @)",
}


class _Features(NamedTuple):
    """Some features of a node that a formula reads."""

    node: Node
    indices: np.ndarray


Part = str | np.ndarray | _Features  # An array holds a constant for each feature.


@dataclass(frozen=True)
class _Piece:
    """One expression for some features."""

    places: np.ndarray  # These rising positions are among the features that were asked for.
    parts: tuple[Part, ...]

    def at(self, places: np.ndarray) -> list[Part]:
        chosen = np.searchsorted(self.places, places)

        def cut(part: Part) -> Part:
            if isinstance(part, _Features):
                return _Features(part.node, part.indices[chosen])
            return part if isinstance(part, str) else part[chosen]

        return list(map(cut, self.parts))


def formula(text: str, operands: Sequence[Node], *, in_double: bool = False) -> Node:
    arguments = {"text": text, "operands": list(operands), "in_double": in_double}
    return Node("formula", arguments, TensorType(operands[0].shape, torch.float32))


def _grid(node: Node) -> list[np.ndarray]:
    return [of_each_feature(node, name) for name in ("step", "low", "high")]


def _constants(node: Node) -> list[np.ndarray]:
    """Return the operands of a node that are no nodes, each with a value for every feature."""
    if node.op == "clamp":
        bounds = (-np.inf, node["min"]), (np.inf, node["max"])
        return [np.full(node.type.size, widest if x is None else x, float) for widest, x in bounds]
    if node.op == "affine":
        return [node["scale"] + 0.0, node["shift"] + 0.0]
    return _grid(node) if node.op == "quantize" else []


def _pieces(node: Node, features: np.ndarray) -> list[_Piece]:
    """Return the expressions for these features. An operation that C lacks in double is read as a float."""
    everywhere = np.arange(len(features))
    if node.op == "constant":
        return [_Piece(everywhere, (node.value.numpy().ravel()[features],))]
    if node.op == "gather_features":
        found, indices = [], node["indices"][features]
        for source in node.sources:
            if len(own := np.flatnonzero((indices >= 0) & (indices < source.type.size))):
                found += [replace(piece, places=own[piece.places]) for piece in _pieces(source, indices[own])]
            indices = indices - source.type.size
        return found
    if node.op not in _IN_DOUBLE:
        return [_Piece(everywhere, (_Features(node, features),))]
    operands = [_pieces(source, features) for source in node.sources if not source.is_constant]
    operands += [[_Piece(everywhere, (values[features],))] for values in _constants(node)]
    first, *texts = _IN_DOUBLE[node.op].split("@")
    pieces = [_Piece(everywhere, (first,))]
    for operand, text in zip(operands, texts, strict=True):
        pieces = _followed_by(pieces, operand, text)
    return pieces


def _followed_by(left: Sequence[_Piece], right: Sequence[_Piece], text: str) -> list[_Piece]:
    shared = [(np.intersect1d(a.places, b.places, assume_unique=True), a, b) for a in left for b in right]
    return [_Piece(at, (*one.at(at), *other.at(at), text)) for at, one, other in shared if len(at)]


def _as_formula(piece: _Piece) -> Node:
    text, operands = "", list[Node]()
    for part in piece.parts:
        if isinstance(part, str):
            text += part
            continue
        text += f"{{{len(operands)}}}"
        if isinstance(part, _Features):
            operands.append(gather_features([part.node], part.indices, torch.float32))
        else:
            operands.append(event_constant(part))
    return formula(text, operands, in_double=True)


def _in_double(node: Node) -> Node:
    pieces = _pieces(node, np.arange(node.type.size))
    order = np.argsort(np.concatenate([piece.places for piece in pieces])).reshape(node.shape[1:])
    return gather_features(list(map(_as_formula, pieces)), order, torch.float32)


def _in_float(node: Node) -> Node:
    step, low, high = (part.reshape(node.shape[1:]) for part in _grid(node))
    steps = affine(node["values"], 1 / step, 0)
    if node.type.fixed and node.type.fixed.is_uniform:
        bounds = {"min": (low / step).flat[0], "max": (high / step).flat[0]}
        whole = Node("round", {"self": Node("clamp", {"self": steps, **bounds}, node.type)}, node.type)
    else:
        operands = [steps, event_constant(low / step), event_constant(high / step)]
        whole = formula("nn_round(nn_min({2}, nn_max({1}, {0})))", operands)
    return affine(whole, step, 0)


def spell_out_rounding(graph: Graph) -> Graph:
    """Return a graph in the form of `per_event` without its `quantize` nodes."""
    hidden = graph.after(lambda node: any(source.op == "quantize" for source in node.sources))

    def spelt_out(old: Node, node: Node) -> Node:
        if node.op != "quantize":
            return node
        if node.type.dtype is torch.float64:
            joined = old["values"].sources if old["values"].op == "gather_features" else []
            if old not in hidden or not hidden.issuperset(joined):  # It rounds some of the prepared inputs.
                return _in_double(node)
            if node["values"].kind is Kind.LAYER and node.type.fixed and node.type.fixed.is_uniform:
                return node["values"].changed(grid=[float(part[0]) for part in _grid(node)])
        return _in_float(node)

    return graph.rewritten(spelt_out)
