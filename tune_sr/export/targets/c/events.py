"""The program that runs one network on whole events."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tune_sr.export.description import Port
from tune_sr.export.targets.c.literals import ConstantTables
from tune_sr.export.targets.c.network import PlacedNetwork, StatementWriter, Workspace, place, runs
from tune_sr.export.targets.c.stages import stages_of
from tune_sr.graph.nodes import Graph


@dataclass(frozen=True)
class EventProgram:
    template = "events.c.jinja"

    workspace: Workspace
    readings: list[list[object]]  # Each input that is read has the fields of the template's `nn_reading`.
    output_slots: list[str]  # Each output has a table of its slots.
    for_lanes: list[str]
    for_one_event: list[str]


def _readings(network: PlacedNetwork, inputs: Sequence[Port], tables: ConstantTables) -> list[list[object]]:
    readings: list[list[object]] = []
    starts = np.cumsum([0, *(port.size for port in inputs)])
    bounds, all_slots = np.searchsorted(network.inputs, starts), network.input_slots
    for index, port in enumerate(inputs):
        inside = slice(bounds[index], bounds[index + 1])
        cells, slots = network.inputs[inside] - starts[index], all_slots[inside]
        if len(cells):
            covering = runs(cells, slots, port.size)[: len(cells) * (port.size >= 4)]
            names = tables.indices(cells), tables.indices(covering)
            readings.append([index, port.size, slots[0], len(cells), len(covering), *names])
    return readings


def event_program(
    graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port], tables: ConstantTables
) -> EventProgram:
    network = place(stages_of(graph))
    ends = np.cumsum([port.size for port in outputs])
    assert ends[-1] == len(network.outputs)
    writer = StatementWriter(network, tables)
    return EventProgram(
        workspace=Workspace(network.slots),
        readings=_readings(network, inputs, tables),
        output_slots=[tables.indices(slots) for slots in np.split(network.outputs, ends[:-1])],
        for_lanes=writer.for_lanes(),
        for_one_event=writer.for_one_event(),
    )
