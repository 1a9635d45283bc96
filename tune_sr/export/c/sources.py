"""The source file and the header of an export."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
from numpy.typing import DTypeLike

from tune_sr.data.layout import Layout
from tune_sr.export.c import literals
from tune_sr.export.c.events import EventProgram, event_program
from tune_sr.export.c.lit_cells import LitCellProgram, lit_cell_program
from tune_sr.export.c.literals import Tables
from tune_sr.export.description import Description, Port
from tune_sr.export.source_templates import templates_of
from tune_sr.export.trace.nodes import UnsupportedError
from tune_sr.export.trace.tracer import trace
from tune_sr.models.program import SMALLEST_CELL, LitProgram

SIGNATURE = "/* Written by tune-sr."  # how both files start
_ADVICE = (
    "which C export does not support. It serves shares, mlp, and models made of Linear layers, batch "
    "normalisation, activations, sums and concatenation. Export this one as ONNX: --output NAME.onnx."
)


@dataclass(frozen=True)
class Sources:
    name: str  # what the functions' names start with
    source: str
    header: str
    description: Description
    lists_lit_cells: bool


@functools.cache
def _templates() -> jinja2.Environment:
    environment = templates_of(__package__)
    environment.filters |= {"quoted": literals.quoted, "literal": literals.literal, "braces": literals.braces}
    environment.globals |= {"signature": SIGNATURE, "smallest_cell": literals.floats([SMALLEST_CELL])[0]}
    return environment


def _layout(ports: tuple[Port, ...]) -> Layout:
    return Layout(tuple(port.name for port in ports), tuple(port.shape for port in ports))


def generate(
    model: LitProgram | Callable[..., Any], description: Description, stem: str, dtype: DTypeLike = np.float32
) -> Sources:
    """C for a model, under the name of its files.

    `model` is a declared program, or a function from the input tensors of this type to the output tensors.
    """
    tables = Tables()
    inputs, outputs = description.inputs, description.outputs
    program: EventProgram | LitCellProgram
    try:
        if isinstance(model, LitProgram):
            program = lit_cell_program(model, _layout(inputs), _layout(outputs), tables)
        else:
            traced = trace(model, [port.shape for port in inputs], dtype)
            program = event_program(traced, inputs, outputs, tables)
    except UnsupportedError as error:
        raise UnsupportedError(error.what, _ADVICE) from None
    name = literals.identifier(stem)
    lists_lit_cells = isinstance(model, LitProgram)
    values = {"program": program, "description": description, "lists_lit_cells": lists_lit_cells}
    source = _templates().get_template("source.c.jinja").render(values, tables=tables.definitions())
    # Private names get the prefix too, so that ROOT's interpreter can hold two exports at once.
    source = re.sub(r"\b(?:(nn_|NN_)|NAME_)", rf"{name}_\1", source)
    header = _templates().get_template("header.h.jinja").render(values, name=name)
    return Sources(name, source, header, description, lists_lit_cells)
