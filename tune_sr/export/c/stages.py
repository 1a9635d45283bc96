"""Lower a graph to stages of numbered units.

Selecting, concatenating, scaling and shifting cost nothing: they end up in the sources and the weights of the
stage that reads them. Unit 0 is zero, and the inputs follow it.
"""

from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import singledispatchmethod

import numpy as np

from tune_sr.export.c.rounding import Formula, for_c
from tune_sr.export.trace import nodes
from tune_sr.export.trace.nodes import Function, Node

_LARGE_SHIFT = 16.0  # folded into a bias, a larger one would cancel away digits of float32


class Kind(Enum):
    INPUT = auto()
    WEIGHTED_SUM = auto()
    PRODUCT = auto()
    FORMULA = auto()


@dataclass(frozen=True, eq=False)
class Stage:
    """Units that are computed together, and then go through `functions` and the softmax."""

    kind: Kind
    units: np.ndarray
    bias: np.ndarray
    rows: np.ndarray  # for each nonzero weight, in rising order: the position in `units` that it adds to,
    sources: np.ndarray  # the unit that it reads,
    weights: np.ndarray  # and its value
    functions: tuple[Function, ...] = ()
    softmax: nodes.Softmax | None = None
    formula: str = ""  # that of a `Formula`, of each unit's sources
    parameters: np.ndarray | None = None  # and of its row of these

    def keeping(self, positions: np.ndarray) -> "Stage":
        """With only the units at these positions, in this order."""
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

    def renumbered(self, numbers: np.ndarray) -> "Stage":
        return replace(self, units=numbers[self.units], sources=numbers[self.sources])

    @property
    def lengths(self) -> np.ndarray:
        """How many weights each unit has."""
        return np.bincount(self.rows, minlength=len(self.units))


@dataclass(frozen=True, eq=False)
class Stages:
    stages: tuple[Stage, ...]  # the first holds the inputs that are read
    outputs: np.ndarray  # a unit for each
    count: int  # of unit numbers


@dataclass(frozen=True, eq=False)
class _View:
    """A node's features, as units * scale + shift."""

    units: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    stage: int | None = None  # if the units are this whole stage, and nothing else reads it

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
        self.inputs = self._add(Kind.INPUT, np.zeros(inputs), nothing, nothing, np.zeros(0))

    def _add(
        self, kind: Kind, bias: np.ndarray, rows: np.ndarray, sources: np.ndarray, weights: np.ndarray
    ) -> _View:
        units = self.count + np.arange(len(bias))
        self.count += len(units)
        kept = weights != 0
        self.stages.append(Stage(kind, units, bias, rows[kept], sources[kept], weights[kept]))
        return self._whole(len(self.stages) - 1)

    def _whole(self, index: int) -> _View:
        units = self.stages[index].units
        return _View(units, np.ones(len(units)), np.zeros(len(units)), index)

    def _combine(self, kind: Kind, views: list[_View]) -> _View:
        """A new stage, whose unit n reads feature n of each view."""
        bias = np.sum([view.shift for view in views], axis=0)
        rows = np.arange(len(bias)).repeat(len(views))
        sources = np.stack([view.units for view in views], axis=1).ravel()
        weights = np.stack([view.scale for view in views], axis=1).ravel()
        return self._add(kind, bias, rows, sources, weights)

    def _centred(self, view: _View) -> _View:
        """The same features, with large shifts subtracted ahead of the scale, as in (x - mean) / spread."""
        large = (np.abs(view.shift) > _LARGE_SHIFT) & (np.abs(view.scale) > 1e-20)
        if not large.any():
            return view
        offset = np.divide(view.shift, view.scale, out=np.zeros(len(large)), where=large)
        centred = self._combine(Kind.WEIGHTED_SUM, [_View(view.units, np.ones(len(large)), offset)])
        return replace(centred, scale=view.scale, shift=np.where(large, 0, view.shift))

    def _own_stage(self, view: _View) -> int:
        """A stage that holds exactly these features, and that may be changed."""
        view = self._centred(view)
        if view.stage is not None and self.stages[view.stage].softmax is None:
            stage = self.stages[view.stage]
            if stage.kind is Kind.WEIGHTED_SUM and not stage.functions:
                weights = stage.weights * view.scale[stage.rows]
                bias = stage.bias * view.scale + view.shift
                self.stages[view.stage] = replace(stage, weights=weights, bias=bias)
                return view.stage
            if view.uniform:
                scaling = [Function("multiply", (view.scale[0],))] if view.scale[0] != 1 else []
                shifting = [Function("add", (view.shift[0],))] if view.shift[0] else []
                self.stages[view.stage] = replace(stage, functions=(*stage.functions, *scaling, *shifting))
                return view.stage
        self._combine(Kind.WEIGHTED_SUM, [view])
        return len(self.stages) - 1

    def plain(self, view: _View) -> _View:
        return view if view.plain else self._whole(self._own_stage(view))

    @singledispatchmethod
    def lower(self, node: Node, views: list[_View]) -> _View:
        """The node's features, given those of its sources."""
        raise NotImplementedError(type(node).__name__)

    @lower.register
    def _input(self, node: nodes.Input, views: list[_View]) -> _View:
        return self.inputs

    @lower.register
    def _constant(self, node: nodes.Constant, views: list[_View]) -> _View:
        return _View(np.zeros(node.width, int), np.zeros(node.width), node.values)

    @lower.register
    def _select(self, node: nodes.Select, views: list[_View]) -> _View:
        units = np.concatenate([view.units for view in views])
        scale = np.concatenate([view.scale for view in views])
        shift = np.concatenate([view.shift for view in views])
        return _View(units[node.indices], scale[node.indices], shift[node.indices])

    @lower.register
    def _affine(self, node: nodes.Affine, views: list[_View]) -> _View:
        view = views[0]
        return replace(view, scale=view.scale * node.scale, shift=view.shift * node.scale + node.shift)

    @lower.register
    def _linear(self, node: nodes.Linear, views: list[_View]) -> _View:
        view = self._centred(views[0])
        rows, columns = np.nonzero(node.weight)
        weights = node.weight[rows, columns] * view.scale[columns]
        bias = node.bias + node.weight @ view.shift
        return self._add(Kind.WEIGHTED_SUM, bias, rows, view.units[columns], weights)

    @lower.register
    def _sum(self, node: nodes.Sum, views: list[_View]) -> _View:
        return self._combine(Kind.WEIGHTED_SUM, [self._centred(view) for view in views])

    @lower.register
    def _product(self, node: nodes.Product, views: list[_View]) -> _View:
        return self._combine(Kind.PRODUCT, [self.plain(view) for view in views])

    @lower.register
    def _formula(self, node: Formula, views: list[_View]) -> _View:
        sources = self.plain(views[0]).units[node.inputs].ravel()
        rows = np.arange(node.width).repeat(node.inputs.shape[1])
        view = self._add(Kind.FORMULA, np.zeros(node.width), rows, sources, np.ones(len(rows)))
        self.stages[-1] = replace(self.stages[-1], formula=node.text, parameters=node.parameters)
        return view

    @lower.register
    def _activation(self, node: nodes.Activation, views: list[_View]) -> _View:
        index = self._own_stage(views[0])
        stage = self.stages[index]
        self.stages[index] = replace(stage, functions=(*stage.functions, node.function))
        return self._whole(index)

    @lower.register
    def _softmax(self, node: nodes.Softmax, views: list[_View]) -> _View:
        index = self._own_stage(views[0])
        self.stages[index] = replace(self.stages[index], softmax=node)
        return self._whole(index)


def _without_unread(stages: list[Stage], outputs: np.ndarray, count: int) -> tuple[Stage, ...]:
    read = np.zeros(count, bool)
    read[outputs] = True
    kept = []
    for stage in reversed(stages):
        needed = read[stage.units]
        if stage.softmax is not None and needed.any():
            needed[:] = True
        if needed.any() or stage.kind is Kind.INPUT:
            kept.append(stage.keeping(np.flatnonzero(needed)))
            read[kept[-1].sources] = True
    return tuple(reversed(kept))


def lower(output: Node, inputs: int) -> Stages:
    """The stages that compute `output` from this many input features."""
    output = for_c(output)
    ordered = nodes.in_order(output)
    readers = Counter(source for node in ordered for source in node.sources)
    lowering = _Lowering(inputs)
    views: dict[Node, _View] = {}
    for node in ordered:
        view = lowering.lower(node, [views[source] for source in node.sources])
        views[node] = view if readers[node] <= 1 else replace(view, stage=None)
    outputs = lowering.plain(views[output]).units
    return Stages(_without_unread(lowering.stages, outputs, lowering.count), outputs, lowering.count)
