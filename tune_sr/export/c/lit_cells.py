"""The program that finds the lit cells of each coarse layer, and runs that layer's network on them."""

from dataclasses import dataclass

import numpy as np

from tune_sr.data.layout import Layout
from tune_sr.export.c.literals import Tables
from tune_sr.export.c.network import FIRST_INPUT_SLOT, Network, Writer, place, runs
from tune_sr.export.c.stages import lower
from tune_sr.export.c.workspace import Workspace
from tune_sr.export.trace import nodes
from tune_sr.export.trace.tracer import trace
from tune_sr.models.program import LitProgram, Span, Splitter, Window

_MOST_WRITTEN_OUT = 3000  # weights; each thousand takes a compiler about half a second


@dataclass(frozen=True)
class Layer:
    """Where a layer lies."""

    branch: int
    offset: int  # within one event of its branch
    start: int  # within the whole event
    rows: int
    columns: int


@dataclass(frozen=True)
class Gather:
    """The neighbours that a network reads in one window, cut down to the rows and columns that hold any."""

    window: Window
    layer: Layer
    first_row: str  # expressions of the lit cell's `row` and `column`
    first_column: str
    rows: int
    columns: int
    reach: int  # how many cells of the flat layer the runs span
    runs: str
    run_count: int
    cells: str  # a row, a column and a slot for each neighbour
    count: int


@dataclass(frozen=True)
class Fill:
    """One fine layer's part of a lit cell's block."""

    layer: Layer
    slots: str


@dataclass(frozen=True)
class Head:
    layer: Layer
    gathers: list[Gather]
    neighbours: range  # their slots
    own_slot: int | None
    statements: list[str]
    down: int
    across: int
    fills: list[Fill]
    slots: int


@dataclass(frozen=True)
class Copy:
    source: Layer
    target: Layer


@dataclass(frozen=True)
class LitCellProgram:
    template = "lit_cells.c.jinja"

    workspace: Workspace
    heads: list[Head]
    copies: list[Copy]

    @property
    def cleared(self) -> list[tuple[Layer, int]]:
        """The stretches of the outputs that heads write into, each as its first layer and its cells."""
        stretches: list[tuple[Layer, int]] = []
        for layer in (fill.layer for head in self.heads for fill in head.fills):
            first, cells = layer, layer.rows * layer.columns
            if stretches and layer.offset and stretches[-1][0].start + stretches[-1][1] == layer.start:
                first, earlier = stretches.pop()
                cells += earlier
            stretches.append((first, cells))
        return stretches


def _layers(layout: Layout) -> list[Layer]:
    branch_starts = np.cumsum([0, *layout.sizes]).tolist()
    layers = []
    for start, (rows, columns) in zip(layout.layer_starts, layout.layers, strict=False):
        branch = int(np.searchsorted(branch_starts, start, side="right")) - 1
        layers.append(Layer(branch, start - branch_starts[branch], start, rows, columns))
    return layers


def _first(position: str, positions: int, span: Span, skipped: int) -> str:
    if positions * span.times + span.plus >= 2**32:
        raise nodes.UnsupportedError("layers this long that are no whole multiples of each other")
    return f"(nn_ints)(({position} * {span.times}u + {span.plus}u) / {span.over}u) + ({skipped - span.back})"


def _gather(own: Layer, window: Window, layer: Layer, seen: np.ndarray, tables: Tables) -> Gather:
    """`seen` has a row, a column and a slot for each neighbour."""
    top, left = seen[:, :2].min(0).tolist()
    seen = seen - [top, left, 0]
    rows, columns = (seen[:, :2].max(0) + 1).tolist()
    flat = seen[:, 0] * layer.columns + seen[:, 1]
    order = np.argsort(flat)
    covering = runs(flat[order], seen[order, 2], flat.max() + 1)
    return Gather(
        window=window,
        layer=layer,
        first_row=_first("row", own.rows, window.rows, top),
        first_column=_first("column", own.columns, window.columns, left),
        rows=rows,
        columns=columns,
        reach=covering[:, 0].max() + 4,
        runs=tables.indices(covering),
        run_count=len(covering),
        cells=tables.indices(seen),
        count=len(seen),
    )


def _network(splitter: Splitter) -> Network:
    features = len(splitter.neighbours) + 1
    logits = trace(splitter.logits, [(features,)])
    return place(lower(nodes.Softmax(logits.width, (logits,), logarithm=False), features))


def _head(
    splitter: Splitter,
    network: Network,
    own: Layer,
    coarse: list[Layer],
    fine: list[Layer],
    tables: Tables,
    written_out: bool,
) -> Head:
    is_neighbour = network.inputs < len(splitter.neighbours)
    read = np.column_stack(
        [splitter.neighbours[network.inputs[is_neighbour]], network.input_slots[is_neighbour]]
    )
    gathers = []
    for number in np.unique(read[:, 0]):
        window = splitter.windows[number]
        gathers.append(_gather(own, window, coarse[window.layer], read[read[:, 0] == number, 1:], tables))
    by_layer = network.outputs.reshape(len(fine), -1)
    return Head(
        layer=own,
        gathers=gathers,
        neighbours=range(FIRST_INPUT_SLOT, FIRST_INPUT_SLOT + len(read)),
        own_slot=None if is_neighbour.all() else network.input_slots[-1],
        statements=Writer(network, tables).for_lanes(written_out=written_out),
        down=fine[0].rows // own.rows,
        across=fine[0].columns // own.columns,
        fills=[Fill(layer, tables.indices(slots)) for layer, slots in zip(fine, by_layer, strict=True)],
        slots=network.slots,
    )


def lit_cell_program(program: LitProgram, inputs: Layout, outputs: Layout, tables: Tables) -> LitCellProgram:
    coarse, fine = _layers(inputs), _layers(outputs)
    networks = {number: _network(splitter) for number, splitter in enumerate(program.splitters) if splitter}
    written_out = sum(network.weights for network in networks.values()) <= _MOST_WRITTEN_OUT
    heads, copies = [], []
    for number, (splitter, own) in enumerate(zip(program.splitters, coarse, strict=True)):
        covered = [fine[layer] for layer in program.covered[number]]
        if splitter is None:
            copies.append(Copy(own, covered[0]))
        else:
            heads.append(_head(splitter, networks[number], own, coarse, covered, tables, written_out))
    slots = max((head.slots for head in heads), default=FIRST_INPUT_SLOT)
    return LitCellProgram(Workspace(slots), heads, copies)
