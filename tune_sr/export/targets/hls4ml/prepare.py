"""Write a project's prepare.py, which computes in NumPy what comes before and after the firmware."""

import pprint
from functools import partial
from typing import Any

import numpy as np

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.export.description import Description
from tune_sr.export.targets.base import templates_of
from tune_sr.export.targets.hls4ml.layers import HlsNetwork
from tune_sr.graph.nodes import Graph, Node, UnsupportedError
from tune_sr.graph.passes.per_event import of_each_feature
from tune_sr.graph.passes.ranges import weight_and_bias
from tune_sr.models.program import SMALLEST_CELL, Splitter

SIGNATURE = "# Written by tune-sr."  # The script starts with it.
# Each line has the operation's arguments in its places, the source first.
_LINES = {
    **{name: f"np.{name}({{0}})" for name in ("abs", "sign", "sqrt", "square", "reciprocal", "tanh")},
    **{name: f"np.{name}({{0}})" for name in ("exp", "expm1", "log", "log1p")},
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "asinh": "np.arcsinh({0})",
    "relu": "np.maximum({0}, 0)",
    "clamp": "np.clip({0}, {1}, {2})",
    "sigmoid": "1 / (1 + np.exp(-{0}))",
    "softplus": "np.logaddexp(0, {1} * {0}) / {1}",
}


class NumpyLines:
    """The lines `before` and `after` the firmware. Both turn `x`, of (events, features), into a new `x`."""

    def __init__(self, preparation: Graph, network: HlsNetwork, finish: Graph | None) -> None:
        self.arrays: dict[str, list] = {}  # The lines read these by name.
        self.shape, self.outputs = network.input_shape, len(network.order)
        self.before, self.after = self._lines(preparation), self._lines(finish) if finish else []
        if (np.diff(network.input_order) != 1).any():
            self.before.append(f"x = x[:, {self._array('PLACES', network.input_order)}]  # channels last")
        if (np.diff(network.order) != 1).any():
            places = self._array("PLACES", np.argsort(network.order))
            self.after.insert(0, f"x = x[:, {places}]  # channels first")

    def _array(self, kind: str, values: Any) -> str:
        name = f"{kind}_{sum(known.startswith(kind) for known in self.arrays) + 1}"
        self.arrays[name] = values.tolist()
        return name

    def _numbers(self, kind: str, values: np.ndarray) -> str:
        return repr(float(values[0])) if (values == values[0]).all() else self._array(kind, values)

    def _lines(self, graph: Graph) -> list[str]:
        computed = [node for node in graph.nodes if not node.is_constant]
        names = {node: f"x{place}" for place, node in enumerate(computed, 1)}
        names |= dict.fromkeys([*graph.inputs, *graph.outputs], "x")
        return [f"{names[node]} = {self._expression(node, names)}" for node in computed]

    def _expression(self, node: Node, names: dict[Node, str]) -> str:
        sources = [names[source] for source in node.sources if source in names]
        x = sources[0] if len(sources) == 1 else f"np.hstack([{', '.join(sources)}])"
        rows = f"{x}.reshape(-1, {node.sources[0].shape[-1]})" if sources else ""
        flat = f"reshape(-1, {node.type.size})"
        match node.op:
            case "constant":
                return f"np.tile({self._array('VALUES', node.value.flatten())}, (len(x), 1))"
            case "gather_features":
                features = sum(one.type.size for one in node.sources)
                is_same = np.array_equal(node["indices"], np.arange(features))
                return x if is_same else f"{x}[:, {self._array('PLACES', node['indices'])}]"
            case "affine":
                scale, shift = node["scale"], node["shift"]
                scaled = f"{x} * {self._numbers('SCALE', scale)}" if (scale != 1).any() else x
                return f"{scaled} + {self._numbers('SHIFT', shift)}" if shift.any() else scaled
            case "linear":
                weight, bias = weight_and_bias(node)
                matrix, shift = self._array("MATRIX", weight.T), self._numbers("SHIFT", bias.numpy())
                return f"({rows} @ {matrix} + {shift}).{flat}"
            case "sum":
                return f"{rows}.sum(1).{flat}"
            case "softmax" | "log_softmax":
                logarithms = f"({rows} - np.logaddexp.reduce({rows}, axis=1, keepdims=True)).{flat}"
                return f"np.exp({logarithms})" if node.op == "softmax" else logarithms
            case "quantize":
                grid = ("step", "low", "high")
                step, low, high = (self._numbers(key.upper(), of_each_feature(node, key)) for key in grid)
                return f"np.rint(np.clip({x}, {low}, {high}) / {step}) * {step}"
        if node.op not in _LINES:
            raise UnsupportedError(f"{node.called_as} ahead of its first layer or after its last")
        arguments = (names[one] if isinstance(one, Node) else repr(one) for one in node.arguments.values())
        return _LINES[node.op].format(*arguments)


def prepare_script(
    lines: NumpyLines, splitter: Splitter | None, summary: DataSummary, description: Description
) -> str:
    layout, environment = summary.inputs, templates_of(__package__)
    environment.filters["literal"] = partial(pprint.pformat, width=100, compact=True, sort_dicts=False)
    return environment.get_template("prepare.py.jinja").render(
        vars(lines),
        signature=SIGNATURE,
        about={"task": description.task, "round": description.round, "metrics": description.metrics},
        classes=list(description.classes),
        branches=dict(zip(layout.names, zip(layout.shapes, summary.input_dtypes, strict=True), strict=True)),
        splitter=splitter,
        smallest_cell=SMALLEST_CELL,
    )
