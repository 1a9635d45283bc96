"""Identify the entries of a set of files or of a Dataset, by their hashes and event numbers.

A run stores the identities as arrays, to recognise its own events in other files.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields

import numpy as np

from tune_sr.data.selection.pairs import Pair
from tune_sr.data.selection.request import Roles
from tune_sr.data.splitting.event_numbers import EventNumbers, numbers_of
from tune_sr.data.splitting.hashes import entry_hashes
from tune_sr.errors import InputError
from tune_sr.spec.data import Data

UNUSED = np.int8(-1)  # in place of a split's number
_SETS = ("main", "validation", "test")
_EXAMPLES, _EXAMPLE_CELLS, _PIECE = 400, 64, 32


@dataclass(frozen=True)
class Examples:
    """A small sample of values that a run stores, to test whether new entries are of the same events."""

    entries: np.ndarray
    cells: np.ndarray
    values: np.ndarray  # (entries, cells)


@dataclass(frozen=True)
class Identities:
    hashes: np.ndarray
    numbers: EventNumbers | None
    cells: int = 0  # the size of the hashed side: the inputs, or the fine image
    rows: Callable[[np.ndarray], np.ndarray] | None = None  # reads that side's values; None in a stored run
    kept: Examples | None = None  # in place of `rows`, for a stored run

    def values(self, entries: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return these cells of these entries, without holding many whole images at once."""
        assert self.rows is not None
        step = max(_PIECE, 2**20 // self.cells)
        return np.concatenate(
            [self.rows(entries[n : n + step])[:, cells] for n in range(0, len(entries), step)]
        )

    def examples(self) -> Examples | None:
        """Return a fixed sample of the entries, in the cells that are most often nonzero."""
        if self.rows is None:
            return self.kept
        entries = np.unique(np.random.RandomState(0).randint(len(self.hashes), size=_EXAMPLES))
        filled = (self.rows(entries[:: -(-len(entries) // _PIECE)]) != 0).sum(0)
        cells = np.sort(np.argsort(-filled, kind="stable")[:_EXAMPLE_CELLS])
        return Examples(entries, cells, self.values(entries, cells))


def identities_of(pair: Pair, settings: Data, roles: Roles) -> Identities:
    """Identify a shower by its fine image, which noise leaves alone, and any other event by its inputs."""
    side, other = (pair.targets, pair.inputs) if roles.two_grids else (pair.inputs, pair.targets)
    numbers = None if settings.group is False else numbers_of(pair, settings.group)
    if numbers and len(numbers.values) != len(side):
        raise InputError(f"data.group: there are {len(numbers.values)} values for {len(side)} events.")
    return Identities(entry_hashes(side.hashes, other.hashes), numbers, side.layout.size, side.dense)


def as_arrays(sets: Mapping[str, Identities], uses: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the sets' identities as named arrays. `uses` has the number of each entry's split."""
    arrays: dict[str, np.ndarray] = {}
    for name, one in sets.items():
        arrays |= {f"{name}_hashes": one.hashes, f"{name}_splits": uses[name]}
        if one.numbers:
            arrays[f"{name}_{'global' if one.numbers.is_global else 'own'}_numbers"] = one.numbers.values
            arrays |= {f"{name}_example_{key}": array for key, array in vars(one.examples()).items()}
    return arrays


def from_arrays(arrays: Mapping[str, np.ndarray]) -> tuple[dict[str, Identities], dict[str, np.ndarray]]:
    """Undo `as_arrays`. Arrays without hashes give empty mappings."""
    sets, uses = {}, {}
    for name in (name for name in _SETS if f"{name}_hashes" in arrays):
        numbers, kept = None, None
        for kind in ("global", "own"):
            if (key := f"{name}_{kind}_numbers") in arrays:
                numbers = EventNumbers("", arrays[key], is_global=kind == "global")
                kept = Examples(*(arrays[f"{name}_example_{one.name}"] for one in fields(Examples)))
        sets[name] = Identities(arrays[f"{name}_hashes"], numbers, kept=kept)
        uses[name] = arrays[f"{name}_splits"]
    return sets, uses
