"""Split a graph into groups of columns.

The outputs ask for the features that they need, and each operation asks its sources in turn. A request is an
array of a node's features, in the shape of the rows. So a sum over particles asks for a column with a row for
each particle, a softmax over keys asks for one with a row for each pair, and movements cost nothing as long
as each request is for whole channels. Any other request is served by a copy from the channels that hold it.
Whatever no nonzero weight reads is never asked for.
"""

import hashlib
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tune_sr.export.targets.c.network import PANEL
from tune_sr.export.targets.c.tensors.channels import FEWEST_ROWS, NodeChannels, labels_of
from tune_sr.export.targets.c.tensors.columns import (
    ColumnGroup,
    ColumnView,
    CopiedPart,
    GroupKind,
    RowOperands,
    Rows,
    Value,
    floats_in,
    offsets_in,
)
from tune_sr.export.targets.c.tensors.windows import PaddedWindows
from tune_sr.graph.nodes import Graph, Node
from tune_sr.graph.passes.ranges import weight_and_bias

_FRAMES_FOR_A_NODE = 8  # A request goes at most this much deeper into Python's stack for each node.
_IN_OWN_ORDER = ("input", "convolution", "topk")  # No request decides how the channels of these lie.


@dataclass(frozen=True)
class _Home:
    """The column that holds a channel, with the rising features in it and the offset of each."""

    column: ColumnView
    features: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, column: ColumnView, index: np.ndarray) -> "_Home":
        shape = [length if axis in column.axes else 1 for axis, length in enumerate(index.shape)]
        own = offsets_in(column.group.rows).reshape(shape) if column.axes else column.offset
        order = np.argsort(index, axis=None)
        whole = ColumnView(column.group, column.place, tuple(range(len(column.group.rows))))
        return cls(whole, index.ravel()[order], np.broadcast_to(own, index.shape).ravel()[order])


def _key(index: np.ndarray) -> Hashable:
    return index.shape, hashlib.sha256(index.astype(np.int32).tobytes()).digest()


def _is_same(values: np.ndarray) -> bool:
    return bool((values == values.flat[0]).all())


def split(graph: Graph, input_sizes: Sequence[int]) -> tuple[list[ColumnGroup], list[CopiedPart]]:
    """Return the groups for a graph of `expanded`, and the parts of its output."""
    splitter, output, limit = _ColumnMaker(graph, input_sizes), graph.outputs[0], sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _FRAMES_FOR_A_NODE * len(graph.nodes))
    try:
        features = np.arange(output.type.size)
        parts = list(splitter.parts(output, features, features))
    finally:
        sys.setrecursionlimit(limit)
    return list(splitter.groups.values()), parts


class _ColumnMaker:
    def __init__(self, graph: Graph, input_sizes: Sequence[int]) -> None:
        self.groups: dict[Hashable, ColumnGroup] = {}
        self._input_starts = np.cumsum([0, *input_sizes])
        self._labels = labels_of(graph, input_sizes)
        self._after_layers = graph.after(lambda node: node.op in ("linear", "convolution", "matmul", "topk"))
        self._channels: dict[Node, NodeChannels] = {}
        self._homes: dict[tuple[Node, int], _Home] = {}
        self._served: dict[Hashable, Value] = {}
        self._weights: dict[Node, np.ndarray] = {}
        self._layer_inputs: dict[ColumnGroup, tuple[list[Value], np.ndarray]] = {}
        self._windows: dict[Node, PaddedWindows] = {}

    def _group(
        self, kind: GroupKind, node: Node, rows: Rows, op: str = "", terms: int = 0, key: Hashable = None
    ) -> ColumnGroup:
        whole_key = kind, node, rows, op, terms, key
        if whole_key not in self.groups:
            self.groups[whole_key] = ColumnGroup(kind, node, op or node.op, rows, terms)
        return self.groups[whole_key]

    def _channels_of(self, node: Node) -> NodeChannels:
        if node not in self._channels:
            self._channels[node] = NodeChannels(self._labels[node])
        return self._channels[node]

    def value(self, node: Node, index: np.ndarray) -> Value:
        """Return the column that has these features of the node in its rows."""
        axes = tuple(axis for axis in range(index.ndim) if (index != index.take([0], axis)).any())
        if len(axes) < index.ndim:
            smaller = index[tuple(slice(None) if axis in axes else 0 for axis in range(index.ndim))]
            return _along(self.value(node, np.asarray(smaller)), axes)
        if node.op == "constant":
            return self._constant(node, node.value.numpy().ravel()[index])
        if node.op == "gather_features":
            source, features, _ = next(_by_source(node, index.ravel()))
            if len(features) == index.size:
                return self.value(source, features.reshape(index.shape))
        key = node, _key(index)
        if key not in self._served:
            serve = self._computed if self._computes(node, index) else self._copy
            self._served[key] = serve(node, index)
        return self._served[key]

    def _computes(self, node: Node, index: np.ndarray) -> bool:
        """Return whether a request is served by computing its features, rather than by a copy."""
        if node.op in ("gather_features", *_IN_OWN_ORDER) or len(np.unique(index)) < index.size:
            return False
        channels = self._channels_of(node)
        asked = np.unique(channels.of_element[index])
        if len(asked) > 1 and (node.op in ("linear", "lookup") or node.arguments.get("in_double")):
            return False
        if channels.sizes[asked].sum() > index.size:
            # Ahead of the first layer, a channel is a whole input, which may hold several quantities.
            return index.ndim > 0 and node not in self._after_layers
        return not all((node, channel) in self._homes for channel in asked.tolist())

    def _computed(self, node: Node, index: np.ndarray) -> ColumnView:
        column, channels = self._operation(node, index), self._channels_of(node)
        asked = np.unique(channels.of_element[index])
        if channels.sizes[asked].sum() == index.size:
            self._homes |= dict.fromkeys(((node, one) for one in asked.tolist()), _Home.of(column, index))
        return column

    def _home(self, node: Node, channel: int) -> _Home:
        if (node, channel) not in self._homes:
            features = self._channels_of(node).elements[channel]
            self._computed(node, features.reshape(()) if len(features) == 1 else features)
        return self._homes[node, channel]

    def parts(self, node: Node, features: np.ndarray, targets: np.ndarray) -> Iterator[CopiedPart]:
        """Yield where these features of a node lie, each of which has its target."""
        if node.op == "gather_features":
            for source, own, chosen in _by_source(node, features):
                yield from self.parts(source, own, targets[chosen])
        elif node.op == "constant":
            values, places = np.unique(node.value.numpy().ravel()[features], return_inverse=True)
            yield CopiedPart(self._stored_constant(node, values), targets, places)
        else:
            channels = self._channels_of(node).of_element[features]
            order = np.argsort(channels, kind="stable")
            for chosen in np.split(order, np.flatnonzero(np.diff(channels[order])) + 1):
                home = self._home(node, int(channels[chosen[0]]))
                offsets = home.offsets[np.searchsorted(home.features, features[chosen])]
                yield CopiedPart(home.column, targets[chosen], offsets)

    def _single_values(self, node: Node, features: np.ndarray) -> list[Value]:
        """Return these features as numbers of the whole event, which are read where they lie."""
        values: list[Value] = [0.0] * len(features)
        for (group, place, _, _), targets, sources in self.parts(node, features, np.arange(len(features))):
            for target, offset in zip(targets.tolist(), sources.tolist(), strict=True):
                if group.kind is GroupKind.CONSTANT:
                    values[target] = float(group.members[place][offset])
                else:
                    values[target] = ColumnView(group, place, (), offset)
        return values

    def _copy(self, node: Node, index: np.ndarray) -> Value:
        if not index.ndim:
            return self._single_values(node, index.reshape(1))[0]
        parts = list(self.parts(node, index.ravel(), offsets_in(index.shape).ravel()))
        source, targets, sources = parts[0]
        if len(parts) == 1 and source.group.rows == index.shape and np.array_equal(targets, sources):
            return source
        return self._copy_of(node, index.shape, parts)

    def _copy_of(self, node: Node, rows: Rows, parts: list[CopiedPart], op: str = "") -> ColumnView:
        kept = [one for one in parts if one.source.group.kind is not GroupKind.CONSTANT or _held(one).any()]
        return self._group(GroupKind.COPY, node, rows, op).add(kept, [part.source for part in kept])

    def _constant(self, node: Node, values: np.ndarray) -> Value:
        if _is_same(values):
            return float(values.flat[0])
        for axis in range(values.ndim):
            if (values == values.take([0], axis)).all():
                return _along(self._constant(node, values.take(0, axis)), (1 - axis,))
        return self._stored_constant(node, values)

    def _stored_constant(self, node: Node, values: np.ndarray) -> ColumnView:
        memory = np.zeros(floats_in(values.shape))
        memory[offsets_in(values.shape)] = values
        return self._group(GroupKind.CONSTANT, node, values.shape).add(memory, key=memory.tobytes())

    def _stored(self, reader: Node, node: Node, index: np.ndarray) -> ColumnView:
        """Return a column that holds these features in memory, row for row, as a kernel needs them."""
        value = self.value(node, index)
        if isinstance(value, float):
            return self._stored_constant(reader, np.full(index.shape, value))
        if len(value.axes) == index.ndim:
            return value
        home = _Home.of(value, np.arange(index.size).reshape(index.shape))
        part = CopiedPart(home.column, offsets_in(index.shape).ravel(), home.offsets)
        return self._copy_of(reader, index.shape, [part], "stored")

    def _rowwise(
        self, node: Node, op: str, rows: Rows, values: Sequence[Value], details: tuple[float, ...] = ()
    ) -> ColumnView:
        """Add an operation on each row. It runs only along the axes along which an operand varies."""
        axes = tuple(sorted({axis for one in values if isinstance(one, ColumnView) for axis in one.axes}))
        own = [axes.index(axis) if axis in axes else -1 for axis in range(len(rows))]
        operands = RowOperands(tuple(_along(one, own) for one in values), details)
        group = self._group(GroupKind.ROWWISE, node, tuple(rows[axis] for axis in axes), op)
        return group.add(operands, operands.values, (*operands.values, details))._replace(axes=axes)

    def _operation(self, node: Node, index: np.ndarray) -> ColumnView:
        match node.op:
            case "input":
                number = int(np.searchsorted(self._input_starts, index.flat[0], "right")) - 1
                return self._group(GroupKind.INPUT, node, index.shape).add(number)
            case "affine":
                return self._affine(node, index)
            case "linear":
                return self._linear(node, index)
            case "sum" | "amax" | "matmul":
                return self._reduction(node, index)
            case "convolution":
                return self._convolution(node, int(index[0]) // index.size)
            case "lookup":
                return self._lookup(node, index)
            case "topk":
                ranked = np.arange(node["self"].type.size).reshape(-1, node["self"].shape[-1])
                source = self._stored(node, node["self"], ranked if len(ranked) > 1 else ranked[0])
                return self._group(GroupKind.RANKING, node, index.shape).add(source, [source])
        return self._rowwise(node, node.op, index.shape, [self.value(one, index) for one in node.sources])

    def _affine(self, node: Node, index: np.ndarray) -> ColumnView:
        value, rows = self.value(node["self"], index), index.shape
        scale, shift = (
            self._constant(node, np.asarray(node[name][index], float)) for name in ("scale", "shift")
        )
        if isinstance(scale, float) and isinstance(shift, float):
            return self._rowwise(node, "affine", rows, [value], (scale, shift))
        return self._rowwise(node, "add", rows, [self._rowwise(node, "mul", rows, [value, scale]), shift])

    def _linear(self, node: Node, index: np.ndarray) -> ColumnView:
        if node not in self._weights:
            self._weights[node] = weight_and_bias(node)[0].numpy()
        units, inputs = self._weights[node].shape
        rows, unit = index // units, int(index.flat[0]) % units
        group = self._group(GroupKind.ROWWISE, node, index.shape, key=_key(rows))
        values, is_read = self._layer_inputs.setdefault(group, ([0.0] * inputs, np.zeros(inputs, bool)))
        new = np.flatnonzero((self._weights[node][unit] != 0) & ~is_read)
        if index.ndim or not len(new):
            found = [self.value(node["input"], rows * inputs + place) for place in new]
        else:
            found = self._single_values(node["input"], rows * inputs + new)
        for place, value in zip(new.tolist(), found, strict=True):
            values[place], is_read[place] = value, True
        column = group.add(RowOperands(values, (unit,)), key=unit)
        group.reads |= dict.fromkeys(one for one in found if isinstance(one, ColumnView))
        return column

    def _reduction(self, node: Node, index: np.ndarray) -> ColumnView:
        """Add a sum or a maximum. Terms that are mostly of one channel become a further axis of the rows."""
        count, op = node.sources[0].shape[-1], "amax" if node.op == "amax" else "sum"
        steps = np.arange(count).reshape(-1, *[1] * index.ndim)
        terms = [index * count + steps]
        if node.op == "matmul":
            groups, rows, columns = np.unravel_index(index, node.shape[1:])
            terms = [
                (groups * node.shape[2] + rows) * count + steps,
                (groups * count + steps) * node.shape[3] + columns,
            ]
        pairs = list(zip(node.sources, terms, strict=True))

        def term(at: int | slice, shape: Rows) -> Value:
            values = [self.value(source, np.asarray(features[at])) for source, features in pairs]
            return self._rowwise(node, "mul", shape, values) if node.op == "matmul" else values[0]

        kinds = max(
            len(np.unique(self._labels[x][features.reshape(count, -1)[:, 0]])) for x, features in pairs
        )
        if index.ndim < 2 and count >= FEWEST_ROWS and 4 * kinds <= count:
            looped = term(slice(None), (count, *index.shape))
            group = self._group(GroupKind.REDUCTION, node, index.shape, op, count)
            return group.add(RowOperands((looped,)), [looped], looped)
        return self._rowwise(node, op, index.shape, [term(place, index.shape) for place in range(count)])

    def _convolution(self, node: Node, unit: int) -> ColumnView:
        """Add one output channel. It reads padded copies of the inputs, in which each weight meets a run."""
        if node not in self._windows:
            self._windows[node] = PaddedWindows(node)
        reads = [
            self._padded(node, channel, start)._replace(axes=(), offset=offset)
            for channel, start, offset in self._windows[node].reads(unit)
        ]
        rows = (node.type.size // node.shape[1],)
        return self._group(GroupKind.CONVOLUTION, node, rows).add((unit, reads), reads)

    def _padded(self, node: Node, channel: int, start: tuple[int, ...]) -> ColumnView:
        windows, source = self._windows[node], node["self"]
        if (channel, start) not in windows.copies:
            places, size = windows.places(start), source.type.size // source.shape[1]
            plane = self._stored(node, source, np.squeeze(channel * size + np.arange(size)))
            part = CopiedPart(plane, np.flatnonzero(places >= 0), plane.offset + places[places >= 0])
            windows.copies[channel, start] = self._copy_of(node, (len(places) + PANEL,), [part], "padded")
        return windows.copies[channel, start]

    def _lookup(self, node: Node, index: np.ndarray) -> ColumnView:
        table, rows = node["table"], node["rows"][index]
        if table.op == "constant":
            return self._rowwise(
                node, "lookup", index.shape, [self.value(node["position"], index)], (int(rows.flat[0]),)
            )
        used, places = np.unique(rows, return_inverse=True)
        length = table.shape[-1]
        entries = self._stored(node, table, (used[:, None] * length + np.arange(length)).ravel())
        positions, starts = self._stored(node, node["position"], index), np.full(floats_in(index.shape), -1)
        starts[offsets_in(index.shape)] = places.reshape(index.shape) * length
        return self._group(GroupKind.LOOKUP, node, index.shape).add(
            (entries, positions, starts), [entries, positions]
        )


def _along(value: Value, axes: Sequence[int]) -> Value:
    """Return the value for a reader whose axes are those listed for each of the present reader's."""
    if isinstance(value, float):
        return value
    return value._replace(axes=tuple(axes[axis] for axis in value.axes))


def _held(part: CopiedPart) -> np.ndarray:
    """Return the values that a copy from a constant takes."""
    return part.source.group.members[part.source.place][part.sources]


def _by_source(node: Node, features: np.ndarray) -> Iterator[tuple[Node, np.ndarray, np.ndarray]]:
    """Yield each source that gives some of a gather's features: its own features, and which they are."""
    indices, start = node["indices"][features], 0
    for source in node.sources:
        chosen = (indices >= start) & (indices < start + source.type.size)
        if chosen.any():
            yield source, indices[chosen] - start, chosen
        start += source.type.size
