"""The program that runs one network on whole events."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tune_sr.export.c.literals import Tables
from tune_sr.export.c.network import Network, Writer, place, runs
from tune_sr.export.c.stages import lower
from tune_sr.export.c.workspace import Workspace
from tune_sr.export.description import Port
from tune_sr.export.trace.nodes import Node


@dataclass(frozen=True)
class Reading:
    """How one input reaches its slots."""

    index: int
    size: int
    first_slot: int
    count: int  # of the cells that are read
    cells: str  # their table
    runs: str
    run_count: int


@dataclass(frozen=True)
class EventProgram:
    template = "events.c.jinja"

    workspace: Workspace
    readings: list[Reading]
    output_slots: list[str]  # a table for each output
    for_lanes: list[str]
    for_one_event: list[str]


def _readings(network: Network, inputs: Sequence[Port], tables: Tables) -> list[Reading]:
    readings = []
    start = 0
    for index, port in enumerate(inputs):
        inside = (network.inputs >= start) & (network.inputs < start + port.size)
        cells, slots = network.inputs[inside] - start, network.input_slots[inside]
        start += port.size
        if len(cells):
            covering = runs(cells, slots, port.size)
            names = tables.indices(cells), tables.indices(covering)
            readings.append(Reading(index, port.size, slots[0], len(cells), *names, len(covering)))
    return readings


def event_program(
    graph: Node, inputs: Sequence[Port], outputs: Sequence[Port], tables: Tables
) -> EventProgram:
    network = place(lower(graph, sum(port.size for port in inputs)))
    ends = np.cumsum([port.size for port in outputs])
    assert ends[-1] == graph.width
    writer = Writer(network, tables)
    return EventProgram(
        workspace=Workspace(network.slots),
        readings=_readings(network, inputs, tables),
        output_slots=[tables.indices(slots) for slots in np.split(network.outputs, ends[:-1])],
        for_lanes=writer.for_lanes(),
        for_one_event=writer.for_one_event(),
    )
