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

_MOST_ROWS = 512  # A layer may run on this many rows of one event, since each is written out.
_HEADERS = "".join(
    (Path(__file__).parent / "templates" / name).read_text() for name in ("functions.h", "vectors.h")
)
_FUNCTIONS = set(re.findall(r"NN_INLINE nn_floats nn_(\w+)\(nn_floats x", _HEADERS))


@dataclass(frozen=True)
class CFunction:
    """A function of templates/functions.h, with its arguments after the first."""

    name: str
    parameters: tuple[float, ...] = ()


class StageKind(Enum):
    INPUT = auto()
    WEIGHTED_SUM = auto()
    PRODUCT = auto()
    FORMULA = auto()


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
    formula: str = ""  # It computes each unit from the unit's sources and from its row of `parameters`.
    parameters: np.ndarray | None = None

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
            if stage.kind is StageKind.WEIGHTED_SUM and not stage.functions:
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
                terms = np.arange(len(views[0].units)).reshape(node.type.size, -1).T
                centred = [self._centred(views[0].at(one)) for one in terms]
                return self._combine(StageKind.WEIGHTED_SUM, centred)
            case "mul":
                return self._combine(StageKind.PRODUCT, [self.plain(view) for view in views])
            case "formula":
                return self._formula(node, views[0])
            case "linear" | "softmax" | "log_softmax":
                rows = np.arange(len(views[0].units)).reshape(-1, node.sources[0].shape[-1])
                if len(rows) > _MOST_ROWS:
                    raise UnsupportedError(f"one layer on more than {_MOST_ROWS} rows of an event")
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
        view, (weight, bias) = self._centred(view), (part.numpy() for part in weight_and_bias(node))
        rows, columns = np.nonzero(weight)
        weights = weight[rows, columns] * view.scale[columns]
        bias = bias + weight @ view.shift
        return self._add(StageKind.WEIGHTED_SUM, bias, rows, view.units[columns], weights)

    def _softmax(self, node: Node, view: _View) -> _View:
        index = self._own_stage(view)
        self.stages[index] = replace(self.stages[index], softmax=node.op)
        return self._whole(index)

    def _formula(self, node: Node, view: _View) -> _View:
        sources = self.plain(view).units[node["inputs"]].ravel()
        rows = np.arange(node.type.size).repeat(node["inputs"].shape[1])
        view = self._add(StageKind.FORMULA, np.zeros(node.type.size), rows, sources, np.ones(len(rows)))
        self.stages[-1] = replace(self.stages[-1], formula=node["text"], parameters=node["parameters"])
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
    if name not in _FUNCTIONS:
        raise UnsupportedError(node.called_as)
    return (CFunction(name, tuple(one for one in arguments if not isinstance(one, str))),)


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


def lower(graph: Graph) -> Stages:
    """Return the stages that compute a captured graph."""
    graph = spell_out_rounding(per_event(simplify(graph)))
    lowering, uses = _Lowering(graph.inputs[0].type.size), graph.uses()
    views: dict[Node, _View] = {}
    for node in (*graph.inputs, *(node for node in graph.nodes if not node.is_constant)):
        given = [views[source] for source in node.sources if not source.is_constant]
        view = lowering.inputs if node.op == "input" else lowering.lower(node, given)
        views[node] = view if uses[node] <= 1 else replace(view, stage=None)
    outputs = lowering.plain(views[graph.outputs[0]]).units
    return Stages(_without_unread(lowering.stages, outputs, lowering.count), outputs, lowering.count)
