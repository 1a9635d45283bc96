"""Prove that a model masks its padding, so that not even one padded row has to be computed.

The proof follows a row whose inputs all hold one fill value. It succeeds if the row adds zero to every sum,
gives a known value to every maximum, and is read by nothing else. The program still tests each event for that
value.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tune_sr.export.targets.c.tensors.columns import ColumnGroup, ColumnView, GroupKind, RowOperands, Value
from tune_sr.export.targets.c.tensors.schedule import ProgramStep

_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")
_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in (*_COMPARISONS, "add", "mul", "abs")},
    "affine": lambda x, scale, shift: x * scale + shift,
    "sum": lambda *terms: sum(terms),
    "amax": lambda *terms: max(terms),
    "maximum": max,
    "square": lambda x: x * x,
}

Known = dict[tuple[ColumnGroup, int], float]  # It has the columns whose value in a padded row is known.


@dataclass(frozen=True)
class MaskedPadding:
    fill: float
    terms: Known  # It has what a padded row gives to each sum and maximum.


def masked_padding(
    steps: Sequence[ProgramStep], length: int, outputs: Sequence[ColumnView]
) -> MaskedPadding | None:
    """Return the proof for the lists of this length, if there is one."""
    own = [step for step in steps if step.skips_padding and length in step.loops]
    made = {group for step in own for group in step.groups if group.rows}
    others = [read for step in steps if step not in own for read in step.reads]
    reads = [read for step in own for read in step.reads if read.group in made or read.axes]
    roots = {read for read in reads if read.group not in made}
    if any(read.group in made for read in (*others, *outputs)) or not all(read.axes for read in reads):
        return None
    if any(len(step.loops) > 1 for step in own) or not roots.issubset(own[0].reads):
        return None
    comparisons = (member for group in made if group.op in ("eq", "ne") for member in group.members)
    fills = {0.0, *(one for member in comparisons for one in member.values if isinstance(one, float))}
    for fill in sorted(filter(math.isfinite, fills)):
        known = {(read.group, read.place): float(np.float32(fill)) for read in roots}
        if all(_follow(group, known) for step in own for group in step.groups):
            return MaskedPadding(fill, known)
    return None


def _follow(group: ColumnGroup, known: Known) -> bool:
    """Note the group's values in a padded row. Return False if a sum or a maximum needs that row."""
    for place, member in enumerate(group.members):
        if group.kind is GroupKind.ROWWISE:
            value = _result(group.op, member, known)
        elif (value := _value(member.values[0], known)) is None or (group.op == "sum" and value):
            return False
        if value is not None and not math.isnan(value):
            known[group, place] = float(value)
    return True


def _value(operand: Value, known: Known) -> float | None:
    if isinstance(operand, ColumnView):
        return known.get((operand.group, operand.place)) if operand.axes else None
    return operand


def _result(op: str, member: RowOperands, known: Known) -> float | None:
    values = [] if op == "linear" else [_value(one, known) for one in member.values]
    if op == "where" and values[0] is not None:
        return values[1 if values[0] else 2]
    if op == "mul" and 0 in values:
        return 0.0
    if op not in _FUNCTIONS or None in values:
        return None
    with np.errstate(all="ignore"):
        return float(_FUNCTIONS[op](*np.array([*values, *member.details], np.float32)))
