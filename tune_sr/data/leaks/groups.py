"""Join the entries that must lie in one split: those with one event number, and the copies of an event."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tune_sr.data.decode import NO_NUMBER
from tune_sr.data.leaks.copies import Links, Readable, copies
from tune_sr.data.leaks.event_numbers import EventNumbers, numbers_of
from tune_sr.data.leaks.hashes import entry_hashes
from tune_sr.data.pairs import Pair
from tune_sr.data.select import Roles
from tune_sr.errors import InputError
from tune_sr.spec.data import Data

LEFT_OUT = -1  # the group of an entry whose event is also in the files of a later split


@dataclass(frozen=True)
class Identities:
    """What tells the entries of one set of files, or of one Dataset, from each other."""

    hashes: np.ndarray
    numbers: EventNumbers | None
    cells: int = 0  # of the side that the hashes stand for
    rows: Callable[[np.ndarray], np.ndarray] | None = None  # that side's values, if they are still at hand


@dataclass(frozen=True)
class Grouping:
    """Each entry's group, by the name of its set of files. Groups count from 0 in order of appearance."""

    groups: dict[str, np.ndarray]
    copies: int  # entries that repeat an earlier one


def identities_of(pair: Pair, settings: Data, roles: Roles) -> Identities:
    """A shower is known by its fine image, which noise leaves alone. Other events are by their inputs."""
    side, other = (pair.targets, pair.inputs) if roles.two_grids else (pair.inputs, pair.targets)
    numbers = None if settings.group is False else numbers_of(pair, settings.group)
    if numbers and len(numbers.values) != len(side):
        raise InputError(f"data.group: there are {len(numbers.values)} values for {len(side)} events.")
    return Identities(entry_hashes(side.hashes, other.hashes), numbers, side.layout.size, side.dense)


def grouped(sets: Mapping[str, Identities]) -> Grouping:
    """Group the entries across all sets. Those whose values are no longer at hand must come first."""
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
            key = "data" if name == "main" else f"data.{name}"
            if is_shared.all():
                raise InputError(
                    f"every event of {key} is also in data.{later}, as a copy or by its event number, so "
                    f"nothing is held out. Name other files, or remove data.{later} to use data.split. "
                    "If equal numbers there are different events, set data.group."
                )
            _refuse_doubt(sets[name].numbers, sets[later].numbers, own, grouping.groups[later], key, later)
        found[name] = np.where(is_shared, LEFT_OUT, own)
    return found


def _refuse_doubt(
    own: EventNumbers | None,
    other: EventNumbers | None,
    groups: np.ndarray,
    other_groups: np.ndarray,
    key: str,
    later: str,
) -> None:
    if not (own and other and (own.is_in_doubt or other.is_in_doubt)):
        return
    in_both = np.isin(own.values, other.values) & (own.values != NO_NUMBER) & ~np.isin(groups, other_groups)
    if in_both.any():
        raise InputError(
            f"{key} and data.{later} both have entries with {own.name} = {own.values[in_both][0]}. If they "
            f"are of the same event, set data.group: {own.name}, which leaves them out of {key}. If each "
            "file counts its events anew, set data.group to an expression that tells them apart, or to false."
        )


def _readable(members: Sequence[Identities], starts: np.ndarray) -> Readable:
    first = next(place for place, one in enumerate(members) if one.rows)

    def rows(indices: np.ndarray) -> np.ndarray:
        pieces = np.split(indices + starts[first], np.searchsorted(indices + starts[first], starts[1:-1]))
        return np.concatenate(
            [
                one.rows(piece - start)
                for one, piece, start in zip(members, pieces, starts, strict=False)
                if one.rows and len(piece)
            ]
        )

    return Readable(int(starts[first]), members[first].cells, rows)


def _equal_numbers(members: Sequence[Identities], starts: np.ndarray) -> list[Links]:
    numbered = [(start, one.numbers) for start, one in zip(starts, members, strict=False) if one.numbers]
    is_global = any(numbers.is_global for _, numbers in numbered)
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
