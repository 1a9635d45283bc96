"""The source file and the header of an export."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import jinja2

from tune_sr.data.layout import Layout
from tune_sr.export.description import Description, Port
from tune_sr.export.targets.base import templates_of
from tune_sr.export.targets.c.events import EventProgram, event_program
from tune_sr.export.targets.c.halvings import HalvingProgram, halving_program
from tune_sr.export.targets.c.hit_cells import HitCellProgram, hit_cell_program
from tune_sr.export.targets.c.literals import ConstantTables, braces, floats, identifier, literal, quoted
from tune_sr.export.targets.c.stages import for_c
from tune_sr.export.targets.c.tensors.program import TensorProgram, has_many_rows, tensor_program
from tune_sr.graph.nodes import Graph, UnsupportedError
from tune_sr.models.program import SMALLEST_CELL, CellProgram
from tune_sr.models.walk_program import WalkProgram

SIGNATURE = "/* Written by tune-sr."  # Both files start with it.
_ADVICE = (
    "which C export does not support. docs/export.md lists the operations that it does. "
    "Export this model as ONNX: --output NAME.onnx."
)


@dataclass(frozen=True)
class Sources:
    name: str  # The functions' names start with it.
    source: str
    header: str
    description: Description
    lists_cells: bool
    draws: bool  # It has NAME_draw.


@functools.cache
def _templates() -> jinja2.Environment:
    environment = templates_of(__package__)
    environment.filters |= {"quoted": quoted, "literal": literal, "braces": braces}
    environment.globals |= {"signature": SIGNATURE, "smallest_cell": floats([SMALLEST_CELL])[0]}
    return environment


def _layout(ports: tuple[Port, ...]) -> Layout:
    return Layout(tuple(port.name for port in ports), tuple(port.shape for port in ports))


def generate(
    describe: Callable[[], CellProgram | WalkProgram | Graph], description: Description, stem: str
) -> Sources:
    """Return the C for the network that `describe` returns, under the name of its files."""
    tables, inputs, outputs = ConstantTables(), description.inputs, description.outputs
    program: EventProgram | HalvingProgram | HitCellProgram | TensorProgram
    try:
        if isinstance(model := describe(), CellProgram):
            program = hit_cell_program(model, _layout(inputs), tables)
        elif isinstance(model, WalkProgram):
            program = halving_program(model, tables)
        else:
            graph = for_c(model)
            program = (tensor_program if has_many_rows(graph) else event_program)(
                graph, inputs, outputs, tables
            )
    except UnsupportedError as error:
        raise UnsupportedError(error.what, _ADVICE) from None
    name = identifier(stem)
    lists_cells, draws = isinstance(model, CellProgram), isinstance(model, WalkProgram)
    values = {"program": program, "description": description, "lists_cells": lists_cells, "draws": draws}
    source = _templates().get_template("source.c.jinja").render(values, tables=tables.definitions())
    # Private names get the prefix too, so that ROOT's interpreter can hold two exports at once.
    source = re.sub(r"\b(?:(nn_|NN_)|NAME_)", rf"{name}_\1", source)
    header = _templates().get_template("header.h.jinja").render(values, name=name)
    return Sources(name, source, header, description, lists_cells, draws)
