"""Nodes as lines of NumPy, on arrays of (events, features)."""

from collections.abc import Sequence

import numpy as np

from tune_sr.export.trace import nodes
from tune_sr.export.trace.nodes import Node, UnsupportedError

_FUNCTIONS = {
    **{name: f"np.{name}({{x}})" for name in ("abs", "sign", "sqrt", "square", "reciprocal", "tanh")},
    **{name: f"np.{name}({{x}})" for name in ("exp", "expm1", "log", "log1p")},
    "relu": "np.maximum({x}, 0)",
    "at_least": "np.maximum({x}, {0!r})",
    "at_most": "np.minimum({x}, {0!r})",
    "sigmoid": "1 / (1 + np.exp(-{x}))",
    "softplus": "np.logaddexp(0, {0!r} * {x}) / {0!r}",
}


def refuse_without_formula(graph: Sequence[Node]) -> None:
    for node in graph:
        if isinstance(node, nodes.Sliding):
            raise UnsupportedError(f"{node.name} ahead of its first layer, or a function after it at the end")
        if isinstance(node, nodes.Activation) and node.function.name not in _FUNCTIONS:
            raise UnsupportedError(f"{node.function.name} ahead of its first layer or after its last")


class Formulas:
    """Collects the arrays that its lines need, by name."""

    def __init__(self) -> None:
        self.arrays: dict[str, list] = {}

    def array(self, kind: str, values: np.ndarray) -> str:
        name = f"{kind}_{sum(known.startswith(kind) for known in self.arrays) + 1}"
        self.arrays[name] = values.tolist()
        return name

    def _numbers(self, kind: str, values: np.ndarray) -> str:
        return repr(float(values[0])) if (values == values[0]).all() else self.array(kind, values)

    def of_graph(self, output: Node) -> list[str]:
        """From `x` to `x`."""
        ordered = nodes.in_order(output)
        names = {node: f"x{place}" for place, node in enumerate(ordered)}
        names |= {node: "x" for node in ordered if isinstance(node, nodes.Input) or node is output}
        computed = [node for node in ordered if not isinstance(node, nodes.Input)]
        return [
            f"{names[node]} = {self._expression(node, [names[one] for one in node.sources])}"
            for node in computed
        ]

    def of_chain(self, chain: Sequence[Node]) -> list[str]:
        return [f"x = {self._expression(node, ['x'])}" for node in chain]

    def _expression(self, node: Node, sources: list[str]) -> str:
        x = sources[0] if len(sources) == 1 else f"np.hstack([{', '.join(sources)}])"
        match node:
            case nodes.Constant():
                return f"np.tile({self.array('VALUES', node.values)}, (len(x), 1))"
            case nodes.Select():
                return f"{x}[:, {self.array('PLACES', node.indices)}]"
            case nodes.Affine():
                scaled = f"{x} * {self._numbers('SCALE', node.scale)}" if (node.scale != 1).any() else x
                return f"{scaled} + {self._numbers('SHIFT', node.shift)}" if node.shift.any() else scaled
            case nodes.Linear():
                return f"{x} @ {self.array('MATRIX', node.weight.T)} + {self._numbers('SHIFT', node.bias)}"
            case nodes.Activation():
                return _FUNCTIONS[node.function.name].format(*node.function.parameters, x=x)
            case nodes.Softmax():
                logarithms = f"{x} - np.logaddexp.reduce({x}, axis=1, keepdims=True)"
                return logarithms if node.logarithm else f"np.exp({logarithms})"
            case nodes.Round():
                step, bounds = self._numbers("STEP", node.step), (("LOW", node.low), ("HIGH", node.high))
                return (
                    f"np.rint(np.clip({x}, {', '.join(self._numbers(*one) for one in bounds)}) / "
                    f"{step}) * {step}"
                )
        return (" + " if isinstance(node, nodes.Sum) else " * ").join(sources)
