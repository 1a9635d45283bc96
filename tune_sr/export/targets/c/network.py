"""Give each unit a slot, pack the weights, and write the statements that compute the stages."""

from dataclasses import dataclass, replace

import numpy as np

from tune_sr.export.targets.c.literals import ConstantTables, doubles, floats
from tune_sr.export.targets.c.stages import CFunction, Stage, StageKind, Stages

PANEL = 16  # A dense layer's panel has this many units, and a vector at most this many lanes.
GROUP = 4  # A sparse layer computes this many units side by side.
SPARE_SLOT = 1  # It takes the cells that are read along with others, and are not needed.
FIRST_INPUT_SLOT = PANEL
# Above this share of nonzero weights, the dense kernel is the quicker one.
_DENSE_ABOVE = 0.5
_DENSE_ABOVE_SINGLE = 0.15
_RELU = CFunction("relu")
_CHEAP = {"relu", "at_least", "at_most", "multiply", "add", "round", "abs", "square"}
_MOST_INLINED = 8  # Other functions are written out for at most this many units.
_MOST_ON_STACK = 96 * 1024
_FRAMES = 16 * 1024  # Everything else on the stack takes less than this.


@dataclass(frozen=True)
class Workspace:
    """The memory for the slots, and the stack that a call may take with the widest vectors."""

    slots: int
    local_slots: int = 0  # A function keeps so many more among its variables.

    @property
    def bytes(self) -> int:
        return 4 * PANEL * self.slots

    @property
    def on_heap(self) -> bool:
        return self.bytes + 4 * PANEL * self.local_slots > _MOST_ON_STACK

    @property
    def stack_bytes(self) -> int:
        return _FRAMES + 4 * PANEL * self.local_slots + (0 if self.on_heap else self.bytes)


def round_up(count: int, step: int) -> int:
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
    def dense_weights(self) -> int:
        """The number of weights that the stages would have if each unit read all of its stage's sources."""
        return sum(len(stage.units) * len(np.unique(stage.sources)) for stage in self.stages)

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
        free += round_up(len(slots), PANEL)
        if len(slots):
            stages.append(replace(stage, units=slot_of[stage.units], sources=slot_of[stage.sources]))
    return PlacedNetwork(lowered.stages[0].units - 1, tuple(stages), slot_of[lowered.outputs], free)


def _dense_arguments(stage: Stage, tables: ConstantTables) -> str:
    sources, columns = np.unique(stage.sources, return_inverse=True)
    matrix = np.zeros((round_up(len(stage.units), PANEL), 1 + len(sources)))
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


def _written_out(stage: Stage, relu: bool, tables: ConstantTables) -> list[str]:
    """Write each weight as a statement. Units go side by side, so that no sum waits for its last step."""
    lines: list[str] = []
    numbers: list[float] = []
    starts, lengths = np.searchsorted(stage.rows, np.arange(len(stage.units))), stage.lengths

    def number(value: float) -> str:
        numbers.append(value)
        return f"nn_all(w[{len(numbers) - 1}])"

    def term(row: int, n: int) -> str:
        source, weight = f"x[{stage.sources[n]}]", stage.weights[n]
        return f"s{row} + {source}" if weight == 1 else f"nn_fma({number(weight)}, {source}, s{row})"

    for first in range(0, len(stage.units), GROUP):
        rows = range(first, min(first + GROUP, len(stage.units)))
        # A compiler drops the addition of -0.0, and must keep that of 0.0.
        sums = (f"s{row} = {number(stage.bias[row]) if stage.bias[row] else 'nn_all(-0.0f)'}" for row in rows)
        lines.append(f"{{ nn_floats {', '.join(sums)};")
        for step in range(lengths[first]):
            lines += [f"  s{row} = {term(row, starts[row] + step)};" for row in rows if step < lengths[row]]
        results = [f"x[{stage.units[row]}] = {'nn_relu' if relu else ''}(s{row});" for row in rows]
        lines.append(f"  {' '.join(results)} }}")
    return _reading(lines, "float", tables.floats(np.array(numbers))) if numbers else lines


def _reading(lines: list[str], kind: str, table: str) -> list[str]:
    """Return a block of these statements, in which `w` is the table."""
    return [f"{{ const {kind} *w = (const {kind} *)nn_unknown({table});", *lines, "}"]


def long_sum_arguments(
    rows: np.ndarray, sources: np.ndarray, weights: np.ndarray, bias: np.ndarray, tables: ConstantTables
) -> str:
    """Pack a layer for nn_long_sums. Each weight has its unit in `rows`, which rise."""
    lengths = np.bincount(rows, minlength=len(bias))
    numbers = np.insert(weights, np.cumsum(lengths) - lengths, bias)
    return f"{len(bias)}, {tables.doubles(numbers)}, {tables.indices(sources)}, {tables.indices(lengths)}"


def applied(functions: tuple[CFunction, ...], expression: str) -> str:
    for function in functions:
        arguments = ", ".join([expression, *floats(function.parameters)])
        expression = f"nn_{function.name}({arguments})"
    return expression


def _assignment(stage: Stage, target: str, sources: list[str], parameters: list[str]) -> str:
    """Return the statement that computes one vector of a formula."""
    if stage.in_double:
        sources = [f"nn_widen({source}, half)" for source in sources]
    names = {f"x{n}": text for n, text in enumerate(sources)} | {f"p{n}": x for n, x in enumerate(parameters)}
    expression = stage.formula.format(**names)
    return f"NN_IN_DOUBLE({target}, {expression})" if stage.in_double else f"{target} = {expression};"


class StatementWriter:
    """Writes a network's statements. They work on `slots`, and on the same memory as vectors, `x`."""

    def __init__(self, network: PlacedNetwork, tables: ConstantTables) -> None:
        self.network = network
        self.tables = tables
        self._packed: dict[tuple[Stage, bool], str] = {}

    def _weighted_sum(self, stage: Stage, dense_above: float) -> tuple[str, str]:
        """Return the name of the stage's kernel, and the tables that it takes."""
        dense_weights = round_up(len(stage.units), PANEL) * len(np.unique(stage.sources))
        dense = stage.is_layer and len(stage.weights) / max(dense_weights, 1) > dense_above
        if (stage, dense) not in self._packed:
            pack = _dense_arguments if dense else _sparse_arguments
            self._packed[stage, dense] = pack(stage, self.tables)
        return "nn_dense" if dense else "nn_sparse", self._packed[stage, dense]

    def _long_sums(self, stage: Stage) -> str:
        packed = long_sum_arguments(stage.rows, stage.sources, stage.weights, stage.bias, self.tables)
        return f"{packed}, {', '.join(doubles(stage.grid))}"

    def _entries(self, stage: Stage, lanes: str) -> str:
        assert stage.parameters is not None
        units = f"{stage.units[0]}, {len(stage.units)}, {self.tables.indices(stage.sources)}"
        entries = f"{self.tables.floats(stage.parameters)}, {stage.parameters.shape[1]}, {int(stage.wraps)}"
        return f"nn_entries((float *)x, {lanes}, {units}, {entries});"

    def _formula(self, stage: Stage, *, is_single: bool = False, written_out: bool = False) -> list[str]:
        """Return the statements of a formula. For a single event, a vector holds neighbouring units."""
        assert stage.parameters is not None
        start, size = stage.units[0], len(stage.units)
        sources, kind = stage.sources.reshape(size, -1), "_doubles" if stage.in_double else ""

        table_of = self.tables.doubles if kind else self.tables.floats
        is_uniform = (stage.parameters == stage.parameters[0]).all(0)
        uniform = [f"nn_all{kind}({text})" for text in (doubles if kind else floats)(stage.parameters[0])]
        if written_out:
            lines, own = [], stage.parameters[:, ~is_uniform]
            for row, places in enumerate(np.arange(own.size).reshape(own.shape)):
                varying = (f"nn_all{kind}(w[{place}])" for place in places)
                numbers = [
                    text if same else next(varying) for text, same in zip(uniform, is_uniform, strict=True)
                ]
                lines.append(
                    _assignment(stage, f"x[{start + row}]", [f"x[{n}]" for n in sources[row]], numbers)
                )
            return _reading(lines, "double" if kind else "float", table_of(own)) if own.size else lines
        padding = [(0, -size % PANEL * is_single)]
        names = [self.tables.indices(np.pad(column, padding, "edge")) for column in sources.T]
        read = [f"nn_pick(slots, {name} + n)" if is_single else f"x[{name}[n]]" for name in names]
        parameters = list(uniform)
        for place in np.flatnonzero(~is_uniform):
            name = table_of(np.pad(stage.parameters[:, place], padding, "edge"))
            side_by_side = f"nn_load{kind}({name} + n{', half' if kind else ''})"
            parameters[place] = side_by_side if is_single else f"nn_all{kind}({name}[n])"
        step, target = ("NN_LANES", f"x[({start} + n) / NN_LANES]") if is_single else (1, f"x[{start} + n]")
        return [f"for (size_t n = 0; n < {size}; n += {step}) {_assignment(stage, target, read, parameters)}"]

    def for_lanes(self, *, written_out: bool = False) -> list[str]:
        """Return the statements for vectors. A small network runs quicker written out, and builds slower."""
        lines = []
        for stage in self.network.stages:
            start, size, functions = stage.units[0], len(stage.units), stage.functions
            if stage.grid:
                places = f"(float *)(x + {start}), NN_LANES, (float *)x, NN_LANES"
                lines.append(f"nn_long_sums({places}, {self._long_sums(stage)});")
            elif stage.kind is StageKind.WEIGHTED_SUM:
                relu = functions[:1] == (_RELU,)
                functions = functions[relu:]
                if written_out:
                    lines += _written_out(stage, relu, self.tables)
                else:
                    kernel, arguments = self._weighted_sum(stage, _DENSE_ABOVE)
                    lines.append(f"{kernel}(x, {start}, {size}, {arguments}, {int(relu)});")
            if stage.kind is StageKind.ENTRY:
                lines.append(self._entries(stage, "NN_LANES"))
            if stage.kind is StageKind.FORMULA:
                is_short = size <= _MOST_INLINED or not stage.in_double
                lines += self._formula(stage, written_out=written_out and is_short)
            is_short = size <= _MOST_INLINED or all(function.name in _CHEAP for function in functions)
            if functions and written_out and is_short:
                lines += [f"x[{unit}] = {applied(functions, f'x[{unit}]')};" for unit in stage.units]
            elif functions:
                loop = f"for (size_t n = {start}; n < {start + size}; n++)"
                lines.append(f"{loop} x[n] = {applied(functions, 'x[n]')};")
            if stage.softmax:
                lines.append(f"nn_softmax(x + {start}, {size}, {int(stage.softmax == 'log_softmax')});")
        return lines

    def for_one_event(self) -> list[str]:
        lines = []
        for stage in self.network.stages:
            start, size = stage.units[0], len(stage.units)
            if stage.grid:
                lines.append(f"nn_long_sums_single(slots, {start}, {self._long_sums(stage)});")
            elif stage.kind is StageKind.WEIGHTED_SUM:
                kernel, arguments = self._weighted_sum(stage, _DENSE_ABOVE_SINGLE)
                lines.append(f"{kernel}_single(slots, {start}, {size}, {arguments});")
            if stage.kind is StageKind.ENTRY:
                lines.append(self._entries(stage, "1"))
            if stage.kind is StageKind.FORMULA:
                lines += self._formula(stage, is_single=True)
            if stage.functions:
                loop = f"for (size_t n = {start} / NN_LANES; n * NN_LANES < {start + size}; n++)"
                lines.append(f"{loop} x[n] = {applied(stage.functions, 'x[n]')};")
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
