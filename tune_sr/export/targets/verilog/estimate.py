"""Estimate the look-up tables that Yosys makes of a circuit, from the bits of each kind of gate."""

from collections import Counter
from typing import Any

import numpy as np

_LUT_INPUTS = 6
# One of each count takes this many. `benchmarks/luts.py` compares the result with Yosys, and fits them.
# Synthesis merges most gates into neighbouring tables, so an added constant stands for a whole rounding.
LUTS_FOR_EACH = {
    "adder bits": 1.06,
    "gated bits": 0.06,
    "tested bits": 0.45,
    "added constants": 3.89,
    "small tables": 0.67,
    "table choices": 0.39,
}


def estimate_luts(logic: Any) -> float:
    """Return the estimate for alkaid's CombLogic."""
    return float(round(sum(LUTS_FOR_EACH[kind] * count for kind, count in gate_counts(logic).items())))


def gate_counts(logic: Any) -> Counter[str]:
    counts: Counter[str] = Counter()
    spans = [(-op.qint.kif.fractional, op.qint.kif.integers + op.qint.kif.signed) for op in logic.ops]
    tables: dict[Any, Counter[str]] = {}
    for op, (start, stop) in zip(logic.ops, spans, strict=True):
        sources = [logic.ops[place] for place in op.addr]
        match op.opcode:
            case 0 | 1:  # An adder needs a table for each place where both terms have a bit, or a sign.
                shifts = (0, op.data[0])
                starts = [spans[place][0] + shift for place, shift in zip(op.addr, shifts, strict=True)]
                terms = zip(op.addr, sources, shifts, strict=True)
                stops = [stop if one.qint.min < 0 else spans[place][1] + shift for place, one, shift in terms]
                counts["adder bits"] += max(0, min(*stops, stop) - max(starts))
            case 2 | 6:  # a ReLU, or a choice between two values
                counts["gated bits"] += stop - start
            case 10:  # a mask on a value's bits
                counts["gated bits"] += min(stop - start, max(sum(one.qint.kif) for one in sources))
            case 4:
                counts["added constants"] += 1
            case 9 if op.data[0]:  # whether any bit is set
                counts["tested bits"] += sum(sources[0].qint.kif)
            case 8:
                if (key := (op.data[0], sources[0].qint)) not in tables:
                    tables[key] = _table_counts(logic.lookup_tables[key[0]].padded_table(key[1]))
                counts += tables[key]
    return counts


def _table_counts(table: np.ndarray) -> Counter[str]:
    """Count a table's different parts that fit into one look-up table, and the choices between its parts."""
    entries = np.nan_to_num(table).astype(np.int64)
    planes = (entries >> np.arange(int(entries.max()).bit_length())[:, None] & 1).astype(np.uint8)
    counts: Counter[str] = Counter()
    size = len(entries)
    while size >= min(len(entries), 2**_LUT_INPUTS):
        parts = np.unique(planes.reshape(-1, size), axis=0)
        if size > 2**_LUT_INPUTS:
            counts["table choices"] += int((parts[:, : size // 2] != parts[:, size // 2 :]).any(1).sum())
        else:
            counts["small tables"] += int((parts != parts[:, :1]).any(1).sum())
        size //= 2
    return counts
