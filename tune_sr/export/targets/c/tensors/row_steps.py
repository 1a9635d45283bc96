"""Write a step that runs one network on each row, on each pair of rows, or once for the event.

The step's groups become a graph whose "events" are the rows. So its statements are those of any network.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tune_sr.export.targets.c.literals import ConstantTables
from tune_sr.export.targets.c.network import PANEL, StatementWriter, place, round_up
from tune_sr.export.targets.c.rounding import formula
from tune_sr.export.targets.c.stages import stages_of
from tune_sr.export.targets.c.tensors.columns import ColumnGroup, ColumnView, GroupKind, Value
from tune_sr.export.targets.c.tensors.schedule import ColumnMemory, ProgramStep
from tune_sr.graph.nodes import Graph, Node, constant
from tune_sr.graph.passes.numbering import event_constant, gather_features
from tune_sr.graph.passes.per_event import affine
from tune_sr.graph.passes.ranges import weight_and_bias
from tune_sr.graph.types import TensorType

_MOST_WRITTEN_OUT = 1500  # A step with more weights reads them from tables.
_MOST_LOCAL_SLOTS = 512


class _RowGraph:
    """The graph of one row. Its inputs are the columns that the step reads from memory."""

    def __init__(self, step: ProgramStep, reads: Sequence[ColumnView]) -> None:
        self.start = Node("input", {}, TensorType((None, len(reads)), torch.float32))
        self._inputs = {column: number for number, column in enumerate(reads)}
        self._nodes: dict[ColumnGroup, Node] = {}
        for group in step.groups:
            if group.kind is GroupKind.ROWWISE:
                self._nodes[group] = self._node(group)

    def joined(self, values: Sequence[Value]) -> Node:
        """Return a node with these values as its features."""
        numbers = [one for one in values if isinstance(one, float)]
        constants = event_constant(np.array(numbers))
        if len(numbers) == len(values):
            return constants
        starts: dict[Node, int] = {}
        indices, size, used = [], 0, 0
        for value in values:
            if not isinstance(value, ColumnView):
                source, feature, used = constants, used, used + 1
            elif value.group in self._nodes:
                source, feature = self._nodes[value.group], value.place
            else:
                source, feature = self.start, self._inputs[value]
            if source not in starts:
                starts[source], size = size, size + source.type.size
            indices.append(starts[source] + feature)
        return gather_features(list(starts), np.array(indices), torch.float32)

    def _node(self, group: ColumnGroup) -> Node:
        node, kind = group.node, TensorType((None, len(group.members)), torch.float32)
        details = np.array([member.details for member in group.members]).T
        if group.op == "linear":
            weight, bias = (constant(part[details[0]]) for part in weight_and_bias(node))
            return node.changed(
                kind.shape, input=self.joined(group.members[0].values), weight=weight, bias=bias
            )
        if group.op in ("sum", "amax"):
            terms = self.joined([value for member in group.members for value in member.values])
            return Node(group.op, {"self": terms}, kind)
        operands = list(map(self.joined, zip(*(member.values for member in group.members), strict=True)))
        if group.op in ("affine", "scale"):
            return affine(operands[0], *details)
        if group.op == "lookup":
            arguments = {
                "self": operands[0],
                "table": node["table"].value.numpy()[details[0]],
                "wraps": node["wraps"],
            }
            return Node("entry", arguments, kind)
        if group.op == "formula":
            return formula(node["text"], operands, in_double=node["in_double"])
        if group.op != node.op:
            return Node(group.op, {"self": operands[0], "other": operands[1]}, kind)
        names = [name for name, argument in node.arguments.items() if isinstance(argument, Node)]
        return node.changed(kind.shape, **dict(zip(names, operands, strict=True)))


@dataclass(frozen=True)
class RowCode:
    """The parts of the function for a step, as templates/tensors.c.jinja joins them."""

    loops: tuple[int, ...]
    slots: int
    is_local: bool  # It is written out, so its slots are variables that a compiler can keep in registers.
    is_single: bool  # It runs once, with a unit in each lane.
    loads: dict[tuple[int, ...], list[str]]  # They are sorted by the axes along which their columns vary.
    statements: list[str]
    stores: list[str]
    totals: int  # So many sums and maxima are kept while it runs.
    first_terms: list[str]
    terms: list[str]
    results: list[str]


class _RowWriter:
    def __init__(self, tables: ConstantTables, *, written_out: bool) -> None:
        self._tables, self._written_out = tables, written_out

    def each(self, statement: str, *lists: Sequence[int]) -> list[str]:
        """Return a statement for each place of these lists, whose entries fill its gaps."""
        if self._written_out or len(lists[0]) < 2:
            return [statement.format(*entries) for entries in zip(*lists, strict=True)]
        entries = (f"{self._tables.indices(one)}[n]" for one in lists)
        return [f"for (size_t n = 0; n < {len(lists[0])}; n++) {statement.format(*entries)}"]


def row_code(
    step: ProgramStep,
    stored: Collection[tuple[ColumnGroup, int]],
    memory: ColumnMemory,
    tables: ConstantTables,
    room: int,
) -> tuple[RowCode, int]:
    """Return a step's code, and the number of weights that it writes out, which is at most `room`."""
    reads, loops, every_axis = step.reads, step.loops, tuple(range(len(step.loops)))
    kept = [
        ColumnView(group, number, every_axis)
        for group in step.groups
        for number in range(len(group.members))
        if group.kind is GroupKind.ROWWISE and (group, number) in stored
    ]
    reductions = [group for group in step.groups if group.kind is GroupKind.REDUCTION]
    terms = [member.values[0] for group in reductions for member in group.members]
    graph = _RowGraph(step, reads)
    network = place(
        stages_of(Graph.between([graph.start], [graph.joined([*kept, *terms])]), keeps_inputs=True)
    )
    is_local = network.weights <= min(room, _MOST_WRITTEN_OUT) and network.slots <= _MOST_LOCAL_SLOTS
    is_local &= bool(loops) or network.weights <= 0.3 * network.dense_weights
    is_single = not loops and not is_local
    writer, each = StatementWriter(network, tables), _RowWriter(tables, written_out=is_local).each
    pair = f"j * {round_up(loops[-1], PANEL)} + " if len(loops) > 1 else ""
    loads = {}
    for axes in [(), (0,), (1,), (0, 1)]:
        chosen = [
            (slot, reads[n])
            for slot, n in zip(network.input_slots, network.inputs, strict=True)
            if reads[n].axes == axes
        ]
        if is_single:
            text = "slots[{}] = work[{}];"
        elif len(loops) - 1 in axes:
            text = f"x[{{}}] = NN_AT(work + {{}} + {pair if len(axes) > 1 else ''}row);"
        else:
            text = f"x[{{}}] = nn_all(work[{{}}{' + j' if axes else ''}]);"
        loads[axes] = each(text, [slot for slot, _ in chosen], [memory.address(read) for _, read in chosen])
    text = (
        f"NN_AT(work + {{}} + {pair}row) = x[{{}}];"
        if loops
        else "work[{}] = slots[{}];"
        if is_single
        else "work[{}] = x[{}][0];"
    )
    stores = each(text, list(map(memory.address, kept)), network.outputs[: len(kept)].tolist())
    first_terms, added, results, totals, done = [], [], [], 0, len(kept)
    for group in reductions:
        count, is_sum = len(group.members), group.op == "sum"
        own, slots = range(totals, totals + round_up(count, 4)), network.outputs[done : done + count].tolist()
        first_terms += each(f"totals[{{}}] = nn_all({'0.0f' if is_sum else '-INFINITY'});", own)
        added += each(
            f"nn_{'add_term' if is_sum else 'keep_larger'}(totals + {{}}, x[{{}}], times);",
            own[:count],
            slots,
        )
        addresses = [memory.address(ColumnView(group, number, ())) for number in range(count)]
        if len(loops) > 1:
            results += each("NN_AT(work + {} + row) = totals[{}];", addresses, own[:count])
        else:
            results.append(
                f"nn_join_lanes(work + {addresses[0]}, totals + {totals}, {len(own)}, {int(is_sum)});"
            )
        totals, done = own.stop, done + count
    statements = writer.for_one_event() if is_single else writer.for_lanes(written_out=is_local)
    code = RowCode(
        loops,
        network.slots,
        is_local,
        is_single,
        loads,
        statements,
        stores,
        totals,
        first_terms,
        added,
        results,
    )
    return code, network.weights * is_local
