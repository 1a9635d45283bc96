"""Spell out a quantised model's rounding in nodes that C has.

Most hidden values are exact in float32. Long sums and the inputs' standardisation are not, so they become
formulas in double, as in the model: otherwise a value would now and then land on the next step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tune_sr.export.trace import nodes
from tune_sr.export.trace.nodes import Function, Node, UnsupportedError

_IN_DOUBLE = {
    **{name: f"{name}(@)" for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh")},
    "abs": "fabs(@)",
    "sign": "nn_sign_of(@)",
    "square": "pow(@, 2)",
    "reciprocal": "(1 / @)",
    "relu": "nn_within(@, 0, INFINITY)",
    "at_least": "nn_within(@, {!r}, INFINITY)",
    "at_most": "nn_within(@, -INFINITY, {!r})",
}


@dataclass(frozen=True, eq=False)
class Formula(Node):
    """Each feature is `text` in double, of the inputs `nn_in(k)` and the numbers `p[k]`."""

    text: str
    inputs: np.ndarray  # (features, k): which of the source's features
    parameters: np.ndarray  # (features, k)


@dataclass(frozen=True)
class _Piece:
    """One expression for some features.

    An array of whole numbers stands for inputs, any other for constants.
    """

    places: np.ndarray  # rising, among the features that were asked for
    parts: tuple[str | np.ndarray, ...]

    def at(self, places: np.ndarray) -> tuple[str | np.ndarray, ...]:
        chosen = np.searchsorted(self.places, places)
        return tuple(part if isinstance(part, str) else part[chosen] for part in self.parts)


class _NoFormula(Exception):
    pass


def _pieces(node: Node, features: np.ndarray) -> list[_Piece]:
    everywhere = np.arange(len(features))
    if isinstance(node, nodes.Input | nodes.Constant):
        return [_Piece(everywhere, (features if isinstance(node, nodes.Input) else node.values[features],))]
    if isinstance(node, nodes.Select):
        found, indices = [], node.indices[features]
        for source in node.sources:
            own = np.flatnonzero((indices >= 0) & (indices < source.width))
            found += [replace(piece, places=own[piece.places]) for piece in _pieces(source, indices[own])]
            indices = indices - source.width
        return [piece for piece in found if len(piece.places)]
    if isinstance(node, nodes.Sum | nodes.Product) and len(node.sources) == 2:
        left, right = (_pieces(source, features) for source in node.sources)
        return _paired(left, " + " if isinstance(node, nodes.Sum) else " * ", right)
    around = _around(node, features)
    before, after = (_Piece(everywhere, parts) for parts in around)
    inner = _pieces(node.sources[0], features)
    return [_Piece(one.places, (*before.at(one.places), *one.parts, *after.at(one.places))) for one in inner]


def _around(node: Node, features: np.ndarray) -> list[tuple[str | np.ndarray, ...]]:
    """What stands before its source, and what after."""
    if isinstance(node, nodes.Affine):
        return [("(",), (" * ", node.scale[features], " + ", node.shift[features], ")")]
    if isinstance(node, nodes.Round):
        step, low, high = node.step[features], node.low[features], node.high[features]
        return [("nn_on_grid(",), (", ", step, ", ", low, ", ", high, ")")]
    if isinstance(node, nodes.Activation) and node.function.name in _IN_DOUBLE:
        return [
            (text,) for text in _IN_DOUBLE[node.function.name].format(*node.function.parameters).split("@")
        ]
    raise _NoFormula


def _paired(left: Sequence[_Piece], sign: str, right: Sequence[_Piece]) -> list[_Piece]:
    shared = [(np.intersect1d(one.places, other.places), one, other) for one in left for other in right]
    return [_Piece(at, ("(", *one.at(at), sign, *other.at(at), ")")) for at, one, other in shared if len(at)]


def _formula(piece: _Piece, source: Node) -> Formula:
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
    return Formula(count, (source,), text, read.astype(int), numbers)


def _in_double(node: nodes.Round) -> Node:
    pieces = _pieces(node, np.arange(node.width))
    source = next(one for one in nodes.in_order(node) if isinstance(one, nodes.Input))
    order = np.argsort(np.concatenate([piece.places for piece in pieces]))
    return nodes.Select(node.width, tuple(_formula(piece, source) for piece in pieces), order)


def _in_float(node: nodes.Round) -> Node:
    def then(
        source: Node, scale: np.ndarray | float, shift: np.ndarray | float, name: str, *bound: float
    ) -> Node:
        scaled = nodes.Affine(node.width, (source,), scale * np.ones(node.width), shift * np.ones(node.width))
        return nodes.Activation(node.width, (scaled,), Function(name, bound))

    low, high = node.low / node.step, node.high / node.step
    steps = then(node.sources[0], 1 / node.step, 0, "round")
    if node.is_uniform:
        kept = then(then(steps, 1, 0, "at_least", low[0]), 1, 0, "at_most", high[0])
        return nodes.Affine(node.width, (kept,), node.step, np.zeros(node.width))
    below_high = then(
        then(steps, 1, -low, "relu"), -1, high - low, "relu"
    )  # a function has one bound for all
    return nodes.Affine(node.width, (below_high,), -node.step, node.high)


def _long_sums(layer: nodes.Linear, grid: nodes.Round) -> Formula:
    """Sum each unit's nonzero products in double, and round the sum to the one grid of all units."""
    terms = max(1, int(np.count_nonzero(layer.weight, axis=1).max()))
    inputs = np.argsort(layer.weight == 0, axis=1, kind="stable")[:, :terms]
    numbers = np.column_stack([np.take_along_axis(layer.weight, inputs, 1), layer.bias])
    bounds = ", ".join(repr(float(part[0])) for part in (grid.step, grid.low, grid.high))
    text = f"nn_on_grid(nn_long_sum((float *)x + lane, lanes, from, p, {terms}), {bounds})"
    return Formula(layer.width, layer.sources, text, inputs, numbers)


def _spelt_out(node: nodes.Round) -> Node:
    if node.in_double and node.is_uniform:
        source = node.sources[0]
        if isinstance(source, nodes.Linear):
            return _long_sums(source, node)
        rows = [one for one in source.sources if isinstance(one, nodes.Linear)]
        if isinstance(source, nodes.Select) and len(rows) == len(source.sources):
            return replace(source, sources=tuple(_long_sums(row, node) for row in rows))
    try:
        return _in_double(node) if node.in_double else _in_float(node)
    except _NoFormula:
        return _in_float(node)


def for_c(output: Node) -> Node:
    """The same graph without `Round`. Raises UnsupportedError for a convolution or a pooling."""
    new: dict[Node, Node] = {}
    for node in nodes.in_order(output):
        if isinstance(node, nodes.Sliding):
            raise UnsupportedError(node.name)
        rebuilt = replace(node, sources=tuple(new[source] for source in node.sources))
        new[node] = _spelt_out(rebuilt) if isinstance(rebuilt, nodes.Round) else rebuilt
    return new[output]
