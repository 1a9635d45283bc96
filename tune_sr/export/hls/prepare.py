"""The text of a project's prepare.py."""

import pprint

import numpy as np

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.export.description import Description
from tune_sr.export.hls.firmware import Firmware
from tune_sr.export.hls.formulas import Formulas
from tune_sr.export.source_templates import templates_of
from tune_sr.models.program import SMALLEST_CELL

SIGNATURE = "# Written by tune-sr."  # its first line


def _literal(value: object) -> str:
    return pprint.pformat(value, width=100, compact=True, sort_dicts=False)


def prepare_script(firmware: Firmware, summary: DataSummary, description: Description) -> str:
    graph, layout, formulas = firmware.graph, summary.inputs, Formulas()
    before = formulas.of_graph(firmware.rounded_inputs)
    if (np.diff(graph.input_order) != 1).any():
        before.append(f"x = x[:, {formulas.array('PLACES', graph.input_order)}]  # channels last")
    after = formulas.of_chain(firmware.finish)
    if (np.diff(graph.output_order) != 1).any():
        after.insert(
            0, f"x = x[:, {formulas.array('PLACES', np.argsort(graph.output_order))}]  # channels first"
        )
    environment = templates_of(__package__)
    environment.filters["literal"] = _literal
    return environment.get_template("prepare.py.jinja").render(
        signature=SIGNATURE,
        about={"task": description.task, "round": description.round, "metrics": description.metrics},
        classes=list(description.classes),
        branches=dict(zip(layout.names, zip(layout.shapes, summary.input_dtypes, strict=True), strict=True)),
        shape=graph.input_shape,
        outputs=len(graph.output_order),
        before=before,
        after=after,
        arrays=formulas.arrays,
        splitter=firmware.splitter,
        smallest_cell=SMALLEST_CELL,
    )
