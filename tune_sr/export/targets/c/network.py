"""Give each unit a slot, pack the weights, and write the statements that compute the stages."""

from dataclasses import dataclass, replace

import numpy as np

from tune_sr.export.targets.c.literals import ConstantTables, floats
from tune_sr.export.targets.c.stages import CFunction, Stage, StageKind, Stages

PANEL = 16  # A dense layer's panel has this many units, and a vector at most this many lanes.
GROUP = 4  # A sparse layer computes this many units side by side.
SPARE_SLOT = 1  # It takes the cells that are read along with others, and are not needed.
FIRST_INPUT_SLOT = PANEL
# Above this share of nonzero weights, the dense kernel is the quicker one.
_DENSE_ABOVE = 0.5
_DENSE_ABOVE_SINGLE = 0.15
_RELU = CFunction("relu")
_MOST_ON_STACK = 96 * 1024
_FRAMES = 16 * 1024  # Everything else on the stack takes less than this.


@dataclass(frozen=True)
class Workspace:
    """The memory for the slots, and the stack that a call may take with the widest vectors."""

    slots: int

    @property
    def bytes(self) -> int:
        return 4 * PANEL * self.slots

    @property
    def on_heap(self) -> bool:
        return self.bytes > _MOST_ON_STACK

    @property
    def stack_bytes(self) -> int:
        return _FRAMES + (0 if self.on_heap else self.bytes)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


@dataclass(frozen=True, eq=False)
class PlacedNetwork:
    """The stages, with slots in place of unit numbers."""

    inputs: np.ndarray  # These input features are read, in the order of their slots.
    stages: tuple[Stage, ...]
    outputs: np.ndarray  # Each output has a slot.
    slots: int

    @property
    def weights(self) -> int:
        return sum(len(stage.weights) for stage in self.stages)

    @property
    def input_slots(self) -> np.ndarray:
        return FIRST_INPUT_SLOT + np.arange(len(self.inputs))


def place(lowered: Stages) -> PlacedNetwork:
    slot_of = np.zeros(lowered.count, int)
    free = FIRST_INPUT_SLOT
    stages = []
    for unsorted in lowered.stages:
        stage = unsorted.keeping(np.argsort(-unsorted.lengths, kind="stable"))  # Groups are then even.
        slots = free + np.arange(len(stage.units))
        slot_of[stage.units] = slots
        free += _round_up(len(slots), PANEL)
        if len(slots):
            stages.append(replace(stage, units=slot_of[stage.units], sources=slot_of[stage.sources]))
    return PlacedNetwork(lowered.stages[0].units - 1, tuple(stages), slot_of[lowered.outputs], free)


def _dense_arguments(stage: Stage, tables: ConstantTables) -> str:
    sources, columns = np.unique(stage.sources, return_inverse=True)
    matrix = np.zeros((_round_up(len(stage.units), PANEL), 1 + len(sources)))
    matrix[: len(stage.units), 0] = stage.bias
    np.add.at(matrix, (stage.rows, 1 + columns), stage.weights)
    panels = matrix.reshape(-1, PANEL, matrix.shape[1]).transpose(0, 2, 1)
    return f"{tables.floats(panels)}, {tables.indices(sources)}, {len(sources)}"


def _sparse_arguments(stage: Stage, tables: ConstantTables) -> str:
    """Pack a sparse layer. A unit with fewer weights than its group's first gets zeros, which read slot 0."""
    lengths = stage.lengths[::GROUP]
    group_starts = np.cumsum(lengths) - lengths
    step_in_row = np.arange(len(stage.rows)) - np.searchsorted(stage.rows, stage.rows)
    steps = group_starts[stage.rows // GROUP] + step_in_row
    sources = np.zeros((lengths.sum(), GROUP), int)
    sources[steps, stage.rows % GROUP] = stage.sources
    weights = np.zeros(sources.shape)
    weights[steps, stage.rows % GROUP] = stage.weights
    biases = np.pad(stage.bias, (0, -len(stage.bias) % GROUP)).reshape(-1, GROUP)
    weights = np.insert(weights, group_starts, biases, axis=0)
    return f"{tables.floats(weights)}, {tables.indices(sources)}, {tables.indices(lengths)}"


def _written_out(stage: Stage, relu: bool) -> list[str]:
    """Write each weight as a statement. Units go side by side, so that no sum waits for its last step."""
    lines, weights, biases = [], floats(stage.weights), floats(stage.bias)
    starts = np.searchsorted(stage.rows, np.arange(len(stage.units)))
    lengths = stage.lengths
    for first in range(0, len(stage.units), GROUP):
        rows = range(first, min(first + GROUP, len(stage.units)))
        sums = ", ".join(f"s{row} = nn_all({biases[row]})" for row in rows)
        lines.append(f"{{ nn_floats {sums};")
        for step in range(lengths[first]):
            terms = [(row, starts[row] + step) for row in rows if step < lengths[row]]
            lines += [
                f"  s{row} = nn_fma(nn_all({weights[n]}), x[{stage.sources[n]}], s{row});" for row, n in terms
            ]
        results = [f"x[{stage.units[row]}] = {'nn_relu' if relu else ''}(s{row});" for row in rows]
        lines.append(f"  {' '.join(results)} }}")
    return lines


def _applied(functions: tuple[CFunction, ...]) -> str:
    expression = "x[n]"
    for function in functions:
        arguments = ", ".join([expression, *floats(function.parameters)])
        expression = f"nn_{function.name}({arguments})"
    return expression


class StatementWriter:
    """Writes a network's statements. They work on `slots`, and on the same memory as vectors, `x`."""

    def __init__(self, network: PlacedNetwork, tables: ConstantTables) -> None:
        self.network = network
        self.tables = tables
        self._packed: dict[tuple[Stage, bool], str] = {}

    def _weighted_sum(self, stage: Stage, dense_above: float) -> tuple[str, str]:
        """Return the name of the stage's kernel, and the tables that it takes."""
        dense_weights = _round_up(len(stage.units), PANEL) * len(np.unique(stage.sources))
        dense = len(stage.weights) / max(dense_weights, 1) > dense_above
        if (stage, dense) not in self._packed:
            pack = _dense_arguments if dense else _sparse_arguments
            self._packed[stage, dense] = pack(stage, self.tables)
        return "nn_dense" if dense else "nn_sparse", self._packed[stage, dense]

    def _formula(self, stage: Stage, lanes: str) -> str:
        assert stage.parameters is not None
        size, inputs, parameters = len(stage.units), stage.lengths[0], stage.parameters.shape[1]
        sources, numbers = self.tables.indices(stage.sources), self.tables.doubles(stage.parameters)
        tables = f"{sources}, {inputs}, {numbers}, {parameters}"
        return f"NN_FORMULA({lanes}, {stage.units[0]}, {size}, {tables}, {stage.formula})"

    def for_lanes(self, *, written_out: bool = False) -> list[str]:
        """Return the statements for vectors. A small network runs quicker written out, and builds slower."""
        lines = []
        for stage in self.network.stages:
            start, size, functions = stage.units[0], len(stage.units), stage.functions
            if stage.kind is StageKind.WEIGHTED_SUM:
                relu = functions[:1] == (_RELU,)
                functions = functions[relu:]
                if written_out:
                    lines += _written_out(stage, relu)
                else:
                    kernel, arguments = self._weighted_sum(stage, _DENSE_ABOVE)
                    lines.append(f"{kernel}(x, {start}, {size}, {arguments}, {int(relu)});")
            if stage.kind is StageKind.PRODUCT:
                lines.append(f"nn_products(x, {start}, {size}, {self.tables.indices(stage.sources)});")
            if stage.kind is StageKind.FORMULA:
                lines.append(self._formula(stage, "NN_LANES"))
            if functions:
                loop = f"for (size_t n = {start}; n < {start + size}; n++)"
                lines.append(f"{loop} x[n] = {_applied(functions)};")
            if stage.softmax:
                lines.append(f"nn_softmax(x + {start}, {size}, {int(stage.softmax == 'log_softmax')});")
        return lines

    def for_one_event(self) -> list[str]:
        lines = []
        for stage in self.network.stages:
            start, size = stage.units[0], len(stage.units)
            if stage.kind is StageKind.WEIGHTED_SUM:
                kernel, arguments = self._weighted_sum(stage, _DENSE_ABOVE_SINGLE)
                lines.append(f"{kernel}_single(slots, {start}, {size}, {arguments});")
            if stage.kind is StageKind.PRODUCT:
                sources = self.tables.indices(stage.sources)
                lines.append(f"nn_products_single(slots, {start}, {size}, {sources});")
            if stage.kind is StageKind.FORMULA:
                lines.append(self._formula(stage, "1"))
            if stage.functions:
                loop = f"for (size_t n = {start} / NN_LANES; n * NN_LANES < {start + size}; n++)"
                lines.append(f"{loop} x[n] = {_applied(stage.functions)};")
            if stage.softmax:
                is_log = int(stage.softmax == "log_softmax")
                lines.append(f"nn_softmax_single(slots + {start}, {size}, {is_log});")
        return lines


def runs(cells: np.ndarray, slots: np.ndarray, size: int) -> np.ndarray:
    """Cover these rising positions of an array with runs of four, as nn_read_runs takes them."""
    found: list[list[int]] = []
    for cell, slot in zip(cells.tolist(), slots.tolist(), strict=True):
        if not found or cell >= found[-1][0] + 4:
            found.append([max(0, min(cell, size - 4)), *[SPARE_SLOT] * 4])
        found[-1][1 + cell - found[-1][0]] = slot
    return np.array(found, int).reshape(-1, 5)
