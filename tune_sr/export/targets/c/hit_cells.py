"""The program that finds the hit cells of each coarse layer, and runs that layer's network on them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from tune_sr.data.layout import Layout
from tune_sr.data.statistics.calibration import Calibration
from tune_sr.export.targets.c.literals import ConstantTables, braces, floats
from tune_sr.export.targets.c.network import (
    FIRST_INPUT_SLOT,
    PlacedNetwork,
    StatementWriter,
    Workspace,
    place,
    runs,
)
from tune_sr.export.targets.c.stages import lower
from tune_sr.graph.capture import capture_shapes
from tune_sr.graph.nodes import UnsupportedError
from tune_sr.models.program import ABSENT_LOGIT, AxisWindow, CellProgram, NeighbourWindow, Splitter

_MOST_WRITTEN_OUT = 3000  # Each thousand weights take a compiler about half a second.


@dataclass(frozen=True)
class LayerPlace:
    """The place of a calorimeter layer: `offset` within its branch, and `start` within the event."""

    branch: int
    offset: int
    start: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Gather:
    """The neighbours that a network reads in one window, cut down to the rows and columns that hold any."""

    window: NeighbourWindow
    layer: LayerPlace
    first_row: str  # It and `first_column` are C expressions of the hit cell's `row` and `column`.
    first_column: str
    rows: int
    columns: int
    reach: int  # The runs span this many cells of the flat layer.
    runs: str
    run_count: int
    cells: str  # This table has a row, a column and a slot for each neighbour.
    count: int
    first_slot: int  # The neighbours' slots follow each other.
    calibration: str


@dataclass(frozen=True)
class Fill:
    """One fine layer's part of a hit cell's block."""

    layer: LayerPlace
    first_slot: int  # Its shares follow each other from there on.


@dataclass(frozen=True)
class HeadCode:
    layer: LayerPlace
    gathers: list[Gather]
    calibration: str
    correction_slot: int | None  # It is set if the network estimates the energy.
    own_slot: int | None
    conditions: list[tuple[int, int, int]]  # Each one that is read has its slot, its branch and its offset.
    rings: list[tuple[int, int]]  # Each flag that is read has its slot and its ring.
    is_rounded: bool
    statements: list[str]
    logits: str  # This table has the slot of each fine cell's logit.
    # A layer whose outermost blocks are short has each logit's slot, and what is added to it in those.
    short_logits: list[tuple[int, str]]
    block: int
    down: int
    across: int
    fills: list[Fill]
    slots: int


@dataclass(frozen=True)
class Copy:
    source: LayerPlace
    target: LayerPlace


@dataclass(frozen=True)
class HitCellProgram:
    template = "hit_cells.c.jinja"

    workspace: Workspace
    heads: list[HeadCode]
    copies: list[Copy]
    is_written_out: bool

    @property
    def cleared(self) -> list[tuple[LayerPlace, int]]:
        """The stretches of the outputs that heads write into."""
        return _stretches(fill.layer for head in self.heads for fill in head.fills)

    @property
    def later_inputs(self) -> list[tuple[LayerPlace, int]]:
        """The stretches of the inputs that can be fetched while the first head computes."""
        layers = [*(head.layer for head in self.heads[1:]), *(copy.source for copy in self.copies)]
        return _stretches(sorted(layers, key=lambda layer: layer.start))


def _stretches(layers: Iterable[LayerPlace]) -> list[tuple[LayerPlace, int]]:
    """Join the layers that follow each other in a branch. Return each stretch's first layer and its cells."""
    stretches: list[tuple[LayerPlace, int]] = []
    for layer in layers:
        first, cells = layer, layer.rows * layer.columns
        if stretches and layer.offset and stretches[-1][0].start + stretches[-1][1] == layer.start:
            first, earlier = stretches.pop()
            cells += earlier
        stretches.append((first, cells))
    return stretches


def branch_and_offset(layout: Layout, cell: int) -> tuple[int, int]:
    branch_starts = np.cumsum([0, *layout.sizes]).tolist()
    branch = int(np.searchsorted(branch_starts, cell, side="right")) - 1
    return branch, cell - branch_starts[branch]


def _layers(layout: Layout) -> list[LayerPlace]:
    layers = zip(layout.layer_starts, layout.layers, strict=False)
    return [LayerPlace(*branch_and_offset(layout, start), start, *shape) for start, shape in layers]


def _first(position: str, positions: int, span: AxisWindow, skipped: int) -> str:
    if positions * span.times + span.plus >= 2**32:
        raise UnsupportedError("layers this long that are no whole multiples of each other")
    return f"(nn_ints)(({position} * {span.times}u + {span.plus}u) / {span.over}u) + ({skipped - span.back})"


def _gather(
    own: LayerPlace,
    window: NeighbourWindow,
    layer: LayerPlace,
    calibration: Calibration,
    seen: np.ndarray,
    tables: ConstantTables,
) -> Gather:
    """Return how one window is read. `seen` has a row, a column and a slot for each neighbour."""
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
        first_slot=seen[:, 2].min(),
        calibration=_calibration(calibration),
    )


def _calibration(layer: Calibration) -> str:
    """Return the initialiser of an nn_calibration."""
    numbers = floats([layer.gain, layer.pedestal, layer.low, layer.high, layer.error, layer.relative_error])
    return braces([*numbers, int(layer.is_signed)])


def _network(splitter: Splitter) -> tuple[PlacedNetwork, bool]:
    """Return a head's network, and whether it rounds its features to a fixed-point grid."""
    graph = capture_shapes(splitter.logits, [splitter.shape], torch.float32)
    return place(lower(graph)), any(node.op == "quantize" for node in graph.nodes)


def _head(
    splitter: Splitter,
    network: PlacedNetwork,
    is_rounded: bool,
    own: LayerPlace,
    inputs: Layout,
    fine: list[LayerPlace],
    tables: ConstantTables,
    written_out: bool,
) -> HeadCode:
    coarse, slot_of = _layers(inputs), dict(zip(network.inputs.tolist(), network.input_slots, strict=True))
    first_condition = len(splitter.neighbours) + 1
    first_ring, logits = splitter.shape[0] - splitter.rings, network.outputs[: splitter.block]
    added = floats([ABSENT_LOGIT * (place in splitter.absent) for place in range(splitter.block)])
    is_neighbour = network.inputs < len(splitter.neighbours)
    neighbours = splitter.neighbours[network.inputs[is_neighbour]]
    read = np.column_stack([neighbours, network.input_slots[is_neighbour]])
    gathers = []
    for number in np.unique(read[:, 0]):
        window = splitter.windows[number]
        layer, calibration = coarse[window.layer], splitter.calibrations[window.layer]
        gathers.append(_gather(own, window, layer, calibration, read[read[:, 0] == number, 1:], tables))
    return HeadCode(
        layer=own,
        gathers=gathers,
        calibration=_calibration(splitter.calibration),
        correction_slot=network.outputs[-1] if splitter.calibration.is_estimated else None,
        own_slot=slot_of.get(len(splitter.neighbours)),
        conditions=[
            (slot, *branch_and_offset(inputs, splitter.inputs.image.size + feature - first_condition))
            for feature, slot in slot_of.items()
            if first_condition <= feature < first_ring
        ],
        rings=[(slot, feature - first_ring) for feature, slot in slot_of.items() if feature >= first_ring],
        is_rounded=is_rounded,
        logits=tables.indices(network.slots + np.arange(splitter.block) if splitter.absent else logits),
        short_logits=list(zip(logits, added, strict=True)) if splitter.absent else [],
        block=splitter.block,
        statements=StatementWriter(network, tables).for_lanes(written_out=written_out),
        down=fine[0].rows // own.rows,
        across=splitter.across,
        fills=[Fill(layer, network.slots + n * splitter.block // len(fine)) for n, layer in enumerate(fine)],
        slots=network.slots + splitter.block,
    )


def hit_cell_program(program: CellProgram, inputs: Layout, tables: ConstantTables) -> HitCellProgram:
    coarse, fine = _layers(inputs), _layers(program.fine)
    networks = {number: _network(splitter) for number, splitter in enumerate(program.splitters) if splitter}
    written_out = sum(network.weights for network, _ in networks.values()) <= _MOST_WRITTEN_OUT
    heads, copies = [], []  # The ports of any conditions follow the layers in `coarse`.
    for number, (splitter, own) in enumerate(zip(program.splitters, coarse, strict=False)):
        covered = [fine[layer] for layer in program.covered[number]]
        if splitter is None:
            copies.append(Copy(own, covered[0]))
        else:
            heads.append(_head(splitter, *networks[number], own, inputs, covered, tables, written_out))
    slots = max((head.slots for head in heads), default=FIRST_INPUT_SLOT)
    return HitCellProgram(Workspace(slots), heads, copies, written_out)
