"""Write a step that runs one network on each row, on each pair of rows, or once for the event.

The step's groups become a graph whose "events" are the rows. So its statements are those of any network.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from tune_sr.export.targets.c.literals import ConstantTables, floats
from tune_sr.export.targets.c.network import PANEL, StatementWriter, place, round_up
from tune_sr.export.targets.c.rounding import formula
from tune_sr.export.targets.c.stages import stages_of
from tune_sr.export.targets.c.tensors.columns import ColumnGroup, ColumnView, GroupKind, Value
from tune_sr.export.targets.c.tensors.masking import MaskedPadding
from tune_sr.export.targets.c.tensors.schedule import ColumnMemory, ProgramStep
from tune_sr.graph.nodes import Graph, Node, constant
from tune_sr.graph.passes.numbering import event_constant, gather_features
from tune_sr.graph.passes.per_event import affine
from tune_sr.graph.passes.ranges import weight_and_bias
from tune_sr.graph.types import TensorType

_MOST_WRITTEN_OUT = 1500  # A step with more weights reads them from tables.
_MOST_LOCAL_SLOTS = 512
_SINGLE_ABOVE = 0.3  # Above this share of nonzero weights, a step without rows is quicker from tables.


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
        if group.op == "affine":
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


class RowCode:
    """The parts of the function for a step, which templates/tensors.c.jinja joins.

    `stored` has the columns that later steps read. At most `room` weights are written out as statements.
    """

    def __init__(
        self,
        step: ProgramStep,
        stored: Collection[tuple[ColumnGroup, int]],
        memory: ColumnMemory,
        tables: ConstantTables,
        room: int,
    ) -> None:
        self.loops, self._memory, self._tables, self._reads = step.loops, memory, tables, step.reads
        self._reductions = [group for group in step.groups if group.kind is GroupKind.REDUCTION]
        self._kept = [
            ColumnView(group, number, tuple(range(len(step.loops))))
            for group in step.groups
            for number in range(len(group.members))
            if group.kind is GroupKind.ROWWISE and (group, number) in stored
        ]
        terms = [member.values[0] for group in self._reductions for member in group.members]
        rows = _RowGraph(step, self._reads)
        graph = Graph.between([rows.start], [rows.joined([*self._kept, *terms])])
        network = self.network = place(stages_of(graph, keeps_inputs=True))
        # The slots of a step that is written out are variables, which a compiler can keep in registers.
        self.is_written_out = (
            network.weights <= min(room, _MOST_WRITTEN_OUT)
            and network.slots <= _MOST_LOCAL_SLOTS
            and (bool(self.loops) or network.weights <= _SINGLE_ABOVE * network.dense_weights)
        )
        self.is_single = not self.loops and not self.is_written_out  # It has a unit in each lane.
        writer = StatementWriter(network, tables)
        self.statements = (
            writer.for_one_event() if self.is_single else writer.for_lanes(written_out=self.is_written_out)
        )
        self.loads = {axes: self._loads(axes) for axes in [(), (0,), (1,), (0, 1)]}
        self.stores = self._stores()
        self.totals = 0  # So many sums and maxima are kept while it runs.
        self.first_terms: list[str] = []
        self.terms: list[str] = []
        self.results: list[str] = []

    def _each(self, statement: str, *lists: Sequence[int]) -> list[str]:
        """Return a statement for each place of these lists, whose entries fill its gaps."""
        if self.is_written_out or len(lists[0]) < 2:
            return [statement.format(*entries) for entries in zip(*lists, strict=True)]
        entries = (f"{self._tables.indices(one)}[n]" for one in lists)
        return [f"for (size_t n = 0; n < {len(lists[0])}; n++) {statement.format(*entries)}"]

    def _vector(self, axes: int) -> str:
        """Return the present vector of a column with so many axes, with a gap for its address."""
        line = f"j * {round_up(self.loops[-1], PANEL)} + " if axes > 1 else ""
        return f"NN_AT(work + {{}} + {line}row)"

    def _loads(self, axes: tuple[int, ...]) -> list[str]:
        """Return the statements that load the columns which vary along these axes."""
        reads = [self._reads[number] for number in self.network.inputs]
        chosen = [number for number, read in enumerate(reads) if read.axes == axes]
        if self.is_single:
            text = "slots[{}] = work[{}];"
        elif len(self.loops) - 1 in axes:
            text = f"x[{{}}] = {self._vector(len(axes))};"
        else:
            text = "x[{}] = nn_all(work[{} + j]);" if axes else "x[{}] = nn_all(work[{}]);"
        addresses = [self._memory.address(reads[number]) for number in chosen]
        return self._each(text, self.network.input_slots[chosen].tolist(), addresses)

    def _stores(self) -> list[str]:
        text = "work[{}] = slots[{}];" if self.is_single else "work[{}] = x[{}][0];"
        text = f"{self._vector(len(self.loops))} = x[{{}}];" if self.loops else text
        slots = self.network.outputs[: len(self._kept)].tolist()
        return self._each(text, list(map(self._memory.address, self._kept)), slots)

    def add_reductions(self, masked: MaskedPadding | None) -> None:
        """Write the sums and the maxima. If the padding is `masked`, the loop may end before it."""
        slots = self.network.outputs[len(self._kept) :].tolist()
        for group in self._reductions:
            count, is_sum = len(group.members), group.op == "sum"
            own = range(self.totals, self.totals + round_up(count, 4))
            self.first_terms += self._each(
                f"totals[{{}}] = nn_all({'0.0f' if is_sum else '-INFINITY'});", own
            )
            if masked and not is_sum:
                padded = zip(
                    own, floats([masked.terms[group, number] for number in range(count)]), strict=False
                )
                self.first_terms += [f"if (end < rows) totals[{n}] = nn_all({term});" for n, term in padded]
            function = "nn_add_term" if is_sum else "nn_keep_larger"
            self.terms += self._each(
                f"{function}(totals + {{}}, x[{{}}], times);", own[:count], slots[:count]
            )
            addresses = [self._memory.address(ColumnView(group, number, ())) for number in range(count)]
            if len(self.loops) > 1:
                self.results += self._each(f"{self._vector(1)} = totals[{{}}];", addresses, own[:count])
            else:
                totals = f"totals + {own.start}, {len(own)}, {int(is_sum)}"
                self.results.append(f"nn_join_lanes(work + {addresses[0]}, {totals});")
            self.totals, slots = own.stop, slots[count:]
