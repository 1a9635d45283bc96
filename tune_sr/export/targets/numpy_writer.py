"""Write a graph of `passes.per_event` as lines of NumPy, for what comes before and after a firmware."""

import pprint
from typing import Any

import numpy as np

from tune_sr.graph.nodes import Graph, Node, UnsupportedError
from tune_sr.graph.passes.per_event import of_each_feature
from tune_sr.graph.passes.ranges import weight_and_bias

_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}
# Each line has the operation's arguments in its places, the source first.
_LINES = {
    **{name: f"np.{name}({{0}})" for name in ("abs", "sign", "sqrt", "square", "reciprocal", "tanh")},
    **{name: f"np.{name}({{0}})" for name in ("exp", "expm1", "log", "log1p", "sin", "cos")},
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    **{name: f"np.{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
    **{name: f"1.0 * ({{0}} {sign} {{1}})" for name, sign in _COMPARISONS.items()},
    "where": "np.where({0} != 0, {1}, {2})",
    "atan2": "np.arctan2({0}, {1})",
    "asinh": "np.arcsinh({0})",
    "relu": "np.maximum({0}, 0)",
    "clamp": "np.clip({0}, {1}, {2})",
    "sigmoid": "1 / (1 + np.exp(-{0}))",
    "softplus": "np.logaddexp(0, {1} * {0}) / {1}",
}


def literal(value: Any) -> str:
    """Return plain values as Python code."""
    return pprint.pformat(value, width=100, compact=True, sort_dicts=False)


class NumpyWriter:
    def __init__(self) -> None:
        self.arrays: dict[str, list] = {}  # The lines read these by name.

    def array(self, kind: str, values: Any) -> str:
        name = f"{kind}_{sum(known.startswith(kind) for known in self.arrays) + 1}"
        self.arrays[name] = values.tolist()
        return name

    def numbers(self, kind: str, values: np.ndarray) -> str:
        return repr(float(values[0])) if (values == values[0]).all() else self.array(kind, values)

    def lines(self, graph: Graph) -> list[str]:
        """Return the lines that turn `x`, of (events, features), into the graph's output `x`."""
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
                return f"np.tile({self.array('VALUES', node.value.flatten())}, (len(x), 1))"
            case "gather_features":
                features = sum(one.type.size for one in node.sources)
                is_same = np.array_equal(node["indices"], np.arange(features))
                return x if is_same else f"{x}[:, {self.array('PLACES', node['indices'])}]"
            case "affine":
                scale, shift = node["scale"], node["shift"]
                scaled = f"{x} * {self.numbers('SCALE', scale)}" if (scale != 1).any() else x
                return f"{scaled} + {self.numbers('SHIFT', shift)}" if shift.any() else scaled
            case "linear":
                weight, bias = weight_and_bias(node)
                matrix, shift = self.array("MATRIX", weight.T), self.numbers("SHIFT", bias.numpy())
                return f"({rows} @ {matrix} + {shift}).{flat}"
            case "sum" | "amax":
                return f"{rows}.{node.op.removeprefix('a')}(1).{flat}"
            case "softmax" | "log_softmax":
                logarithms = f"({rows} - np.logaddexp.reduce({rows}, axis=1, keepdims=True)).{flat}"
                return f"np.exp({logarithms})" if node.op == "softmax" else logarithms
            case "quantize":
                grid = ("step", "low", "high")
                step, low, high = (self.numbers(key.upper(), of_each_feature(node, key)) for key in grid)
                return f"np.rint(np.clip({x}, {low}, {high}) / {step}) * {step}"
        if node.op not in _LINES:
            raise UnsupportedError(f"{node.called_as} ahead of its first layer or after its last")
        arguments = (names[one] if isinstance(one, Node) else repr(one) for one in node.arguments.values())
        return _LINES[node.op].format(*arguments)
