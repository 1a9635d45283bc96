"""Lower a graph to stages of numbered units.

Selecting, concatenating, scaling and shifting cost nothing: they end up in the sources and the weights of the
stage that reads them. Unit 0 is zero, and the inputs follow it.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

import numpy as np

from tune_sr.export.targets.c.rounding import spell_out_rounding
from tune_sr.graph.nodes import Graph, Node, UnsupportedError
from tune_sr.graph.passes import simplify
from tune_sr.graph.passes.normalisation import LARGE_SHIFT
from tune_sr.graph.passes.per_event import per_event
from tune_sr.graph.passes.ranges import weight_and_bias

_HEADERS = "".join(
    (Path(__file__).parent / "templates" / name).read_text() for name in ("functions.h", "vectors.h")
)
# Each function of one vector has the number of its parameters.
_FUNCTIONS = {
    name: rest.count(",")
    for name, rest in re.findall(r"NN_INLINE nn_floats nn_(\w+)\(nn_floats x([^)]*)\)", _HEADERS)
}
_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_EXPRESSIONS = {
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "where": "nn_where({0} != 0.0f, {1}, {2})",
    **{name: f"nn_{name}({{0}}, {{1}})" for name in ("maximum", "minimum", "pow", "atan2")},
    **{name: f"nn_flag({{0}} {sign} {{1}})" for name, sign in _COMPARISONS.items()},
}
_WIDEST_MAXIMUM = 8  # One expression compares at most this many values.


@dataclass(frozen=True)
class CFunction:
    """A function of templates/functions.h, with its arguments after the first."""

    name: str
    parameters: tuple[float, ...] = ()


class StageKind(Enum):
    INPUT = auto()
    WEIGHTED_SUM = auto()
    FORMULA = auto()
    ENTRY = auto()  # A unit is the entry of its row of `parameters` at the position that its source holds.


@dataclass(frozen=True, eq=False)
class Stage:
    """Units that are computed together, and then go through `functions` and the softmax."""

    kind: StageKind
    units: np.ndarray
    bias: np.ndarray
    # Each nonzero weight has an entry in these three arrays: the position in `units` that it adds to, which
    # rises, the unit that it reads, and its value.
    rows: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    functions: tuple[CFunction, ...] = ()
    softmax: str = ""  # It is "softmax", "log_softmax" or empty.
    # A formula is a C expression. `{x0}` is the unit's first source, and `{p0}` its first of `parameters`.
    formula: str = ""
    parameters: np.ndarray | None = None
    in_double: bool = False
    wraps: bool = False  # An entry's negative position counts from the end.
    is_layer: bool = False  # Other sums may read infinities, which a dense kernel's zeros would make NaN.
    grid: tuple[float, ...] = ()  # A sum in double is rounded to this step, within these two bounds.

    def keeping(self, positions: np.ndarray) -> "Stage":
        """Return the stage with only the units at these positions, in this order."""
        moved = np.full(len(self.units), -1)
        moved[positions] = np.arange(len(positions))
        rows = moved[self.rows]
        kept = np.flatnonzero(rows >= 0)
        kept = kept[np.argsort(rows[kept], kind="stable")]
        return replace(
            self,
            units=self.units[positions],
            bias=self.bias[positions],
            rows=rows[kept],
            sources=self.sources[kept],
            weights=self.weights[kept],
            parameters=None if self.parameters is None else self.parameters[positions],
        )

    @property
    def lengths(self) -> np.ndarray:
        """The number of weights of each unit."""
        return np.bincount(self.rows, minlength=len(self.units))


@dataclass(frozen=True, eq=False)
class Stages:
    stages: tuple[Stage, ...]  # The first holds the inputs that are read.
    outputs: np.ndarray  # Each output has a unit.
    count: int  # The units are numbered below it.


@dataclass(frozen=True, eq=False)
class _View:
    """A node's features, as units * scale + shift."""

    units: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    stage: int | None = None  # It is set if the units are this whole stage, and nothing else reads it.

    def at(self, indices: np.ndarray) -> "_View":
        if np.array_equal(indices, np.arange(len(self.units))):
            return self
        return _View(self.units[indices], self.scale[indices], self.shift[indices])

    @property
    def plain(self) -> bool:
        return bool((self.scale == 1).all() and not self.shift.any())

    @property
    def uniform(self) -> bool:
        return bool((self.scale == self.scale[0]).all() and (self.shift == self.shift[0]).all())


class _Lowering:
    def __init__(self, inputs: int) -> None:
        self.stages: list[Stage] = []
        self.count = 1
        nothing = np.zeros(0, int)
        self.inputs = self._add(StageKind.INPUT, np.zeros(inputs), nothing, nothing, np.zeros(0))

    def _add(
        self, kind: StageKind, bias: np.ndarray, rows: np.ndarray, sources: np.ndarray, weights: np.ndarray
    ) -> _View:
        units = self.count + np.arange(len(bias))
        self.count += len(units)
        kept = weights != 0
        self.stages.append(Stage(kind, units, bias, rows[kept], sources[kept], weights[kept]))
        return self._whole(len(self.stages) - 1)

    def _whole(self, index: int) -> _View:
        units = self.stages[index].units
        return _View(units, np.ones(len(units)), np.zeros(len(units)), index)

    def _combine(self, kind: StageKind, views: list[_View]) -> _View:
        """Add a stage whose unit n reads feature n of each view."""
        bias = np.sum([view.shift for view in views], axis=0)
        rows = np.arange(len(bias)).repeat(len(views))
        sources = np.stack([view.units for view in views], axis=1).ravel()
        weights = np.stack([view.scale for view in views], axis=1).ravel()
        return self._add(kind, bias, rows, sources, weights)

    def _centred(self, view: _View) -> _View:
        """Return the same features as (x - mean) / spread, so that a large shift precedes the scale."""
        large = (np.abs(view.shift) > LARGE_SHIFT) & (np.abs(view.scale) > 1e-20)
        if not large.any():
            return view
        offset = np.divide(view.shift, view.scale, out=np.zeros(len(large)), where=large)
        centred = self._combine(StageKind.WEIGHTED_SUM, [_View(view.units, np.ones(len(large)), offset)])
        return replace(centred, scale=view.scale, shift=np.where(large, 0, view.shift))

    def _own_stage(self, view: _View) -> int:
        """Return the index of a stage that holds exactly these features, and that may be changed."""
        view = self._centred(view)
        if view.stage is not None and not self.stages[view.stage].softmax:
            stage = self.stages[view.stage]
            # Scaling the terms of a sum with a large bias would undo the centring.
            may_scale = stage.is_layer or (np.abs(stage.bias * view.scale) <= LARGE_SHIFT) | (view.scale == 1)
            is_plain_sum = stage.kind is StageKind.WEIGHTED_SUM and not stage.functions and not stage.grid
            if is_plain_sum and np.all(may_scale):
                weights = stage.weights * view.scale[stage.rows]
                bias = stage.bias * view.scale + view.shift
                self.stages[view.stage] = replace(stage, weights=weights, bias=bias)
                return view.stage
            if view.uniform:
                scaling = [CFunction("multiply", (view.scale[0],))] if view.scale[0] != 1 else []
                shifting = [CFunction("add", (view.shift[0],))] if view.shift[0] else []
                self.stages[view.stage] = replace(stage, functions=(*stage.functions, *scaling, *shifting))
                return view.stage
        self._combine(StageKind.WEIGHTED_SUM, [view])
        return len(self.stages) - 1

    def plain(self, view: _View) -> _View:
        return view if view.plain else self._whole(self._own_stage(view))

    def lower(self, node: Node, views: list[_View]) -> _View:
        """Return the node's features, given those of its sources that are not its constant arguments."""
        match node.op:
            case "constant":
                size = node.type.size
                return _View(np.zeros(size, int), np.zeros(size), node.value.numpy().ravel())
            case "gather_features":
                return self._gather(_joined(views), node["indices"])
            case "affine":
                scale, shift = node["scale"], node["shift"]
                return replace(views[0], scale=views[0].scale * scale, shift=views[0].shift * scale + shift)
            case "add":
                return self._combine(StageKind.WEIGHTED_SUM, [self._centred(view) for view in views])
            case "sum":
                view, size = self._centred(views[0]), node.type.size
                totals = np.arange(size).repeat(len(view.units) // size)
                bias = view.shift.reshape(size, -1).sum(1)
                return self._add(StageKind.WEIGHTED_SUM, bias, totals, view.units, view.scale)
            case "amax":
                return self._maximum(views[0], node.type.size)
            case "entry":
                size, positions = node.type.size, self.plain(views[0]).units
                view = self._add(StageKind.ENTRY, np.zeros(size), np.arange(size), positions, np.ones(size))
                self.stages[-1] = replace(self.stages[-1], parameters=node["table"], wraps=node["wraps"])
                return view
            case "formula":
                return self._formula(node["text"], views, in_double=node["in_double"])
            case op if op in _EXPRESSIONS:
                return self._formula(_EXPRESSIONS[op], views)
            case "linear" | "softmax" | "log_softmax":
                rows = np.arange(len(views[0].units)).reshape(-1, node.sources[0].shape[-1])
                lower_row = self._linear if node.op == "linear" else self._softmax
                return _joined([lower_row(node, views[0].at(row)) for row in rows])
        functions, index = _functions(node), self._own_stage(views[0])
        self.stages[index] = replace(self.stages[index], functions=self.stages[index].functions + functions)
        return self._whole(index)

    def _gather(self, view: _View, indices: np.ndarray) -> _View:
        """Return these features. A stage that nothing else reads shrinks to them, which spares a copy."""
        if view.stage is None or self.stages[view.stage].softmax or (np.diff(indices) <= 0).any():
            return view.at(indices)
        self.stages[view.stage] = self.stages[view.stage].keeping(indices)
        return replace(view.at(indices), stage=view.stage)

    def _linear(self, node: Node, view: _View) -> _View:
        view = view if "grid" in node.arguments else self._centred(view)
        weight, bias = (part.numpy() for part in weight_and_bias(node))
        rows, columns = np.nonzero(weight)
        weights = weight[rows, columns] * view.scale[columns]
        bias = bias + weight @ view.shift
        sums = self._add(StageKind.WEIGHTED_SUM, bias, rows, view.units[columns], weights)
        self.stages[-1] = replace(self.stages[-1], is_layer=True, grid=tuple(node.arguments.get("grid", ())))
        return sums

    def _softmax(self, node: Node, view: _View) -> _View:
        index = self._own_stage(view)
        self.stages[index] = replace(self.stages[index], softmax=node.op)
        return self._whole(index)

    def _formula(self, text: str, views: list[_View], *, in_double: bool = False) -> _View:
        """Add a stage whose unit n is the expression `text`, with feature n of each view in its places."""
        size, operands = len(views[0].units), []
        sources: list[np.ndarray] = []
        parameters: list[np.ndarray] = []

        def parameter(values: np.ndarray) -> str:
            parameters.append(values)
            return f"{{p{len(parameters) - 1}}}"

        for view in map(self._centred, views):
            if not view.scale.any():
                operands.append(parameter(view.shift))
                continue
            operand = f"{{x{len(sources)}}}"
            sources.append(view.units)
            if (view.scale != 1).any():
                operand = f"({operand} * {parameter(view.scale)})"
            operands.append(f"({operand} + {parameter(view.shift)})" if view.shift.any() else operand)
        rows, read = np.arange(size).repeat(len(sources)), np.array(sources, int).T.ravel()
        result = self._add(StageKind.FORMULA, np.zeros(size), rows, read, np.ones(len(rows)))
        numbers = np.reshape(parameters, (len(parameters), size)).T
        formula = text.format(*operands)
        self.stages[-1] = replace(self.stages[-1], formula=formula, parameters=numbers, in_double=in_double)
        return result

    def _maximum(self, view: _View, size: int) -> _View:
        """Return the maximum of each of the view's `size` rows."""
        while (length := len(view.units) // size) > 1:
            width = min(length, _WIDEST_MAXIMUM)
            places = np.arange(-(-length // width) * width).clip(max=length - 1).reshape(-1, width)
            terms = (length * np.arange(size)[:, None, None] + places).reshape(-1, width).T
            text = "{0}"
            for place in range(1, width):
                text = f"nn_maximum({text}, {{{place}}})"
            view = self._formula(text, [view.at(term) for term in terms])
        return view


def _joined(views: list[_View]) -> _View:
    parts = zip(*((view.units, view.scale, view.shift) for view in views), strict=True)
    units, scale, shift = map(np.concatenate, parts)
    return views[0] if len(views) == 1 else _View(units, scale, shift)


def _functions(node: Node) -> tuple[CFunction, ...]:
    """Return the C for an elementwise operation. An argument that is text becomes part of the name."""
    if node.op == "clamp":
        bounds = {"at_least": node["min"], "at_most": node["max"]}
        finite = {name: x for name, x in bounds.items() if x is not None and abs(x) != np.inf}
        return tuple(CFunction(name, (x,)) for name, x in finite.items())
    _, *arguments = node.arguments.values()
    name = "_".join([node.op, *(one for one in arguments if isinstance(one, str))])
    parameters = tuple(one for one in arguments if not isinstance(one, str))
    if _FUNCTIONS.get(name) != len(parameters):
        raise UnsupportedError(node.called_as)
    return (CFunction(name, parameters),)


def _without_unread(stages: list[Stage], outputs: np.ndarray, count: int) -> tuple[Stage, ...]:
    read = np.zeros(count, bool)
    read[outputs] = True
    kept = []
    for stage in reversed(stages):
        needed = read[stage.units]
        if stage.softmax and needed.any():
            needed[:] = True
        if needed.any() or stage.kind is StageKind.INPUT:
            kept.append(stage.keeping(np.flatnonzero(needed)))
            read[kept[-1].sources] = True
    return tuple(reversed(kept))


def for_c(graph: Graph) -> Graph:
    """Return a captured graph in the form of `per_event`, simplified and with its rounding spelt out."""
    return spell_out_rounding(per_event(simplify(graph)))


def stages_of(graph: Graph, *, keeps_inputs: bool = False) -> Stages:
    """Return the stages for a graph of `for_c`. Unless it `keeps_inputs`, they may overwrite the inputs."""
    lowering, uses = _Lowering(graph.inputs[0].type.size), graph.uses()
    uses[graph.inputs[0]] += 2 * keeps_inputs
    views: dict[Node, _View] = {}
    for node in (*graph.inputs, *(node for node in graph.nodes if not node.is_constant)):
        given = [views[source] for source in node.sources if not source.is_constant]
        view = lowering.inputs if node.op == "input" else lowering.lower(node, given)
        views[node] = view if uses[node] <= 1 else replace(view, stage=None)
    outputs = lowering.plain(views[graph.outputs[0]]).units
    return Stages(_without_unread(lowering.stages, outputs, lowering.count), outputs, lowering.count)


def lower(graph: Graph) -> Stages:
    """Return the stages that compute a captured graph."""
    return stages_of(for_c(graph))
