"""Write a project's prepare.py, which computes in NumPy what comes before and after the firmware."""

import numpy as np

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.export.description import Description
from tune_sr.export.targets.base import templates_of
from tune_sr.export.targets.hls4ml.network import HlsNetwork
from tune_sr.export.targets.numpy_writer import NumpyWriter, literal
from tune_sr.graph.nodes import Graph
from tune_sr.models.program import SMALLEST_CELL, Splitter

SIGNATURE = "# Written by tune-sr."  # The script starts with it.


class NumpyLines(NumpyWriter):
    """The lines `before` and `after` the firmware. Both turn `x`, of (events, features), into a new `x`."""

    def __init__(self, preparation: Graph, network: HlsNetwork, finish: Graph | None) -> None:
        super().__init__()
        self.shapes, self.outputs = [value.layer.shape for _, value in network.ports], len(network.order)
        self.before, self.after = self.lines(preparation), self.lines(finish) if finish else []
        if (np.diff(network.order) != 1).any():
            places = self.array("PLACES", np.argsort(network.order))
            self.after.insert(0, f"x = x[:, {places}]  # channels first")


def prepare_script(
    lines: NumpyLines, splitter: Splitter | None, summary: DataSummary, description: Description
) -> str:
    layout, environment = summary.inputs, templates_of(__package__)
    environment.filters["literal"] = literal
    return environment.get_template("prepare.py.jinja").render(
        vars(lines),
        signature=SIGNATURE,
        about={"task": description.task, "round": description.round, "metrics": description.metrics},
        classes=list(description.classes),
        branches=dict(zip(layout.names, zip(layout.shapes, summary.input_dtypes, strict=True), strict=True)),
        splitter=splitter,
        smallest_cell=SMALLEST_CELL,
    )
