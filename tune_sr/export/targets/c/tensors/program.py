"""Join the steps into one program, which leaves out the rows that are padding.

The padded rows at the end of a list are equal. A step that treats all rows alike therefore computes only the
first of them, and a sum counts that one for all. This needs no knowledge of the model's mask, and is exact
for a model that has none. The program finds how many rows differ, the *live* ones, by comparing the columns
that such a step reads. Before anything else reads a column that was cut short, its last value is repeated.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tune_sr.export.description import Port
from tune_sr.export.targets.c.literals import ConstantTables, floats
from tune_sr.export.targets.c.network import PANEL, Workspace
from tune_sr.export.targets.c.tensors.channels import FEWEST_ROWS
from tune_sr.export.targets.c.tensors.columns import ColumnGroup, ColumnView
from tune_sr.export.targets.c.tensors.expansion import expanded
from tune_sr.export.targets.c.tensors.kernels import KERNELS, addresses_of
from tune_sr.export.targets.c.tensors.masking import MaskedPadding, masked_padding
from tune_sr.export.targets.c.tensors.row_steps import RowCode
from tune_sr.export.targets.c.tensors.schedule import ColumnMemory, ProgramStep, pitch, steps_of
from tune_sr.export.targets.c.tensors.splitting import split
from tune_sr.graph.nodes import Graph, Node
from tune_sr.graph.ops import Kind

_MOST_WRITTEN_OUT = 4000  # Each thousand weights take a compiler about half a second.


@dataclass(frozen=True)
class TensorProgram:
    template = "tensors.c.jinja"

    workspace: Workspace
    slots_start: int  # The slots of the steps follow the columns, from this float on.
    functions: list[RowCode]
    statements: list[str]


def has_many_rows(graph: Graph) -> bool:
    """Return whether a graph of `for_c` needs this program, rather than one with an event in each lane."""

    def needs_it(node: Node) -> bool:
        if node.op in ("linear", "softmax", "log_softmax"):
            return node.type.size >= FEWEST_ROWS * node.shape[-1]
        return node.kind in (Kind.LAYER, Kind.POOLING) or node.op in ("matmul", "lookup", "topk")

    return any(map(needs_it, graph.nodes))


class _LiveRows:
    """Writes the statements that count the live rows, and that complete the columns which were cut short."""

    def __init__(
        self,
        steps: Sequence[ProgramStep],
        outputs: Sequence[ColumnView],
        memory: ColumnMemory,
        tables: ConstantTables,
    ) -> None:
        self.statements: list[str] = []
        self._memory, self._tables = memory, tables
        lengths = {length for step in steps if step.skips_padding for length in step.loops}
        self._masked = {length: masked_padding(steps, length, outputs) for length in lengths}
        self._in_pairs = {step.loops[0] for step in steps if len(step.loops) > 1 and step.skips_padding}
        self._counts: dict[int, str] = {}  # Each length of a list has the variable with its live rows so far.
        self._covered: set[tuple[ColumnGroup, int]] = set()  # The counts hold for these columns.
        self._short: dict[ColumnGroup, list[str]] = {}  # These groups were computed up to these counts.

    def masked(self, step: ProgramStep) -> MaskedPadding | None:
        return self._masked[step.loops[-1]] if step.skips_padding else None

    def prepare(self, step: ProgramStep) -> list[str]:
        """Write what has to precede a step. Return the live rows of its axes, and the rows to compute."""
        if not step.skips_padding:
            self.complete(step.reads)
            return list(map(str, (*step.loops, *step.loops[-1:])))
        for length in dict.fromkeys(step.loops):
            self._count(length, [one for one in step.reads if one.axes and one.group.rows == (length,)])
        counts = [self._counts[length] for length in step.loops]
        for read in step.reads:
            if self._short.get(read.group) != [counts[axis] for axis in read.axes]:
                self.complete([read])
        for group in step.groups:
            self._covered |= {(group, place) for place in range(len(group.members))}
            if group.rows:
                self._short[group] = counts[-len(group.rows) :]
        return [*counts, f"{counts[-1]}_real" if self.masked(step) else counts[-1]]

    def _count(self, length: int, reads: Sequence[ColumnView]) -> None:
        new = {(one.group, one.place): self._memory.address(one) for one in reads}
        new = {column: address for column, address in new.items() if column not in self._covered}
        if new or length not in self._counts:
            least = self._counts.get(length, "1" if length in self._in_pairs else "NN_LANES")
            name, table = f"live{len(self.statements)}", self._tables.indices([*new.values()])
            columns = f"work, {table}, {len(new)}, {length}"
            self.statements.append(f"const size_t {name} = nn_live_rows({columns}, {least});")
            if masked := self._masked[length]:
                is_padded = f"nn_ends_in({columns}, {floats([masked.fill])[0]})"
                self.statements.append(f"const size_t {name}_real = {name} - {is_padded};")
            self._counts[length] = name
            self._covered |= set(new)

    def complete(self, reads: Sequence[ColumnView]) -> None:
        for group in dict.fromkeys(read.group for read in reads if read.group in self._short):
            counts, lengths = ["1", *self._short.pop(group)][-2:], (1, *group.rows)[-2:]
            columns = f"work + {self._memory.starts[group]}, {len(group.members)}, {pitch(group)}"
            self.statements.append(f"nn_complete({columns}, {', '.join(map(str, [*counts, *lengths]))});")


def _runs(addresses: np.ndarray) -> np.ndarray:
    """Return the start and the length of each run of consecutive addresses."""
    firsts = np.flatnonzero(np.diff(addresses, prepend=-2) != 1)
    return np.stack([addresses[firsts], np.diff(firsts, append=len(addresses))], 1)


def tensor_program(
    graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port], tables: ConstantTables
) -> TensorProgram:
    groups, parts = split(expanded(graph), [port.size for port in inputs])
    steps, returned = steps_of(groups), [part.source for part in parts]
    memory, room = ColumnMemory(steps, returned), _MOST_WRITTEN_OUT
    functions: list[RowCode] = []
    stored = {(one.group, one.place) for one in (*returned, *(read for step in steps for read in step.reads))}
    live = _LiveRows(steps, returned, memory, tables)
    for step in steps:
        counts = live.prepare(step)
        if not step.is_on_rows:
            live.statements += KERNELS[step.groups[0].kind](step.groups[0], memory, tables)
            continue
        live.statements.append(f"nn_step_{len(functions)}({', '.join(['work', *counts])});")
        functions.append(code := RowCode(step, stored, memory, tables, room))
        code.add_reductions(live.masked(step))
        room -= code.network.weights * code.is_written_out
    live.complete(returned)
    sizes = [port.size for port in outputs]
    by_output = np.split(addresses_of(parts, sum(sizes), memory), np.cumsum(sizes)[:-1])
    for number, addresses in enumerate(by_output):
        runs, to = _runs(addresses), f"outputs[{number}] + event * {len(addresses)}"
        live.statements.append(f"nn_write_output({to}, work, {tables.indices(runs)}, {len(runs)});")
    slots = [0, 0]  # Steps keep their slots behind the columns, or among their variables if written out.
    for code in functions:
        slots[code.is_written_out] = max(slots[code.is_written_out], code.network.slots + code.totals)
    workspace = Workspace(memory.size // PANEL + slots[0], local_slots=slots[1])
    return TensorProgram(workspace, memory.size, functions, live.statements)
