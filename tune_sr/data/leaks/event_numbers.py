"""Find the numbers that tie entries to one event, such as the jets of one collision."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tune_sr.data.cache import cached_branch
from tune_sr.data.decode import NO_NUMBER, as_event_numbers, one_value_each, spans
from tune_sr.data.file_sets import FileSet
from tune_sr.data.pairs import Pair
from tune_sr.data.select import Request
from tune_sr.errors import InputError

_FEWEST_VALUES = 5  # of an identifier. A column with fewer is a flag or a placeholder
_MOST_FILES = 8  # that an event's entries are spread over, on average
_MOST_ENTRIES = 20  # times the usual count, beyond which a number that is not positive is a placeholder


@dataclass(frozen=True)
class EventNumbers:
    name: str
    values: np.ndarray  # NO_NUMBER for an entry that stands alone
    is_global: bool  # whether an equal number in another set of files means the same event
    is_in_doubt: bool = False  # whether it may mean that, though each set of files may also count from 0

    @property
    def events(self) -> int:
        is_alone = self.values == NO_NUMBER
        return int(is_alone.sum()) + len(np.unique_counts(self.values[~is_alone]).values)


def numbers_of(pair: Pair, group: str | None) -> EventNumbers | None:
    """Return the values of `group`, or else those of the first event number that is an identifier."""
    if group is not None:
        return EventNumbers(
            group, np.concatenate([_stated(pair, file_set, group) for file_set in pair.file_sets]), True
        )
    sides = [(pair.inputs, [file_set.inputs for file_set in pair.file_sets])]
    sides += [(pair.targets, [file_set.targets]) for file_set in pair.file_sets if file_set.targets]
    for side, requests in sides:
        for rank, name in enumerate(side.event_branches):
            column = cached_branch(f"event numbers {rank}", [side], partial(_ranked, requests, rank))
            kept = slice(None) if pair.kept is None else pair.kept.column
            if found := identifying(name, column.column, [count for _, count in column.files], kept):
                return found
    return None


def identifying(
    name: str, values: np.ndarray, file_sizes: Sequence[int], kept: np.ndarray | slice = slice(None)
) -> EventNumbers | None:
    """Return the kept entries' event numbers, or None if this column is plainly no identifier."""
    distinct, kind, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_placeholder = (distinct <= 0) | (distinct == 2**32 - 1)
    is_number = (distinct != NO_NUMBER) & ~(is_placeholder & (counts > _MOST_ENTRIES * np.median(counts)))
    numbers, has_repeats = distinct[is_number], counts[is_number].max(initial=0) > 1
    if len(numbers) < _FEWEST_VALUES:
        return None
    if len(file_sizes) > _MOST_FILES:
        in_file = np.repeat(np.arange(len(file_sizes)), file_sizes) * len(distinct) + kind
        if len(np.unique(in_file)) > _MOST_FILES * len(distinct):  # each file counts its events anew
            return EventNumbers(name, np.where(is_number[kind], in_file, NO_NUMBER)[kept], False)
    span = int(numbers[-1]) - int(numbers[0]) + 1
    has_gaps, starts_low = span > len(numbers), abs(int(numbers[0])) <= 1 + span / 20
    values = np.where(is_number[kind], values, NO_NUMBER)[kept]
    return EventNumbers(name, values, has_gaps and not starts_low, has_gaps and starts_low and has_repeats)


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

    def read() -> Iterator[tuple[str, np.ndarray]]:  # exactly, since an event number may have 64 bits
        for span, _ in spans(request):
            yield span.path, stated_numbers(one_value_each(span, group))

    column = cached_branch(f"group {group} of {file_set.key}", [pair.inputs, pair.targets], read)
    if file_set.kept is not None and len(column) != len(file_set.kept):
        raise InputError(f"data.group: there are {len(column)} values for {len(file_set.kept)} events.")
    return column.column[kept]


def _ranked(requests: Sequence[Request], rank: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the values of each file's first, second or further branch that is named like an event number."""
    for request in requests:
        for span, selection in spans(request):
            names = selection.event_branches[rank : rank + 1]
            yield span.path, as_event_numbers(span.read(names[0])) if names else np.full(len(span), NO_NUMBER)
