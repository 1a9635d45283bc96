"""Rewrite a graph for the targets that compute one event at a time, such as C and firmware.

The result has one input and one output, which hold all features of an event in turn. The first axis of every
tensor is the events, and flags and whole numbers are floats. No node broadcasts: the operands of an
elementwise operation have its own shape, and a constant among them is an `event_constant`. Only a function's
parameters, such as the bounds of `clamp`, stay plain numbers. These operations are left, beside layers and
pooling:

affine            `self * scale + shift` stands for all arithmetic with constants.
gather_features   `indices` into the flattened `tensors` of an event stand for any chain of movements.
sum, amax, softmax, log_softmax   They run along the last axis.
matmul            It multiplies (events, groups, M, K) by (events, groups, K, N).
topk              It gives the positions of the `k` largest values along the last axis, the largest first.
lookup            Each feature is the entry at its `position` in its row of `table`. `rows` has those rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tune_sr.graph.capture import capture
from tune_sr.graph.nodes import Graph, Node, PerEvent, UnsupportedError, aten_node, constant
from tune_sr.graph.ops import Kind
from tune_sr.graph.passes.composites import COMPOSITES
from tune_sr.graph.passes.normalisation import as_affine
from tune_sr.graph.passes.numbering import ACROSS, EVENTS, EventAxis, Numbering
from tune_sr.graph.passes.ranges import infer_ranges
from tune_sr.graph.types import TensorType

_COMPARISONS = {"eq", "ne", "gt", "ge", "lt", "le"}
_CUTTING = {*_COMPARISONS, "bucketize", "isin", "threshold"}
# Every argument of these is an operand. Other elementwise operations have one operand, and then parameters.
_OF_SEVERAL_OPERANDS = {"add", "mul", "div", "pow", "atan2", "maximum", "minimum", "where", *_COMPARISONS}
_FILLING = {"constant_pad_nd", "triu", "tril", "im2col", "diag_embed"}  # They move values, and add constants.
_INDEXING = {"index", "index_select", "gather", "embedding"}
_ASSIGNING = {"index_put": "values", "index_copy": "source"}  # They move this argument into `self`.
_LOOSE_SELECTION = "rows that a computed mask selects, other than to assign them back by the same mask"
_RANKING = {"topk", "sort", "argmax", "argmin"}


def per_event(graph: Graph) -> Graph:
    """Return the rewritten graph with its ranges. Raises UnsupportedError for what has no such form."""
    if graph.escapes:
        raise UnsupportedError(graph.escapes[0])
    rewriter = _EventRewriter(divides_exactly=_may_meet_ties(graph))
    sizes = [node.type.size for node in graph.inputs]
    start = Node("input", {}, TensorType((None, sum(sizes)), graph.inputs[0].type.dtype))
    for node, numbers in zip(graph.inputs, rewriter.number(start).split(sizes, 1), strict=True):
        rewriter.numbers[node] = numbers.reshape(EVENTS, *node.shape[1:])
    for node in graph.nodes:
        rewriter.add(node)
        rewriter.follow_selection(node)
    outputs = [rewriter.of(node) for node in graph.outputs]
    if not rewriter.selections.keys().isdisjoint(graph.outputs):
        raise UnsupportedError(_LOOSE_SELECTION)
    if any(numbers.shape[:1] != (EVENTS,) for numbers in outputs):
        raise UnsupportedError(f"an operation {ACROSS}")
    joined = torch.cat([numbers.reshape(EVENTS, -1) for numbers in outputs], 1)
    return infer_ranges(Graph.between([start], [rewriter.node(joined, graph.outputs[0].type.dtype)]))


def affine(source: Node, scale: Any, shift: Any) -> Node:
    """Return the node for `source * scale + shift`. It holds both as arrays with a value for each feature."""
    scale, shift = (np.broadcast_to(part, source.shape[1:]).ravel() for part in (scale, shift))
    return Node("affine", {"self": source, "scale": scale, "shift": shift}, source.changed().type)


def of_each_feature(node: Node, name: str) -> np.ndarray:
    """Return a constant argument of an elementwise node, with one value for each feature."""
    return np.broadcast_to(node[name].value.double().numpy(), node.shape[1:]).ravel()


def _may_meet_ties(graph: Graph) -> bool:
    """Return whether a quotient's last digit may decide a rounding, or a cut such as `eta / 100 < 2.4`."""
    quotients: set[Node] = set()
    for node in graph.nodes:
        if node.op == "div" or (node.kind is not Kind.LAYER and not quotients.isdisjoint(node.sources)):
            quotients.add(node)
    return any(node.op in _CUTTING for node in quotients) or any(map(_makes_whole_numbers, graph.nodes))


def _makes_whole_numbers(node: Node) -> bool:
    if node.op == "cast":
        return node["self"].type.dtype.is_floating_point and not node.type.dtype.is_floating_point
    is_named = node.op in ("round", "floor", "ceil", "trunc", "floor_divide", "remainder", "fmod")
    return is_named or bool(node.arguments.get("rounding_mode"))


def _differs(values: Tensor, axis: EventAxis) -> bool:
    """Return whether a constant that broadcasts over the axis's tensor differs between the events."""
    by_event = axis.to_front(values.expand(axis.leading))
    return bool((by_event != by_event[:1]).any())


def _of_one_event(values: Tensor, axis: EventAxis) -> Tensor:
    """Return one event's part of such a constant."""
    if axis.is_first and values.ndim < len(axis.leading):
        return values
    if _differs(values, axis):
        raise UnsupportedError("a constant that differs between the events of a batch")
    return axis.to_front(values if axis.is_first else values.expand(axis.leading))[0]


def _is_alike(one: Any, other: Any) -> bool:
    """Return whether two arguments are the same, or are computed in the same way."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Node):
        is_same_call = (one.op, one.result, list(one.arguments)) == (
            other.op,
            other.result,
            list(other.arguments),
        )
        return (
            is_same_call
            and one.op != "input"
            and _is_alike([*one.arguments.values()], [*other.arguments.values()])
        )
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_is_alike, one, other))
    return torch.equal(one, other) if isinstance(one, Tensor) else one == other


def _result(node: Node, op: str, shape: Sequence[int], /, **arguments: Any) -> Node:
    """Return a node that takes this one's place, with this shape in each event."""
    return Node(op, arguments, TensorType((None, *shape), node.type.dtype), called_as=node.called_as)


class _EventRewriter(Numbering):
    """Rewrites the nodes of a graph in turn. Each method returns the numbers of an original node."""

    def __init__(self, *, divides_exactly: bool) -> None:
        super().__init__()
        self.numbers: dict[Node, Tensor] = {}
        # These nodes hold the rows that a mask selects. Here they hold all rows, and have that mask.
        self.selections: dict[Node, Node] = {}
        self._values: dict[Node, Tensor] = {}  # These nodes depend on no input.
        self._offsets: dict[Node, Tensor] = {}  # These positions have the start of their event added.
        # Ahead of a rounding or a cut, a product with the inverse could miss a tie that the quotient has.
        self._divides_exactly = divides_exactly

    def of(self, operand: Any) -> Tensor:
        """Return the numbers of a node that was added, or of a plain number."""
        if isinstance(operand, PerEvent) or operand in self._offsets:
            raise UnsupportedError("a constant that differs between the events of a batch")
        if not isinstance(operand, Node):
            return self.number_constant(torch.tensor(operand, dtype=torch.float64))
        if operand not in self.numbers:
            self.numbers[operand] = self.number_constant(self._values[operand])
        return self.numbers[operand]

    def add(self, node: Node) -> None:
        if node.op == "full_like":
            self._values[node] = node.compute({node["self"]: self.of(node["self"])}, EVENTS).to(
                node.type.dtype
            )
        elif all(source in self._values for source in node.sources):
            self._values[node] = self._constant_value(node)
        else:
            composed = self._composed(node, COMPOSITES[node.op]) if node.op in COMPOSITES else None
            self.numbers[node] = self._rewritten(node) if composed is None else composed

    def _constant_value(self, node: Node) -> Tensor:
        """Compute a node that depends on no input, such as a layer on learned queries.

        In float32, torch's kernels may give equal events results that differ in the last digit.
        """
        if node.is_constant or node.type.dtype is not torch.float32 or node.kind is Kind.OPAQUE:
            return node.compute(self._values, EVENTS)
        given = {x: self._values[x] for x in node.sources}
        wide = {x: value.double() if value.dtype is torch.float32 else value for x, value in given.items()}
        return node.compute(wide, EVENTS).float()

    def follow_selection(self, node: Node) -> None:
        """Serve `y[mask] = f(x[mask])` by computing all rows, and refuse any other use of selected rows."""
        masks = [self.selections[source] for source in node.sources if source in self.selections]
        if not masks:
            return
        is_assigned = node.op == "index_put" and node["self"] not in self.selections
        masks += [index for index in node["indices"] if index] if is_assigned else []
        rows = self.of(masks[0]).numel()
        has_same_rows = is_assigned or (node.shape[:1] == (None,) and len(self.of(node)) == rows)
        if not has_same_rows or not all(_is_alike(mask, masks[0]) for mask in masks):
            raise UnsupportedError(_LOOSE_SELECTION)
        if not is_assigned:
            self.selections[node] = masks[0]

    def _rewritten(self, node: Node) -> Tensor:
        variable = [source for source in node.sources if source not in self._values]
        self._divides_exactly |= node.op == "quantize"
        if node.op in _INDEXING and variable != node.sources[:1]:
            return self._lookup(node)
        if node.kind is Kind.MOVEMENT or node.op in {*_FILLING, *_INDEXING, *_ASSIGNING}:
            return self._moved(node)
        if node.op == "cast":
            return self._cast(node)
        if node.kind is Kind.ELEMENTWISE or node.op == "batch_norm":
            return self._elementwise(node, variable)
        if node.op in ("softmax", "log_softmax", "sum", "mean", "amax"):
            return self._along_last_axis(node)
        if node.op in _RANKING:
            return self._ranked(node)
        if node.op in ("matmul", "mm", "bmm"):
            return self._product(node)
        if node.op == "linear" and (variable != node.sources[:1] or len(node["weight"].shape) != 2):
            return self._formula(node, lambda x, weight, bias: x @ weight.t() + (0 if bias is None else bias))
        if node.kind in (Kind.LAYER, Kind.POOLING) and variable == node.sources[:1]:
            return self._layer(node)
        raise UnsupportedError(node.called_as)

    def _composed(self, node: Node, formula: Callable[..., Any]) -> Tensor | None:
        """Record a formula of the node's arguments, and add its nodes. Returns None if it does not serve."""
        variable = list(dict.fromkeys(source for source in node.sources if source not in self._values))
        if isinstance(node.arguments.get("other"), PerEvent):
            raise UnsupportedError(f"{node.called_as} with the size of the batch")

        def forward(tensors: list[Tensor]) -> Any:
            given = self._values | dict(zip(variable, tensors, strict=True))
            return formula(*node.resolved(given, EVENTS).values())

        graph = capture(forward, [torch.zeros(self.of(one).shape, dtype=one.type.dtype) for one in variable])
        if not graph.outputs:
            return None
        if node.result >= len(graph.outputs):
            raise UnsupportedError(node.called_as)
        self.numbers |= {start: self.of(source) for start, source in zip(graph.inputs, variable, strict=True)}
        for part in Graph.between(graph.inputs, [graph.outputs[node.result]]).nodes:
            part.called_as = node.called_as
            self.add(part)
        return self.of(graph.outputs[node.result])

    def _formula(self, node: Node, formula: Callable[..., Any]) -> Tensor:
        numbers = self._composed(node, formula)
        assert numbers is not None
        return numbers

    def _with_constants(self, node: Node) -> Node:
        """Return the node with a constant for each source that depends on no input."""
        return node.reading({x: constant(self._values[x]) if x in self._values else x for x in node.sources})

    def _moved(self, node: Node) -> Tensor:
        moved = node.sources[:1] if node.op in _INDEXING else node.sources
        if node.op in _ASSIGNING:
            moved = [node["self"], node[_ASSIGNING[node.op]]]
        if node.arguments.get("accumulate"):
            raise UnsupportedError(f"{node.called_as} that accumulates")
        if node.op == "take" or not all(one in moved or one in self._values for one in node.sources):
            raise UnsupportedError(f"{node.called_as} by computed positions")
        if len(moved) == 1 and moved[0] in self._offsets and node.kind is Kind.MOVEMENT:
            self._offsets[node] = node.compute(self._values | self._offsets, EVENTS)
            return node.compute(self._values | self.numbers, EVENTS)
        if node.op == "constant_pad_nd":
            node = node.changed(value=self.of(node["value"]).item())
        return node.compute({x: self.of(x) if x in moved else self._values[x] for x in node.sources}, EVENTS)

    def _cast(self, node: Node) -> Tensor:
        before, after = node["self"].type.dtype, node.type.dtype
        if after is torch.bool and before is not torch.bool:
            return self._formula(node, lambda x, _: x != 0)
        if after.is_complex or (after.is_floating_point and after.itemsize < 4):
            raise UnsupportedError(f"values of the type {after}")
        if before.is_floating_point and not after.is_floating_point:
            return self._formula(node, lambda x, _: x.trunc())
        return self.of(node["self"])

    def _elementwise(self, node: Node, variable: list[Node]) -> Tensor:
        if node.op == "add" and node.type.dtype is torch.bool:
            return self._formula(node, lambda x, y, _: x | y)
        if any(isinstance(argument, PerEvent) for argument in node.arguments.values()):
            raise UnsupportedError(f"{node.called_as} with the size of the batch")
        known = self._with_constants(node)
        parts = as_affine(known)
        if parts and node.op == "div" and self._divides_exactly:
            parts = parts if (parts[1].frexp().mantissa.abs() == 0.5).all() else None
        if not parts and node.op == "batch_norm":
            raise UnsupportedError(node.called_as)
        if not parts and node.op == "sub":
            return self._formula(node, lambda x, y, _: x + y * -1)
        shapes = [self.of(one).shape for one in (variable if node.op == "batch_norm" else node.sources)]
        shape = torch.broadcast_shapes(*shapes)
        names = [name for name in node.arguments if name not in ("alpha", "rounding_mode")]
        if parts or node.op not in _OF_SEVERAL_OPERANDS:
            names = [name for name in names if node[name] is variable[0]][:1]
        operands = [self.of(node[name]).expand(shape) for name in names]
        axis = EventAxis.of(operands, len(shape), node.called_as)
        read = {
            name: self.node(axis.to_front(numbers), getattr(node[name], "type", node.type).dtype)
            for name, numbers in zip(names, operands, strict=True)
        }
        first = read[names[0]]
        if parts and node.op == "add" and not node.type.dtype.is_floating_point and _differs(parts[2], axis):
            self._offsets[node] = parts[2].expand(shape)
            return operands[0]
        if parts:
            rewritten = affine(first, *(_of_one_event(part, axis).numpy() for part in parts[1:]))
        else:
            rewritten = node.changed(first.shape, **read, **self._parameters(known, names, axis))
        return axis.back(self.number(rewritten))

    def _parameters(self, node: Node, operands: list[str], axis: EventAxis) -> dict[str, Any]:
        """Return an elementwise node's other tensors, as plain numbers except for a rounding's grid."""
        given = {
            name: x for name, x in node.arguments.items() if isinstance(x, Node) and name not in operands
        }
        if not all(x.is_constant and (x.type.size == 1 or node.op == "quantize") for x in given.values()):
            raise UnsupportedError(f"{node.called_as} with a tensor as its parameter")
        if node.op == "quantize":
            return {name: constant(_of_one_event(x.value, axis)) for name, x in given.items()}
        return {name: x.value.item() for name, x in given.items()}

    def _rows(self, node: Node, axes: list[int]) -> tuple[Node, EventAxis]:
        """Return the node's source with these axes merged into its last one, and where its events were."""
        numbers = self.of(node["self"]).movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
        axis = EventAxis.of([numbers], numbers.ndim - 1, node.called_as)
        try:
            return self.node(axis.to_front(numbers), node["self"].type.dtype), axis
        except UnsupportedError:
            raise UnsupportedError(f"{node.called_as} {ACROSS}") from None

    def _axes(self, node: Node) -> list[int]:
        dims, rank = node.arguments.get("dim"), self.of(node["self"]).ndim
        return [axis % rank for axis in np.ravel([] if dims is None else dims).tolist() or range(rank)]

    def _along_last_axis(self, node: Node) -> Tensor:
        axes, shape = self._axes(node), self.of(node["self"]).shape
        if node.op == "mean":
            count = math.prod(shape[axis] for axis in axes)
            return self._formula(
                node, lambda x, *_: x.sum(axes, node.arguments.get("keepdim", False)) / count
            )
        source, axis = self._rows(node, axes)
        if "softmax" in node.op:
            return axis.back(self.number(node.changed(source.shape, self=source, dim=-1))).movedim(
                -1, axes[0]
            )
        reduced = axis.back(self.number(aten_node(node.op, node, source.shape[:-1], self=source, dim=[-1])))
        kept = [1 if place in axes else length for place, length in enumerate(shape)]
        return reduced.reshape(kept) if node.arguments.get("keepdim") else reduced

    def _ranked(self, node: Node) -> Tensor:
        axes, given = self._axes(node), node.arguments
        if node.op in ("topk", "sort") and node.result == 0:
            operator = getattr(torch.ops.aten, node.op)
            return self._formula(node, lambda x, *_: x.gather(axes[0], operator(**given | {"self": x})[1]))
        source, axis = self._rows(node, axes)
        count = given.get("k", source.shape[-1] if node.op == "sort" else 1)
        if not (given.get("largest") or given.get("descending") or node.op == "argmax"):
            source = affine(source, -1, 0)
        ranked = _result(node, "topk", (*source.shape[1:-1], count), self=source, k=count)
        positions = axis.back(self.number(ranked)).movedim(-1, axes[0])
        return positions if given.get("keepdim", True) else positions.squeeze(axes[0])

    def _layer(self, node: Node) -> Tensor:
        """Rewrite a layer or a pooling. One that runs on several images of an event is repeated for each."""
        source, known = node.sources[0], self._with_constants(node)
        numbers, inner = self.of(source), 1 if node.op == "linear" else int(node.op[-2]) + 1
        if numbers.ndim == inner and node.kind is Kind.POOLING:  # Its channels are the events.
            inner -= 1
        axis = EventAxis.of([numbers], numbers.ndim - inner, node.called_as)

        def applied(part: Tensor) -> Tensor:
            read = known.reading({x: x for x in known.sources} | {source: self.node(part, source.type.dtype)})
            return self.number(read.changed((None, *part.shape[1:-inner], *node.shape[-inner:])))

        by_event = axis.to_front(numbers)
        if axis.is_first or node.op == "linear":
            return axis.back(applied(by_event))
        return axis.back(torch.stack([applied(image) for image in by_event.unbind(1)], 1))

    def _product(self, node: Node) -> Tensor:
        left, right = node.sources
        if len(left.shape) == 1 or len(right.shape) == 1:
            return self._formula(node, _with_vector)
        a, b = self.of(left), self.of(right)
        groups = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (one.expand(*groups, -1, -1) for one in (a, b))
        if left in self._values or right in self._values:
            matrices = (a if left in self._values else b).reshape(math.prod(groups), -1)
            if (matrices == matrices[:1]).all():
                return self._formula(node, lambda x, y: _by_layer(x, y, groups, left in self._values))
        axis = EventAxis.of([a, b], len(groups), node.called_as)
        x, y = (
            self.node(axis.to_front(one).reshape(EVENTS, -1, *one.shape[-2:]), node.type.dtype)
            for one in (a, b)
        )
        product = self.number(_result(node, "matmul", (*x.shape[1:3], y.shape[3]), self=x, other=y))
        return axis.back(product.reshape(*axis.to_front(a).shape[:-1], -1))

    def _lookup(self, node: Node) -> Tensor:
        """Rewrite an indexing by computed positions along one axis."""
        table, *others = node.sources
        positions, *more = (source for source in others if source not in self._values)
        if positions.type.dtype is torch.bool and node["indices"] == [positions]:
            self.selections[node] = positions
            return self.of(table).flatten(0, len(positions.shape) - 1)
        if more or positions.type.dtype is torch.bool:
            raise UnsupportedError(
                f"{node.called_as} by several computed positions, or by a mask on a later axis"
            )
        dim = node["indices"].index(positions) if node.op == "index" else node.arguments.get("dim", 0)
        entries, given = self.of(table).movedim(dim, -1), self.numbers[positions]
        in_order = torch.arange(given.numel()).view(given.shape)

        def of_each_result(values: Tensor) -> Tensor:
            """Index a table that has an entry for each of the positions."""
            values = values.expand(*entries.shape[:-1], given.numel()).movedim(-1, dim)
            return node.compute(self._values | {table: values, positions: in_order}, EVENTS)

        chosen = of_each_result(in_order.flatten())
        rows = of_each_result(torch.arange(entries[..., 0].numel()).view(*entries.shape[:-1], 1))
        length = entries.shape[-1]
        if positions in self._offsets:  # The axis holds the events in turn.
            length //= EVENTS
            offsets = self._offsets[positions].flatten()[chosen].long()
            if entries.shape[-1] % EVENTS or not torch.isin(offsets, length * torch.arange(EVENTS)).all():
                raise UnsupportedError(f"{node.called_as} {ACROSS}")
            rows = rows * EVENTS + offsets // length
        numbers = given.flatten()[chosen]
        axis = EventAxis.of([numbers], numbers.ndim, node.called_as)
        rows = axis.to_front(rows).reshape(EVENTS, -1)
        _, first, places = np.unique(rows[0].numpy(), return_index=True, return_inverse=True)
        if not torch.equal(rows[:, first][:, places], rows):
            raise UnsupportedError(f"{node.called_as} {ACROSS}")
        read = {
            "table": self.node(entries.reshape(-1, length)[rows[:, first]], node.type.dtype),
            "position": self.node(axis.to_front(numbers), positions.type.dtype),
        }
        found = _result(
            node, "lookup", read["position"].shape[1:], **read, rows=places, wraps=node.op == "index"
        )
        return axis.back(self.number(found))


def _with_vector(x: Tensor, y: Tensor) -> Tensor:
    return (x[None] @ y).squeeze(-2) if x.ndim == 1 else (x @ y[:, None]).squeeze(-1)


def _by_layer(x: Tensor, y: Tensor, groups: Sequence[int], is_left_constant: bool) -> Tensor:
    """Return `x @ y` by a Linear layer. One of the two is a constant, with the same matrix in all groups."""
    if is_left_constant:
        return _by_layer(y.mT, x.mT, groups, False).mT
    weight = y.reshape(-1, *y.shape[-2:])[0].t()
    return torch.nn.functional.linear(x, weight).expand(*groups, -1, -1)
