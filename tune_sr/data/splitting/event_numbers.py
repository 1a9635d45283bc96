"""Find the numbers that tie entries to one event, such as the jets of one collision."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tune_sr.data.decoding.chunks import NO_NUMBER, as_event_numbers, entry_ranges, one_value_each
from tune_sr.data.decoding.entry_range import EntryRange
from tune_sr.data.readers.base import Ragged
from tune_sr.data.selection.cuts import FileSet
from tune_sr.data.selection.identifiers import RUN_NUMBER
from tune_sr.data.selection.pairs import Pair
from tune_sr.data.selection.request import Request
from tune_sr.data.storage.cache import cached_column
from tune_sr.errors import InputError

_FEWEST_VALUES = 30  # of an identifier, unless each has few entries. A column with fewer is a code or a flag
_MOST_BLOCKS = 8  # files or runs that an event's entries are spread over, on average
_MOST_ENTRIES = 20  # times the usual count, beyond which a number that is not positive is a placeholder


@dataclass(frozen=True)
class EventNumbers:
    name: str
    values: np.ndarray  # NO_NUMBER for an entry that stands alone
    is_global: bool  # whether an equal number in another set of files means the same event

    @property
    def events(self) -> int:
        is_alone = self.values == NO_NUMBER
        return int(is_alone.sum()) + len(np.unique_counts(self.values[~is_alone]).values)


def numbers_of(pair: Pair, group: str | None) -> EventNumbers | None:
    """Return the values of `group`, or else those of the first event number that is an identifier."""
    if group is not None:
        return EventNumbers(
            group, np.concatenate([_stated(pair, one, group) for one in pair.file_sets]), True
        )
    sides = [(pair.inputs, [file_set.inputs for file_set in pair.file_sets])]
    sides += [(pair.targets, [file_set.targets]) for file_set in pair.file_sets if file_set.targets]
    for side, requests in sides:
        for rank, name in enumerate(side.event_branches):
            column = cached_column(f"event numbers {rank}", [side], partial(_ranked, requests, rank))
            kept = slice(None) if pair.kept is None else pair.kept.column
            blocks = cached_column("files and runs", [side], partial(_blocks, requests))
            if found := identifying(name, column.column, blocks.column, kept):
                return found
    return None


def identifying(
    name: str, values: np.ndarray, blocks: np.ndarray | None = None, kept: np.ndarray | slice = slice(None)
) -> EventNumbers | None:
    """Return the kept entries' event numbers, or None if this column is plainly no identifier.

    `blocks` has a number for each entry's file and run, in each of which the count may start anew.
    """
    distinct, kind, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_placeholder = (distinct <= 0) | (distinct == 2**32 - 1)
    is_number = (distinct != NO_NUMBER) & ~(is_placeholder & (counts > _MOST_ENTRIES * np.median(counts)))
    numbers, entries = distinct[is_number], counts[is_number].sum()
    if len(numbers) < 2:
        return None
    extent = int(numbers[-1]) - int(numbers[0]) + 1
    events, is_global = len(numbers), extent > len(numbers) and abs(int(numbers[0])) > 1 + extent / 20
    is_global |= extent > 2**32  # as the hashes of texts are
    if blocks is not None and not is_global and entries > _MOST_BLOCKS * events:
        in_block = np.unique(blocks, return_inverse=True)[1] * len(distinct) + kind
        if (pairs := len(np.unique_counts(in_block).values)) > _MOST_BLOCKS * len(distinct):
            values, events = in_block, pairs
    if events < _FEWEST_VALUES and entries > _MOST_ENTRIES * events:
        return None
    return EventNumbers(name, np.where(is_number[kind], values, NO_NUMBER)[kept], is_global)


def stated_numbers(values: np.ndarray) -> np.ndarray:
    """Return an integer for each text or number, equal where they are equal."""
    if values.dtype.kind == "f":
        is_whole = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
        bits = np.where(np.isnan(values), NO_NUMBER, values.astype(np.float64).view(np.int64))
        return np.where(is_whole, as_event_numbers(values), bits)
    if values.dtype.kind != "U":
        return as_event_numbers(values)
    texts, kind = np.unique(values, return_inverse=True)
    digests = b"".join(hashlib.sha256(text.encode(errors="replace")).digest()[:8] for text in texts.tolist())
    return np.where(values == "", NO_NUMBER, np.frombuffer(digests, "<i8")[kind])


def _stated(pair: Pair, file_set: FileSet, group: str) -> np.ndarray:
    kept = slice(None) if file_set.kept is None else file_set.kept.column
    request = file_set.branches.request_for(group, "data.group")
    if request is None:
        return stated_numbers(file_set.branches.computed(group, "data.group")[kept])

    def read() -> Iterator[np.ndarray]:  # exactly, since an event number may have 64 bits
        for entries, _ in entry_ranges(request):
            yield stated_numbers(one_value_each(entries, group))

    column = cached_column(f"group {group} of {file_set.key}", [pair.inputs, pair.targets], read)
    if file_set.kept is not None and len(column) != len(file_set.kept):
        raise InputError(f"data.group: there are {len(column)} values for {len(file_set.kept)} events.")
    return column.column[kept]


def _ranked(requests: Sequence[Request], rank: int) -> Iterator[np.ndarray]:
    """Yield the values of each file's first, second or further branch that is named like an event number."""
    for request in requests:
        for entries, selection in entry_ranges(request):
            names = selection.event_branches[rank : rank + 1]
            yield _numbers_in(entries, names[0] if names else None)


def _blocks(requests: Sequence[Request]) -> Iterator[np.ndarray]:
    """Yield a number for each entry that differs from file to file, and from run to run."""
    files = 0
    for request in requests:
        for entries, _ in entry_ranges(request):
            files += entries.start == 0
            run = next(filter(RUN_NUMBER.fullmatch, entries.tree.columns), None)
            yield _numbers_in(entries, run) * 1_000_003 + files


def _numbers_in(entries: EntryRange, branch: str | None) -> np.ndarray:
    """Read a branch of numbers or texts. It gives no number unless it has one value for each entry."""
    data = entries.read(branch) if branch else np.zeros(0)
    is_single = not isinstance(data, Ragged) or all((lengths == 1).all() for lengths in data.lengths)
    values = (data.values if isinstance(data, Ragged) else data).reshape(-1)
    if not is_single or len(values) != len(entries):
        return np.full(len(entries), NO_NUMBER)
    return stated_numbers(values) if values.dtype.kind == "U" else as_event_numbers(values)
