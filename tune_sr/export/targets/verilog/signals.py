"""Exact fixed-point arithmetic in alkaid's gates: sums, products, rounding, saturation and division.

A constant is carried beside a wire for as long as possible. So a bias, a rounding's half step and a range's
lower end become one addition, and their bits below the wire's step cost nothing. Nearly every adder is
unsigned, since it then needs a look-up table only where the bits of its two terms overlap.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from alkaid.cmvm import cmvm_solve
from alkaid.trace import FVariable, HWConfig, trace
from alkaid.trace.passes import add_surrogate, common_subexpr_elimin, dead_code_elimin, null_quant_elimin
from alkaid.trace.passes.canon import canonicalize_outputs, const_propagation

_HARDWARE = HWConfig(1, 1, -1)  # The delay of an adder grows with each bit of its carry chain.
_CONSTANT_BITS = 22
_MOST_WEIGHTS_AT_ONCE = 1024  # The search for shared sums takes a time that grows faster than this number.
_ADDER_DELAY = 1.1  # It is about this many ns.
_FURTHER_ADDERS = 2  # Sharing may make the longest chain of adders this much longer than it need be.


@dataclass(frozen=True, eq=False)
class Signal:
    """The value `wire + offset`. A constant has no wire."""

    wire: Any = None
    offset: float = 0.0

    @classmethod
    def of(cls, wire: Any, offset: float = 0.0) -> "Signal":
        """Return the signal for what alkaid computed, which may have turned out to be a constant."""
        if not isinstance(wire, FVariable):
            return cls(None, float(wire) + offset)
        return cls(None, wire.low + offset) if wire.low == wire.high else cls(wire, offset)

    @classmethod
    def new(cls, low: float, high: float, step: float) -> "Signal":
        """Return an input of the circuit."""
        return cls(FVariable(low, high, step, hwconf=_HARDWARE))

    @property
    def low(self) -> float:
        return self.offset + (0 if self.wire is None else self.wire.low)

    @property
    def high(self) -> float:
        return self.offset + (0 if self.wire is None else self.wire.high)

    @property
    def step(self) -> float:
        """The distance between neighbouring values. The offset need not be a multiple of it."""
        return math.inf if self.wire is None else self.wire.step

    @property
    def value_count(self) -> int:
        return round((self.high - self.low) / self.step) + 1

    @property
    def delay(self) -> float:
        return 0.0 if self.wire is None else self.wire.latency

    @property
    def is_negated(self) -> bool:
        return self.wire is not None and self.wire.high <= 0

    def with_offset_added(self) -> Any:
        """Return alkaid's variable for the whole value."""
        if self.wire is None:
            return FVariable.from_const(self.offset, _HARDWARE)
        if self.is_negated:
            inverse = ~-self.wire  # Inverting the bits takes no adder, as a negation would.
            return Signal(inverse, self.offset - inverse.high).with_offset_added()
        if np.float32(self.offset) == np.float64(self.offset):
            return self.wire + self.offset
        # alkaid finds a constant's lowest bit in float32, so a longer one is added in two parts.
        place = math.frexp(self.offset)[1] - _CONSTANT_BITS
        upper, rest = divmod(self.offset, 2.0**place)
        wire = Signal(self.wire, rest).with_offset_added()
        above, below = floored(Signal(wire) * 2.0**-place), bits_of(wire, -wire.kif[2], place)
        lower = (below * 2.0 ** -wire.kif[2]).with_offset_added()
        return (above + upper).with_offset_added() * 2.0**place + lower

    def __add__(self, other: "Signal | float") -> "Signal":
        if not isinstance(other, Signal):
            return Signal(self.wire, self.offset + other)
        return total([self, other])

    def __sub__(self, other: "Signal | float") -> "Signal":
        return self + other * -1

    def __mul__(self, factor: float) -> "Signal":
        if factor == 1:
            return self
        return Signal.of(0 if self.wire is None else self.wire * float(factor), self.offset * factor)


def _one_sided(signal: Signal) -> Signal:
    """Return the same value on a wire that never changes its sign, by inverting the sign bit."""
    wire = signal.wire
    if wire.low >= 0 or wire.high <= 0:
        return signal
    _, top, fraction = wire.kif
    return Signal(~wire.msb() * 2.0**top + wire.quantize(0, top, fraction), signal.offset - 2.0**top)


def total(terms: Iterable[Signal]) -> Signal:
    """Add up the positive terms and the negative ones apart, and subtract once."""
    terms = list(terms)
    if sum(one.wire is not None for one in terms) > 1:
        terms = [one if one.wire is None else _one_sided(one) for one in terms]
    sides = [
        [Signal(one.wire) for one in terms if one.wire is not None and one.is_negated == is_negated]
        for is_negated in (False, True)
    ]
    sums = [
        reduced(lambda first, second: Signal.of(first.wire + second.wire), side) for side in sides if side
    ]
    wires = [one.with_offset_added() if one.wire is None else one.wire for one in sums]
    return Signal.of(sum(wires[1:], *wires[:1]), sum(one.offset for one in terms))


def logic_of(inputs: Sequence[Signal], outputs: Sequence[Signal]) -> Any:
    """Return alkaid's CombLogic for the gates between these signals, with the delay of each.

    Its own `optimize` is not used, whose `canonicalize_msb_wraps` takes the wrong bit of a shifted value.
    """
    logic = trace([one.wire for one in inputs], [one.with_offset_added() for one in outputs], optimize=False)
    for simplify in (const_propagation, canonicalize_outputs, null_quant_elimin, common_subexpr_elimin):
        logic = dead_code_elimin(simplify(logic))
    return add_surrogate(logic, _skip_op8_cost=True)


def reduced(combine: Callable[[Signal, Signal], Signal], signals: Iterable[Signal]) -> Signal:
    """Combine signals in a tree: always two of those that are ready first, and of them the smallest."""

    def entry(place: int, signal: Signal) -> tuple[float, float, int, Signal]:
        return signal.delay // _ADDER_DELAY, signal.high - signal.low, place, signal

    waiting = sorted(entry(*pair) for pair in enumerate(signals))
    for place in range(len(waiting), 2 * len(waiting) - 1):
        heapq.heappush(waiting, entry(place, combine(heapq.heappop(waiting)[-1], heapq.heappop(waiting)[-1])))
    return waiting[0][-1]


def matrix_product(weight: np.ndarray, signals: Sequence[Signal]) -> list[Signal]:
    """Return `weight @ signals`, as shifts and additions that the rows share where they can."""
    if np.count_nonzero(weight) > _MOST_WEIGHTS_AT_ONCE:
        if len(weight) > len(signals):
            return [one for part in np.array_split(weight, 2) for one in matrix_product(part, signals)]
        halves = (slice(len(signals) // 2), slice(len(signals) // 2, None))
        return list(map(total, zip(*(matrix_product(weight[:, h], signals[h]) for h in halves), strict=True)))
    offsets = weight @ [one.offset if one.wire is None else 0 for one in signals]
    used = [place for place, one in enumerate(signals) if one.wire is not None and weight[:, place].any()]
    sums, rows = np.full(len(weight), Signal()), weight[:, used].any(1)
    if used:
        values = [_one_sided(signals[place]) for place in used]
        intervals = tuple((one.wire * (-1 if one.is_negated else 1)).qint for one in values)
        for stage in _adder_graph(tuple(map(tuple, weight[rows][:, used].T)), intervals):
            values = _replayed(stage, values)
        sums[rows] = values
    return list(sums + offsets.astype(object))


def _replayed(stage: Any, inputs: Sequence[Signal]) -> list[Signal]:
    """Compute one of alkaid's graphs of additions. Only the sums that it shares keep their order."""
    values: list[list[Signal]] = []
    for op, uses in zip(stage.ops, stage.ref_count, strict=True):
        if op.addr:
            first, second = (values[place] for place in op.addr)
            terms = [*first, *(one * ((-1) ** op.opcode * 2.0 ** op.data[0]) for one in second)]
        else:
            terms = [inputs[op.data[0]] * 2.0 ** stage.inp_shifts[op.data[0]]]
        values.append([total(terms)] if uses > 1 else terms)
    outputs = zip(stage.out_idxs, stage.out_shifts, stage.out_negs, strict=True)
    return [
        total(one * ((-1) ** is_negated * 2.0**shift) for one in (values[place] if place >= 0 else []))
        for place, shift, is_negated in outputs
    ]


@lru_cache(maxsize=32)  # The particles of a set, and most positions of a convolution, share one solution.
def _adder_graph(kernel: tuple, intervals: tuple) -> Any:
    return cmvm_solve(np.array(kernel, np.float32), qintervals=list(intervals), hard_dc=_FURTHER_ADDERS)


def bits_of(wire: Any, start: int, stop: int) -> Signal:
    """Return the bits from 2^start up to below 2^stop of a wire, as an unsigned whole number."""
    return Signal.of(wire.quantize(0, stop, -start)) * 2.0**-start


def is_negative(signal: Signal) -> Signal:
    if signal.low >= 0 or signal.high < 0:
        return Signal(None, float(signal.high < 0))
    aligned = Signal(signal.wire, math.floor(signal.offset / signal.step) * signal.step)
    return Signal.of(aligned.with_offset_added().is_negative())


def is_nonzero(signal: Signal) -> Signal:
    if signal.low > 0 or signal.high < 0 or signal.wire is None or signal.offset % signal.step:
        return Signal(None, float(signal.wire is not None or signal.offset != 0))
    return Signal.of(signal.with_offset_added().unary_bit_op("any"))


def inverted(bit: Signal) -> Signal:
    return Signal(None, 1 - bit.offset) if bit.wire is None else Signal.of(~bit.with_offset_added())


def chosen(bit: Signal, if_set: Signal, otherwise: Signal) -> Signal:
    """Return one of two signals, by a signal that is 0 or 1."""
    if bit.wire is None:
        return if_set if bit.offset else otherwise
    if if_set.wire is None and otherwise.wire is None:
        return bit * (if_set.offset - otherwise.offset) + otherwise.offset
    shared = (otherwise if if_set.wire is None else if_set).offset
    if if_set.wire is None or otherwise.wire is None:  # An offset that the constant lacks is added first.
        shared = 0.0 if (if_set.offset - otherwise.offset) % min(if_set.step, otherwise.step) else shared
    options = ((one - shared).with_offset_added() for one in (if_set, otherwise))
    return Signal.of(bit.with_offset_added().msb_mux(*options), shared)


def relu(signal: Signal) -> Signal:
    if signal.low >= 0 or signal.high <= 0:
        return signal if signal.low >= 0 else Signal()
    return Signal.of(signal.with_offset_added().relu())


def larger(first: Signal, second: Signal) -> Signal:
    if first.low >= second.high or second.low >= first.high:
        return first if first.low >= second.high else second
    if second.wire is None or first.wire is None:
        varying, bound = (first, second.offset) if second.wire is None else (second, first.offset)
        return relu(varying - bound) + bound
    return Signal.of(first.wire.max_of((second - first.offset).with_offset_added()), first.offset)


def smaller(first: Signal, second: Signal) -> Signal:
    if first.high <= second.low or second.high <= first.low:
        return first if first.high <= second.low else second
    varying, other = (second, first) if first.wire is None else (first, second)
    return Signal.of(varying.wire.min_of((other - varying.offset).with_offset_added()), varying.offset)


def product(first: Signal, second: Signal) -> Signal:
    """Multiply in look-up tables: each bit of the narrower factor lets the other one into a sum."""
    narrow, wide = sorted((first, second), key=lambda one: one.value_count)
    if narrow.wire is None:
        return wide * narrow.offset
    digits = ((narrow - narrow.low) * (1 / narrow.step)).with_offset_added()
    places = range((narrow.value_count - 1).bit_length())
    terms = [chosen(bits_of(digits, n, n + 1), wide, Signal()) * (narrow.step * 2**n) for n in places]
    return total([*terms, wide * narrow.low])


def floored(signal: Signal) -> Signal:
    """Round down to a whole number."""
    if signal.step >= 1:
        return Signal(signal.wire, math.floor(signal.offset))
    whole = Signal(signal.wire, math.floor(signal.offset / signal.step) * signal.step).with_offset_added()
    signed, integer_bits, _ = whole.kif
    return Signal.of(whole.quantize(signed, max(integer_bits, 1), 0))


def saturated(signal: Signal, low: float, high: float) -> Signal:
    """Clip a whole number. If the bounds span a power of two, its upper bits alone show an overflow."""
    bits = math.log2(high - low + 1)
    if signal.high <= high or signal.low >= high or not bits.is_integer():
        return smaller(larger(signal, Signal(None, low)), Signal(None, high))
    wire = (signal - low).with_offset_added()
    overflows = is_nonzero(bits_of(wire, int(bits), wire.kif[1]))
    kept = chosen(overflows, Signal(None, high - low), bits_of(wire, 0, int(bits)))
    return chosen(is_negative(Signal(wire)), Signal(), kept) + low


def rounded(signal: Signal, low: float, high: float) -> Signal:
    """Return the nearest whole number within the bounds. A tie goes to the even one."""
    if signal.wire is None:
        return Signal(None, min(max(round(signal.offset), low), high))
    can_tie = not (signal.offset + 0.5) % min(signal.step, 1)
    start = low - low % 2 if signal.low < low - 0.5 else 0  # Saturation would subtract it anyway.
    raised = signal + (0.5 - start)
    if can_tie:
        wire = raised.with_offset_added()
        has_fraction = is_nonzero(bits_of(wire, min(-1, -wire.kif[2]), 0))
        last_bit = chosen(has_fraction, bits_of(wire, 0, 1), Signal())
        raised = floored(Signal(wire) * 0.5) * 2 + last_bit
    return saturated(floored(raised), low - start, high - start) + start


def rounded_quotient(dividend: Signal, divisor: Signal, low: float, high: float) -> Signal:
    """Return `rounded(dividend / divisor)` for a positive divisor, by long division."""
    ends = [one / other for one in (dividend.low, dividend.high) for other in (divisor.low, divisor.high)]
    start = 2 * math.floor(max(low, min(ends)) / 2)
    bits = max(1, math.ceil(min(high, max(ends))) - start).bit_length()
    divisor = Signal.of(divisor.with_offset_added())
    rest = larger(dividend + divisor * (0.5 - start), Signal())
    overflows = inverted(is_negative(rest - divisor * 2**bits))
    digits: list[Signal] = []
    for place in reversed(range(bits)):
        if rest.wire is not None:  # It is below twice the shifted divisor, unless the quotient overflows.
            wire, top = rest.with_offset_added(), math.ceil(math.log2(divisor.high)) + place + 1
            rest = Signal.of(wire.quantize(0, top, wire.kif[2]))
        lowered = rest - divisor * 2**place
        digits.append(inverted(is_negative(lowered)))
        rest = chosen(digits[-1], lowered, rest)
    digits[-1] = chosen(is_nonzero(rest), digits[-1], Signal())  # A tie leaves no remainder.
    quotient = total(digit * 2**place for place, digit in enumerate(reversed(digits)))
    return (
        saturated(chosen(overflows, Signal(None, 2**bits - 1), quotient), low - start, high - start) + start
    )
