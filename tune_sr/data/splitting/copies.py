"""Tell copies of an event from entries that are equal by chance.

In a table of flags or counts, many independent events are equal. Keeping those in one split would hide whole
patterns from training. So equal entries count as copies only where chance cannot explain them: because their
values are too rare, or because a long sequence of entries comes again in the same order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tune_sr.data.splitting.hashes import content_of, mixed

_MOST_COPIES = 20  # an entry that comes more often may be a common value, such as an event without tracks
_MOST_COMMON_VALUES = 5  # more such entries in a varied table are an oversampled class
_FEW_ROWS = 64  # so few distinct rows, if each is frequent, are simply the values that an event can have
_UNLIKELY = 0.01  # the expected number of equal entries below which chance does not explain one
_PROBES, _REFERENCES, _REFERENCE_CELLS = 32, 2000, 2**21
_SEQUENCE = 32  # entries; a power of two

Links = tuple[np.ndarray, np.ndarray]  # pairs of entries


@dataclass(frozen=True)
class Readable:
    """Access to the values of the last sets of entries. The earlier sets have only their hashes."""

    borders: list[int]  # where each set starts, and where the last one ends
    cells: int
    rows: Callable[[np.ndarray], np.ndarray]  # maps indices from the first set's start to (entries, cells)


def copies(hashes: np.ndarray, readable: Readable) -> list[Links]:
    """Return pairs of entries that are copies of one event."""
    content = content_of(hashes)
    ordered = np.sort(content)
    if (ordered[1:] != ordered[:-1]).all():
        return []
    _, first, kind, counts = np.unique(content, return_index=True, return_inverse=True, return_counts=True)
    times = np.where(content == 0, 0, counts[kind])
    is_varied = len(counts) > _FEW_ROWS or len(content) <= _MOST_COPIES * len(counts)
    suspects = [(times > 1) & (times <= _MOST_COPIES)]
    if np.sum(counts > _MOST_COPIES) > _MOST_COMMON_VALUES:
        suspects.append(times > _MOST_COPIES)
    is_copy, same_target = np.zeros(len(content), bool), hashes == hashes[first[kind]]
    for flags in suspects if is_varied else ():
        repeats = flags & (first[kind] != np.arange(len(content)))
        if repeats.any() and _are_beyond_chance(flags, content, readable, same_target[repeats].mean() > 0.8):
            is_copy |= flags
    links = [(np.flatnonzero(is_copy), first[kind[is_copy]])]
    return [*links, _repeated_sequences(hashes)] if (times > 1)[~is_copy].any() else links


def _are_beyond_chance(
    suspects: np.ndarray, content: np.ndarray, readable: Readable, targets_agree: bool
) -> bool:
    """Return whether chance cannot explain that the flagged entries have equals.

    That is so if a tenth of them are very unlikely to be drawn twice. It is also so if a set has far more of
    them than expected, and equal entries have equal targets. An entry's probability is taken as the product
    of how often the other entries have each of its values.
    """
    start, generator = readable.borders[0], np.random.RandomState(0)
    own, flagged = content[start:], np.flatnonzero(suspects[start:])
    if not len(flagged):
        return False
    most = min(_REFERENCES, max(2, _REFERENCE_CELLS // readable.cells))
    chosen = np.unique(generator.randint(len(own), size=most))
    references = np.nan_to_num(readable.rows(chosen).astype(np.float64))
    values = np.unique(references)
    # A value that no other entry has is taken to be as likely as any on the finest grid of the values.
    rarest = 1 / (1 + np.ptp(values) / np.diff(values).min()) if len(values) > 1 else 1.0

    def expected_equals(entry: int) -> float:
        is_other = own[chosen] != own[entry]
        matches = (references == readable.rows(np.array([entry])))[is_other].sum(0)
        return len(content) * float(np.prod(np.where(matches, matches / max(is_other.sum(), 1), rarest)))

    if np.quantile([expected_equals(one) for one in generator.choice(flagged, _PROBES)], 0.1) < _UNLIKELY:
        return True
    by_chance = np.mean([-np.expm1(-expected_equals(one)) for one in generator.choice(chosen, _PROBES)])
    found = max(suspects[low:high].mean() for low, high in pairwise(readable.borders))
    return bool(targets_agree and found > 2 * by_chance + 0.2)


def _repeated_sequences(hashes: np.ndarray) -> Links:
    """Link the entries of each sequence to those of the same sequence earlier on, as in a copied file."""
    sequences, changes, length = hashes, np.concatenate([[0], np.cumsum(hashes[1:] != hashes[:-1])]), 1
    while length < _SEQUENCE:
        sequences, length = mixed(sequences[:-length]) * np.uint64(3) + sequences[length:], 2 * length
    # A sorted table, or one in which most entries are equal, repeats its sequences by chance.
    starts = np.flatnonzero(changes[_SEQUENCE - 1 :] - changes[: len(sequences)] >= _SEQUENCE * 5 // 8)
    _, first, kind, counts = np.unique(
        sequences[starts], return_index=True, return_inverse=True, return_counts=True
    )
    shifts = starts - starts[first[kind]]
    is_periodic = np.isin(kind, kind[(shifts > 0) & (shifts < _SEQUENCE)])
    is_copy = (shifts > 0) & (counts[kind] <= _MOST_COPIES) & ~is_periodic
    shift_of = np.zeros(len(hashes), np.int64)
    for offset in range(_SEQUENCE):
        shift_of[starts[is_copy] + offset] = shifts[is_copy]
    later = np.flatnonzero(shift_of)
    return later, later - shift_of[later]
