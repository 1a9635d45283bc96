"""Turn the elements of a quantised model's graph into signals that have exactly their values.

Sums, ReLUs, masks and roundings have gates of their own. Anything else between a value and its rounding, such
as a logarithm or a SiLU, is computed by torch for all values that can occur, and built as a step function.
What depends on inputs in floating point is rounded outside the firmware, and enters through a port.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import tune_sr.export.targets.verilog.signals as signals
from tune_sr.export.targets.verilog.elements import REDUCTIONS, Element, Unrolled, windows
from tune_sr.export.targets.verilog.signals import Signal, chosen, inverted, is_negative, is_nonzero, reduced
from tune_sr.export.targets.verilog.steps import StepFunction
from tune_sr.export.targets.verilog.tables import stepped
from tune_sr.graph.nodes import Graph, Node, UnsupportedError
from tune_sr.graph.passes.ranges import weight_and_bias
from tune_sr.graph.types import FLOAT32_BITS, FLOAT64_BITS

_SHORT_CONSTANT_BITS = 12  # A longer factor, or a longer shift of a raw input, is cheaper in a step function.
_MOST_CASES = 256  # A step function may depend on further values that have this many combinations.

_COMPARISONS: dict[str, Callable[[Signal], Signal]] = {
    "eq": lambda difference: inverted(is_nonzero(difference)),
    "ne": is_nonzero,
    "lt": is_negative,
    "ge": lambda difference: inverted(is_negative(difference)),
    "gt": lambda difference: is_negative(difference * -1),
    "le": lambda difference: inverted(is_negative(difference * -1)),
}


def _all(*terms: Signal) -> Signal:
    return reduced(lambda first, second: chosen(first, second, Signal()), map(is_nonzero, terms))


def _any(*terms: Signal) -> Signal:
    return reduced(lambda first, second: chosen(first, Signal(None, 1), second), map(is_nonzero, terms))


_GATES: dict[str, Callable[..., Signal]] = {
    **dict.fromkeys(("add", "sum"), lambda *terms: signals.total(terms)),
    **dict.fromkeys(("maximum", "amax"), lambda *terms: reduced(signals.larger, terms)),
    **dict.fromkeys(("minimum", "amin"), lambda *terms: reduced(signals.smaller, terms)),
    "sub": Signal.__sub__,
    "mul": signals.product,
    "square": lambda x: signals.product(x, x),
    "relu": signals.relu,
    "abs": lambda x: chosen(is_negative(x), x * -1, x),
    "where": chosen,
    "cast": lambda x: x,
}
_FLAG_GATES: dict[str, Callable[..., Signal]] = {
    **dict.fromkeys(("bitwise_and", "all", "mul", "minimum", "amin"), _all),
    **dict.fromkeys(("bitwise_or", "any", "add", "maximum", "amax"), _any),
    "bitwise_not": inverted,
    "bitwise_xor": lambda x, y: chosen(x, inverted(y), y),
    **{op: lambda x, y, test=test: test(x - y) for op, test in _COMPARISONS.items()},
    "cast": is_nonzero,
}


@dataclass(frozen=True)
class InputField:
    """An input of the firmware: an element of a branch of whole numbers, or a prepared and rounded one."""

    element: Element
    signal: Signal
    is_prepared: bool


class CircuitBuilder:
    def __init__(self, graph: Graph, whole_ranges: Mapping[Node, tuple[int, int]]) -> None:
        """Lower all layers. `whole_ranges` has the bounds of the inputs that hold whole numbers."""
        self.elements = Unrolled(graph)
        self.fields: list[InputField] = []
        self._signals: dict[Element, Signal | None] = {}
        self._functions: dict[Any, list[StepFunction]] = {}
        self._in_network = graph.after(lambda node: node.op == "quantize")
        self._identities: dict[Element, Element] = {}
        self._first_made: dict[Any, Element] = {}
        self._of_floats: dict[Element, bool] = {}
        for node, (low, high) in whole_ranges.items():
            for element in self.elements[node].flat:
                self._signals[element] = self._new_field(element, low, high, 1, is_prepared=False)
        for node in graph.layers():
            if node in self._in_network:
                self._signals |= zip(self.elements[node].flat, self._layer(node).flat, strict=True)

    def signal(self, element: Element) -> Signal | None:
        """Return the element's signal, or None if its values lie on no fixed-point grid."""
        if element not in self._signals:
            self._signals[element] = self._built(element)
        return self._signals[element]

    def _new_field(
        self, element: Element, low: float, high: float, step: float, *, is_prepared: bool
    ) -> Signal:
        self.fields.append(InputField(element, Signal.new(low, high, step), is_prepared))
        return self.fields[-1].signal

    def _layer(self, node: Node) -> np.ndarray:
        if "transpose" in node.op or not all(one.is_constant for one in node.sources[1:]):
            raise UnsupportedError(node.called_as)
        weight, bias = (part.numpy() for part in weight_and_bias(node))
        read, groups = self.elements[node["input"]], node.arguments.get("groups", 1)
        if node.op != "linear":
            read = np.moveaxis(windows(node, read), 1 - weight.ndim - (weight.ndim - 2), 1 - weight.ndim)
        blocks = np.split(weight.reshape(len(weight), -1), groups)
        sums = []
        for row in read.reshape(-1, groups, blocks[0].shape[1]):
            for block, own in zip(blocks, row, strict=True):
                is_read = np.asarray(block.any(0))
                given = [
                    self._required(x) if x and used else Signal()
                    for x, used in zip(own, is_read, strict=True)
                ]
                sums += signals.matrix_product(block, given)
        by_position = np.array(sums, object).reshape(-1, len(weight)) + bias.astype(object)
        if node.op == "linear":
            return by_position
        positions = math.prod(node.shape[2 - weight.ndim :])
        return by_position.reshape(-1, positions, len(weight)).swapaxes(1, 2)

    def _required(self, element: Element) -> Signal:
        if (signal := self.signal(element)) is None:
            raise UnsupportedError(self._cause(element))
        return signal

    def _cause(self, element: Element) -> str:
        """Name the operation that keeps an element from having a signal."""
        lacking = [one for one in element.operands if one.roots and self.signal(one) is None]
        name = element.node.called_as
        if element.op == "input" or (element.node not in self._in_network and self._reads_floats(element)):
            return "an input in floating point that meets a layer's results before it is rounded"
        if not lacking:
            return name
        cause = self._cause(lacking[0])
        is_joining = element.op in REDUCTIONS or sum(bool(one.roots) for one in element.operands) > 1
        is_plain = " " not in cause and lacking[0].function is not None
        return (
            f"{name} of values that {cause} has left in floating point" if is_joining and is_plain else cause
        )

    def _reads_floats(self, element: Element) -> bool:
        """Return whether an element ahead of the network depends on an input in floating point."""
        if element not in self._of_floats:
            is_float = element.op == "input" and self._signals.get(element) is None
            self._of_floats[element] = is_float or any(map(self._reads_floats, element.operands))
        return self._of_floats[element]

    def _built(self, element: Element) -> Signal | None:
        if element.op == "constant":
            return Signal(None, element.value) if math.isfinite(element.value) else None
        if element.op == "quantize":
            step, low, high = (element.arguments[key].value for key in ("step", "low", "high"))
            steps = self._rounded(element.arguments["values"], step, low / step, high / step)
            return None if steps is None else steps * step
        if not element.is_flag:
            return self._gates(element, _GATES)
        if element.op == "cast" and element.operands[0].is_flag:
            return self.signal(element.operands[0])
        is_ahead = element.node not in self._in_network and element.index >= 0
        if is_ahead and self._reads_floats(element):
            return self._new_field(element, 0, 1, 1, is_prepared=True)
        is_threshold = element.op in ("lt", "le", "gt", "ge") and len(element.roots) == 1
        found = None if is_threshold else self._gates(element, _FLAG_GATES)
        return found or self._tabulated(element, 1, 0, 1)

    def _gates(self, element: Element, gates: Mapping[str, Callable[..., Signal]]) -> Signal | None:
        op, arguments = element.op, element.arguments
        if op in REDUCTIONS and op in gates:
            terms = [self.signal(one) for one in element.operands]
            if None in terms:
                return None
            return (op == "sum" and self._factored(element.operands)) or gates[op](*terms)
        if op not in (*gates, "div", "clamp") or arguments.get("rounding_mode") or not arguments:
            return None
        if op == "cast" and not element.is_flag and not element.node.type.dtype.is_floating_point:
            source = self.signal(arguments["self"])
            return source if source and not (source.step < 1 or source.offset % 1) else None
        keys = [key for key in ("condition", "self", "other", "min", "max") if arguments.get(key) is not None]
        given = {key: self._operand(arguments[key]) for key in keys}
        operands = list(filter(None, given.values()))
        constants = [one.offset for one in operands if one.wire is None]
        is_raw = element.node not in self._in_network
        if len(operands) < len(keys) or ((is_raw or op == "mul") and not all(map(_is_short, constants))):
            return None
        if op == "div":
            is_shift = operands[1].wire is None and abs(math.frexp(operands[1].offset)[0]) == 0.5
            return operands[0] * (1 / operands[1].offset) if is_shift else None
        if op == "clamp":
            result = signals.larger(operands[0], operands[1]) if "min" in given else operands[0]
            result = signals.smaller(result, operands[-1]) if "max" in given else result
        else:
            result = gates[op](*operands)
        may_round = not is_raw and (op == "cast" or any(constants))
        return None if may_round and not _fits(result, element.node.type.dtype) else result

    def _factored(self, terms: Sequence[Element]) -> Signal | None:
        """Return a sum of products that share a factor as one product, or None for any other sum.

        Pruning often leaves a unit the same for all particles. Its masked sum is then it times their number.
        """
        products = [term.operands[0] if term.op == "cast" and not term.is_flag else term for term in terms]
        if len(terms) < 2 or any(one.op != "mul" or len(one.operands) != 2 for one in products):
            return None
        factors = list(zip(*(one.operands for one in products), strict=True))
        for shared, others in (factors, factors[::-1]):
            if len(set(map(self._identity, shared))) == 1:
                first, *rest = map(self.signal, (shared[0], *others))
                if first and all(rest):
                    return signals.product(first, signals.total(filter(None, rest)))
        return None

    def _identity(self, element: Element) -> Any:
        """Return a key that two elements share only if they always have the same value."""
        known = self.signal(element) if element.op == "constant" else self._signals.get(element)
        if known and known.wire is None:
            return known.offset
        if element.function is None:
            return element
        if element not in self._identities:
            numbers = tuple(one for one in element.arguments.values() if isinstance(one, int | float))
            made = element.node, element.function, numbers, *map(self._identity, element.operands)
            self._identities[element] = self._first_made.setdefault(made, element)
        return self._identities[element]

    def _operand(self, given: Element | float) -> Signal | None:
        if isinstance(given, Element):
            return self.signal(given)
        return Signal(None, float(given)) if math.isfinite(given) else None

    def _rounded(self, element: Element, step: float, low: float, high: float) -> Signal | None:
        """Return the element as the nearest whole number of steps within the bounds."""
        if low == high or element.op == "constant":
            return Signal(None, float(np.rint(np.clip(element.value / step, low, high))))
        arguments, is_ahead = element.arguments, element.node not in self._in_network
        if is_ahead:
            is_one_input = len(element.roots) == 1 and next(iter(element.roots)).op == "input"
            exact = None if is_one_input or self._reads_floats(element) else self.signal(element)
            if exact:
                return signals.rounded(exact * (1 / step), low, high)
            inside = None if self._reads_floats(element) else self._tabulated(element, step, low, high)
            return inside or self._new_field(element, low * step, high * step, step, is_prepared=True) * (
                1 / step
            )
        is_clipping = element.op in ("relu", "clamp") and len(element.operands) == 1
        if is_clipping or (element.op == "cast" and element.node.type.dtype is torch.float64):
            ends = element.evaluated({arguments["self"]: np.array([-np.inf, np.inf])}).double().numpy()
            return self._rounded(arguments["self"], step, *np.rint(np.clip(ends / step, low, high)).tolist())
        if exact := self.signal(element):
            return signals.rounded(exact * (1 / step), low, high)
        if choice := self._choice(element):
            condition, *options = choice
            first, second = (
                self._rounded(one, step, low, high)
                if isinstance(one, Element)
                else signals.rounded(one * (1 / step), low, high)
                for one in options
            )
            return chosen(condition, first, second) if first and second else None
        if element.op == "div" and not arguments.get("rounding_mode"):
            dividend, divisor = self._operand(arguments["self"]), self._operand(arguments["other"])
            if (
                dividend
                and divisor
                and divisor.low > 0
                and _is_exact_quotient(dividend, divisor, step, max(-low, high))
            ):
                return signals.rounded_quotient(dividend * (1 / step), divisor, low, high)
        return self._tabulated(element, step, low, high)

    def _choice(self, element: Element) -> tuple[Signal, Element | Signal, Element] | None:
        """Return a condition and what the element is with and without it. A masked maximum is one too."""
        if element.op == "where":
            condition, first, second = self._branches(element)
            return (condition, first, second) if condition else None
        if element.op != "amax" or any(term.op != "where" for term in element.operands):
            return None
        masks, values, fills = [], [], []
        for condition, first, second in map(self._branches, element.operands):
            is_inverted = first.op == "constant"
            value, fill = (self.signal(second), first) if is_inverted else (self.signal(first), second)
            if not (condition and value and fill.op == "constant" and fill.value <= value.low):
                return None
            masks.append(inverted(condition) if is_inverted else condition)
            values.append(value)
            fills.append(fill)
        lowest = Signal(None, min(value.low for value in values))
        largest = reduced(signals.larger, map(chosen, masks, values, itertools.repeat(lowest)))
        return _any(*masks), largest, max(fills, key=lambda fill: fill.value)

    def _branches(self, where: Element) -> tuple[Signal | None, Element, Element]:
        first, second = (
            one if isinstance(one, Element) else Element(where.node, -1, "constant", value=float(one))
            for one in (where.arguments["self"], where.arguments["other"])
        )
        return self.signal(where.arguments["condition"]), first, second

    def _variables(self, element: Element) -> list[Element]:
        """Return the elements of which this one is a function that torch can compute."""
        if len(element.roots) < 2:
            return list(element.roots)
        found: list[Element] = []
        for one in element.operands:
            is_raw = len(one.roots) == 1 and one.node not in self._in_network and not one.is_flag
            found += [one] if one.roots and not is_raw and self.signal(one) else self._variables(one)
        return list(dict.fromkeys(found))

    def _tabulated(self, element: Element, step: float, low: float, high: float) -> Signal | None:
        """Build the rounded element as a step function of its widest variable, in each case of the rest."""
        variables = self._variables(element)
        known = [] if variables == [element] else list(filter(None, map(self.signal, variables)))
        if len(known) < len(variables):
            return None
        pairs = sorted(zip(known, variables, strict=True), key=lambda pair: -pair[0].value_count)
        (widest, *others), variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if math.prod(one.value_count for one in others) > _MOST_CASES:
            return None
        key = Signal() if widest.wire is None else Signal(widest.wire * (1 / widest.step))
        case, values = Signal(), []
        for one in others:
            spacing = 0 if one.wire is None else one.step
            count = 2 ** (one.value_count - 1).bit_length()
            case = case * count + (one - one.low) * (1 / one.step)
            values.append(np.minimum(one.low + spacing * np.arange(count), one.high))
        ranges = tuple((one.low, one.high, one.step, one.offset) for one in (widest, *others))
        name = element.formula(variables), ranges, step, low, high

        def function(fixed: Sequence[float]) -> StepFunction:
            def levels(points: np.ndarray) -> np.ndarray:
                varied = widest.offset + points * (0.0 if widest.wire is None else widest.step)
                given = [varied, *(np.full(len(points), value) for value in fixed)]
                computed = element.evaluated(dict(zip(variables, given, strict=True))).double().numpy()
                return np.rint(np.clip(computed / step, low, high))

            return StepFunction.of(levels, int(key.low), int(key.high))

        if name not in self._functions:
            self._functions[name] = [function(fixed) for fixed in itertools.product(*values)]
        return stepped(key, case, self._functions[name])


def _significant_bits(value: float) -> int:
    digits = abs(value).as_integer_ratio()[0]
    return (digits // (digits & -digits)).bit_length() if digits else 0


def _is_short(value: float) -> bool:
    return _significant_bits(value) <= _SHORT_CONSTANT_BITS


def _finest_step(signal: Signal) -> float:
    """Return the value of the lowest bit that the signal can have set."""
    offset_step = 2.0 ** (math.frexp(signal.offset)[1] - _significant_bits(signal.offset))
    return min(signal.step, offset_step if signal.offset else math.inf)


def _fits(signal: Signal, dtype: torch.dtype) -> bool:
    bits = FLOAT64_BITS if dtype is torch.float64 else FLOAT32_BITS
    return max(-signal.low, signal.high) / _finest_step(signal) <= 2**bits


def _is_exact_quotient(dividend: Signal, divisor: Signal, step: float, most_steps: float) -> bool:
    """Return whether rounding a quotient to a float32 cannot carry it to the edge between two steps."""
    is_whole = divisor.step >= 1 and not divisor.offset % 1
    largest = (most_steps + 1) * step * divisor.high  # A larger dividend saturates the quotient.
    return is_whole and largest / min(_finest_step(dividend), step / 2) < 2 ** (FLOAT32_BITS - 1)
