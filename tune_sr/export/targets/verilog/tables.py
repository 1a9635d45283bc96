"""Build a step function of a whole number in gates: as a table, a straight line or a binary search."""

from collections.abc import Sequence

import numpy as np

import tune_sr.export.targets.verilog.signals as signals
from tune_sr.export.targets.verilog.signals import Signal, bits_of, chosen, inverted, is_negative, is_nonzero
from tune_sr.export.targets.verilog.steps import StepFunction
from tune_sr.graph.types import FLOAT32_BITS

_ALWAYS_A_TABLE = 8  # Up to this many address bits, nothing is smaller than a table.
_LARGEST_TABLE = 12


def looked_up(address: Signal, table: np.ndarray) -> Signal:
    """Return `table[address]` for an unsigned whole number."""
    if address.wire is None:
        return Signal(None, float(table[int(address.offset)]))
    if np.ptp(table) >= 2**FLOAT32_BITS:  # alkaid finds the entries' lowest bit in float32.
        return looked_up(address, table >> 16) * 2**16 + looked_up(address, table % 2**16)
    wire, lowest = address.with_offset_added(), table.min()
    places = np.arange(wire.low, wire.high + wire.step, wire.step)  # Some of them may never occur.
    used = table.take(places.astype(int), mode="clip") - lowest
    return Signal.of(wire.lookup(used.astype(float)) if np.ptp(used) else used[0], float(lowest))


def stepped(key: Signal, case: Signal, functions: Sequence[StepFunction]) -> Signal:
    """Return `functions[case](key)`. The key is a whole number without an offset."""
    if len(functions) == 2:
        return chosen(case, *(stepped(key, Signal(), [one]) for one in reversed(functions)))
    function, *others = functions
    if others:
        return _searched(key, case, functions)
    if not len(function.breaks):
        return Signal(None, float(function.levels[0]))
    is_signed = function.breaks[0] <= 0
    bits = int(max(function.breaks[-1] - 1, -function.breaks[0], 1)).bit_length() + int(is_signed)
    low = -(2 ** (bits - 1)) if is_signed else 0
    if bits > _ALWAYS_A_TABLE and (line := function.straight_line()):
        inside = signals.floored(_in_window(key, bits, is_signed) * line[0] + line[1])
        inside = signals.saturated(inside, float(function.levels.min()), float(function.levels.max()))
    elif bits > _LARGEST_TABLE:
        inside = _searched(_in_window(key, bits, is_signed), case, functions)
    else:
        points = (np.arange(2**bits) - low) % 2**bits + low
        inside = looked_up(bits_of(key.wire, 0, bits), function(points))
    below, above = (Signal(None, float(function.levels[end])) for end in (0, -1))
    return chosen(_is_outside(key, bits, is_signed), chosen(is_negative(key), below, above), inside)


def _in_window(key: Signal, bits: int, is_signed: bool) -> Signal:
    return Signal.of(key.wire.quantize(is_signed, bits - int(is_signed), 0))


def _is_outside(key: Signal, bits: int, is_signed: bool) -> Signal:
    """Return whether the key does not fit into so many bits."""
    upper = signals.floored(key * 2.0 ** (int(is_signed) - bits))
    if not is_signed or upper.low >= 0:
        return is_nonzero(upper)
    if upper.low >= -1 and upper.high <= 0:
        return Signal()
    return chosen(is_nonzero(upper), is_nonzero(Signal.of(~upper.wire)), Signal())


def _searched(key: Signal, case: Signal, functions: Sequence[StepFunction]) -> Signal:
    before, beyond = int(key.low), int(key.high) + 1
    lowest, highest = min(one.levels.min() for one in functions), max(one.levels.max() for one in functions)
    if all(one.is_rising for one in functions):
        thresholds = [one.thresholds(lowest, highest, before, beyond) for one in functions]
        return _rank(key, case, thresholds) + float(lowest)
    rank = _rank(key, case, [one.breaks for one in functions])
    size = 2 ** int(rank.high).bit_length()
    levels = [np.pad(one.levels, (0, size), mode="edge")[:size] for one in functions]
    return looked_up(case * size + rank, np.concatenate(levels))


def _rank(key: Signal, case: Signal, thresholds: Sequence[np.ndarray]) -> Signal:
    """Count the sorted thresholds of a case that the key reaches. Each comparison gives one bit of that."""
    bits = max(map(len, thresholds)).bit_length()
    table = np.full((len(thresholds), 2**bits), int(key.high) + 1)
    for row, own in zip(table, thresholds, strict=True):
        row[1 : len(own) + 1] = own
    rank = Signal()
    for found in range(bits):
        half = 2 ** (bits - found - 1)
        threshold = looked_up(case * 2**found + rank, table[:, half :: 2 * half].ravel())
        rank = rank * 2 + inverted(is_negative(key - threshold))
    return rank
