"""Find the trees of events in the files, and join those that hold the same kind of events."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tune_sr.data.inference.names import reasons_to_leave_out
from tune_sr.data.readers import open_file, reading
from tune_sr.data.readers.base import Column, Ragged, Tree
from tune_sr.data.selection.branches import image_groups
from tune_sr.data.selection.identifiers import is_metadata
from tune_sr.errors import InputError, listing, suggest
from tune_sr.support.json_values import Json

Say = Callable[[str], None]

FEWEST_CELLS = 16  # of an image
UNREADABLE = "not readable as numbers"
_NOT_EVERYWHERE = "not the same in every file"
_OTHER_LENGTH = "not one entry for each event"
_FEW_ENTRIES = 10
_WINDOWS, _WINDOW_EVENTS = 16, 16


class Part(NamedTuple):
    """A tree in one file."""

    path: str
    tree: str
    entries: int


class Window(NamedTuple):
    """A range of entries in an open tree."""

    tree: Tree
    path: str
    start: int
    stop: int

    def read(self, branch: str) -> np.ndarray | Ragged:
        with reading(f"{self.path}: branch {branch}, entries {self.start} to {self.stop - 1}"):
            return self.tree.read_filled(branch, self.start, self.stop, 0)


@dataclass(frozen=True, eq=False)
class Table:
    """Trees whose events are read one after another."""

    parts: list[Part]
    columns: dict[str, Column]  # those that all the parts have
    unusable: dict[str, str]  # the reason for each of the other branches
    aliases: Mapping[str, str]  # other names of the first part's columns
    arrays: dict[str, list[list[str]]]  # the first part's `image_groups`

    def __len__(self) -> int:
        return sum(part.entries for part in self.parts)

    @property
    def name(self) -> str:
        return self.parts[0].tree

    @property
    def paths(self) -> list[str]:
        return [part.path for part in self.parts]

    @property
    def source(self) -> Json:
        return {"files": self.paths, "tree": self.name} if self.name else {"files": self.paths}

    @cached_property
    def left_out(self) -> dict[str, str]:
        """Return the reason to leave out each column whose name shows that it is no input."""
        return reasons_to_leave_out(self.columns)

    @cached_property
    def features(self) -> list[str]:
        return [name for name in self.columns if name not in self.left_out]

    def only(self, paths: Sequence[str]) -> "Table":
        return replace(self, parts=[part for part in self.parts if part.path in paths])

    def trees(self) -> Iterator[tuple[Tree, Part]]:
        """Open each part in turn."""
        for part in self.parts:
            with open_file(part.path) as trees:
                yield trees[part.tree], part

    def windows(self) -> Iterator[Window]:
        """Yield a few hundred events, from places spread evenly over all the files."""
        if len(self) <= _WINDOWS * _WINDOW_EVENTS:
            yield from (Window(tree, part.path, 0, part.entries) for tree, part in self.trees())
            return
        starts = np.linspace(0, len(self) - _WINDOW_EVENTS, _WINDOWS).astype(int)
        for part in self.parts:
            if inside := starts[(starts >= 0) & (starts < part.entries)].tolist():
                with open_file(part.path) as trees:
                    for start in inside:
                        stop = min(start + _WINDOW_EVENTS, part.entries)
                        yield Window(trees[part.tree], part.path, start, stop)
            starts -= part.entries

    def sample(self, branches: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the values in the windows, for each of these branches that has one shape in all of them."""
        found: dict[str, list[np.ndarray]] = {branch: [] for branch in branches}
        for window in self.windows() if found else ():
            for branch, pieces in list(found.items()):
                values = None
                with suppress(InputError):
                    values = as_array(window.read(branch))
                if values is None or (pieces and pieces[0].shape[1:] != values.shape[1:]):
                    del found[branch]
                else:
                    pieces.append(values)
        return {branch: np.concatenate(pieces) for branch, pieces in found.items()}

    def whole(self, branch: str) -> np.ndarray | None:
        """Return all of a small branch as (events, values), or None if its events differ in shape."""
        pieces = []
        for tree, part in self.trees():
            values = as_array(Window(tree, part.path, 0, part.entries).read(branch))
            if values is None:
                return None
            pieces.append(values.reshape(part.entries, -1))
        return np.concatenate(pieces) if len({piece.shape[1] for piece in pieces}) == 1 else None


def as_array(values: np.ndarray | Ragged) -> np.ndarray | None:
    """Return the events as one array, or None if their lists are empty or differ in length."""
    if not isinstance(values, Ragged):
        return values
    if not len(values.values) or any(np.ptp(lengths) for lengths in values.lengths):
        return None
    return values.values.reshape(len(values.lengths[0]), *(lengths[0] for lengths in values.lengths))


def relative(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd().resolve()) else path


def tables_in(path: str, wanted: str | None, say: Say, remarks: list[str]) -> list[Table]:
    """Describe a file, and return a table for each of its trees of events, or for the wanted one."""
    with open_file(path) as trees:
        tables = {name: _table(path, name, tree) for name, tree in trees.items() if tree.columns}
    say(relative(path))
    for table in tables.values():
        shapes = ("".join(f"[{axis or ''}]" for axis in column.shape) for column in table.columns.values())
        title = f"tree {table.name}: " if table.name else ""
        say(f"  {title}{len(table):,} events")
        say(f"    branches: {listing(map(str.__add__, table.columns, shapes))}")
    if not tables:
        raise InputError(f"{path}: holds no tree or table that can be read as events. Leave it out.")
    if wanted is not None and any(tables):
        if wanted.strip("/") not in tables:
            raise InputError(f"--tree: {path} has no tree '{wanted}'. {suggest(wanted, tables)}")
        return [table for table in [tables[wanted.strip("/")]] if len(table)]
    # A tree that is named as metadata, or that has very few entries beside another, holds no events.
    others = [table for table in tables.values() if not is_metadata(table.name)] or list(tables.values())
    most = max(map(len, others))
    chosen = [table for table in others if len(table) > _FEW_ENTRIES or 10 * len(table) > most]
    metadata = [name for name, table in tables.items() if len(table) and table not in chosen]
    remarks += [f"The tree {name} is taken for metadata." for name in metadata]
    return chosen


def _table(path: str, name: str, tree: Tree) -> Table:
    """Describe a tree. If its arrays differ in length, use the length that holds the most values."""
    entries = {branch: tree.entries(branch) for branch in tree.columns}
    values: Counter[int] = Counter()
    for branch, column in tree.columns.items():
        values[entries[branch]] += entries[branch] * math.prod(axis or 1 for axis in column.shape)
    events = values.most_common(1)[0][0]
    columns = {branch: column for branch, column in tree.columns.items() if entries[branch] == events}
    unusable = {branch: _OTHER_LENGTH for branch in tree.columns if branch not in columns}
    unusable |= {branch: UNREADABLE for branch in tree.unreadable if branch not in columns}
    return Table([Part(path, name, events)], columns, unusable, tree.aliases, image_groups(tree))


def grouped(tables: Iterable[Table]) -> list[Table]:
    """Join the trees that have the same name and mostly the same branches."""
    groups: list[list[Table]] = []
    for table in tables:
        group = next((own for own in groups if own[0].name == table.name and are_alike(own[0], table)), None)
        if group is None:
            groups.append([table])
        else:
            group.append(table)
    return [joined(group) for group in groups]


def joined(tables: Sequence[Table]) -> Table:
    """Return one table of all their events, with the branches that they have in common."""
    if len(tables) == 1:
        return tables[0]

    def form(column: Column | None) -> object:
        return column and (column.shape, column.kind == "text")

    columns = {
        name: column
        for name, column in tables[0].columns.items()
        if all(form(table.columns.get(name)) == form(column) for table in tables)
    }
    unusable = {name: _NOT_EVERYWHERE for table in tables for name in table.columns if name not in columns}
    for table in tables:
        unusable |= table.unusable
    parts = [part for table in tables for part in table.parts]
    return replace(tables[0], parts=parts, columns=columns, unusable=unusable)


def are_alike(one: Table, other: Table) -> bool:
    """Return whether they hold one kind of events, unlike inputs and labels, or coarse and fine images."""
    if one.columns == other.columns:
        return True
    first, second = _measurements(one), _measurements(other)
    shared = first & second
    images = {(name, shape) for name, shape in first | second if _may_be_image(shape)}
    if not images & shared and (
        any(None not in shape for _, shape in images) or (images & first and images & second)
    ):
        return False
    return 2 * len(shared) > min(len(first), len(second))


def _measurements(table: Table) -> set[tuple[str, tuple[int | None, ...]]]:
    """Return the inputs' names and shapes. Flags are skipped, since triggers change between periods."""
    names = [name for name in table.features if table.columns[name].kind != "flag"] or list(table.columns)
    return {(name, table.columns[name].shape) for name in names}


def _may_be_image(shape: tuple[int | None, ...]) -> bool:
    return len(shape) > 1 or (len(shape) == 1 and (shape[0] or 0) >= FEWEST_CELLS)
