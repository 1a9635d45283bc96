"""Join the entries that must lie in one split: those with one event number, and the copies of an event."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from tune_sr.data.decoding.chunks import NO_NUMBER
from tune_sr.data.selection.request import key_of_set
from tune_sr.data.splitting.copies import Links, Readable, copies
from tune_sr.data.splitting.identities import Identities
from tune_sr.data.splitting.likeness import holds_near_copies, numbers_tie
from tune_sr.errors import InputError

LEFT_OUT = -1  # the group of an entry whose event is also in the files of a later split


@dataclass(frozen=True)
class Grouping:
    """The group of each entry, by the name of its set of files. Groups count from 0 as they appear."""

    groups: dict[str, np.ndarray]
    copies: int  # entries that repeat an earlier one


def grouped(sets: Mapping[str, Identities]) -> Grouping:
    """Group the entries across all sets. The sets of a stored run, which lack `rows`, must come first."""
    members = list(sets.values())
    starts = np.cumsum([0, *(len(one.hashes) for one in members)])
    of_copies = copies(np.concatenate([one.hashes for one in members]), _readable(members, starts))
    roots = _roots(int(starts[-1]), of_copies + _equal_numbers(members, starts))
    groups = (np.cumsum(roots == np.arange(len(roots))) - 1)[roots]
    repeated = np.zeros(len(roots), bool)
    for later, earlier in of_copies:
        repeated[later[later != earlier]] = True
    return Grouping(dict(zip(sets, np.split(groups, starts[1:-1]), strict=True)), int(repeated.sum()))


def without_overlap(sets: Mapping[str, Identities], grouping: Grouping) -> dict[str, np.ndarray]:
    """Mark as LEFT_OUT the entries whose group is also in a later set, so that the test data stay whole."""
    names, found = list(sets), {}
    for place, name in enumerate(names):
        own = grouping.groups[name]
        is_shared = np.zeros(len(own), bool)
        for later in names[place + 1 :]:
            is_shared |= np.isin(own, grouping.groups[later])
            key = key_of_set(name)
            if is_shared.all():
                raise InputError(
                    f"every event of {key} is also in data.{later}, as a copy or by its event number, so "
                    f"nothing is held out. Name other files, or remove data.{later} to use data.split. "
                    "If equal numbers there are different events, set data.group."
                )
            if holds_near_copies(sets[name], ~is_shared, sets[later]):
                raise InputError(
                    f"many events of data.{later} are also in {key}, with slightly other values, as after "
                    f"augmentation or rounding. So they are not held out. Take them out of {key}, or name a "
                    "branch that tells the events apart as data.group."
                )
        found[name] = np.where(is_shared, LEFT_OUT, own)
    return found


def _readable(members: Sequence[Identities], starts: np.ndarray) -> Readable:
    first = next(place for place, one in enumerate(members) if one.rows)

    def rows(indices: np.ndarray) -> np.ndarray:
        pieces = np.split(indices + starts[first], np.searchsorted(indices + starts[first], starts[1:-1]))
        of_sets = zip(members, pieces, starts, strict=False)
        return np.concatenate([one.rows(own - start) for one, own, start in of_sets if one.rows and len(own)])

    return Readable(starts[first:].tolist(), members[first].cells, rows)


def _equal_numbers(members: Sequence[Identities], starts: np.ndarray) -> list[Links]:
    numbered = [(start, one.numbers) for start, one in zip(starts, members, strict=False) if one.numbers]
    is_global = any(numbers.is_global for _, numbers in numbered) or any(
        numbers_tie(earlier, later) for earlier, later in combinations(members, 2)
    )
    links = []
    for together in [numbered] if is_global else [[one] for one in numbered]:
        entries = np.concatenate([start + np.arange(len(numbers.values)) for start, numbers in together])
        values = np.concatenate([numbers.values for _, numbers in together])
        entries, values = entries[values != NO_NUMBER], values[values != NO_NUMBER]
        _, first, kind = np.unique(values, return_index=True, return_inverse=True)
        links.append((entries, entries[first[kind]]))
    return links


def _roots(count: int, links: Sequence[Links]) -> np.ndarray:
    """Return, for each entry, the first entry that any chain of links joins it to."""
    roots = np.arange(count)
    one, other = (np.concatenate([roots[:0], *(pair[side] for pair in links)]) for side in (0, 1))
    while (is_open := roots[one] != roots[other]).any():
        one, other = roots[one[is_open]], roots[other[is_open]]
        np.minimum.at(roots, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(further := roots[roots], roots):
            roots = further
    return roots
