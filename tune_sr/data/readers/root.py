"""Read the TTrees and RNTuples of ROOT files."""

import io
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import awkward as ak
import numpy as np
import uproot

from tune_sr.data.readers.base import Column, Tree
from tune_sr.data.readers.nested import Fields, NestedTree, leaves
from tune_sr.data.readers.recent import remembered
from tune_sr.support.remote import is_url

_TREES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")


def open_trees(file: BinaryIO, path: str, stack: ExitStack) -> dict[str, Tree]:
    """Return the newest cycle of each tree. uproot gets a file, as it would split a path at its colons."""
    if is_url(path):
        found = _describe(stack.enter_context(uproot.open(file, array_cache=None)))
    else:  # describing a thousand branches takes a second
        local = _OpenedOnDemand(os.path.abspath(path))
        found = remembered(path, lambda: _describe(uproot.open(local, array_cache=None, use_threads=False)))
    return {name: _RootTree(*description) for name, description in found.items()}


def _describe(folder: Any) -> dict[str, tuple[Any, dict[str, "_Leaf"]]]:
    """Return uproot's trees, each with its leaves. Of two with one name the first counts, as in ROOT."""
    found = {}
    for name, kind in folder.classnames(cycle=False).items():
        if kind in _TREES:
            tree, own = folder[name], dict[str, _Leaf]()
            found_leaves = _classic_leaves(tree) if isinstance(tree, uproot.TTree) else _ntuple_leaves(tree)
            for key, leaf in found_leaves:
                own.setdefault(key, leaf)
            found[name] = tree, own
    return found


class _OpenedOnDemand(io.RawIOBase):
    """A local file that is open only during a read, so that its description can be kept."""

    def __init__(self, path: str) -> None:
        self._path, self._position = path, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, os.path.getsize(self._path))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        with open(self._path, "rb") as file:
            file.seek(self._position)
            content = file.read(size)
        self._position += len(content)
        return content


@dataclass
class _Leaf:
    """A column that keeps the baskets or clusters that it read last, so none is decompressed twice."""

    branch: Any
    fields: Fields
    column: Column
    first: int = 0
    held: Any = ()

    def read(self, start: int, stop: int, borders: np.ndarray) -> Any:
        end = self.first + len(self.held)
        if start < self.first or stop > end:
            reused = self.held[start - self.first :] if self.first <= start < end else ()
            last = int(borders[min(int(borders.searchsorted(stop)), len(borders) - 1)])
            self.first, self.held = start, ()
            fresh = self.branch.array(entry_start=start + len(reused), entry_stop=last)
            for name in self.fields:
                fresh = fresh[name]
            self.held = ak.concatenate([reused, fresh]) if len(reused) else fresh
        return self.held[start - self.first : stop - self.first]


def _classic_leaves(tree: Any) -> Iterator[tuple[str, _Leaf]]:
    for name, branch in tree.iteritems():
        try:
            found = [] if branch.branches else list(leaves(_form(branch).type))
        except Exception:  # a C++ object that uproot cannot describe keeps no other branch from being read
            continue
        for fields, column in found:
            yield ".".join([name, *fields]), _Leaf(branch, fields, column)


def _form(branch: Any) -> Any:
    interpretation = branch.interpretation
    if isinstance(interpretation, uproot.AsDtype) and interpretation.to_dtype.base.names:  # a leaf list
        return ak.from_numpy(np.zeros(1, interpretation.to_dtype), regulararray=True).layout.form
    return interpretation.awkward_form(branch.file)


def _ntuple_leaves(ntuple: Any) -> Iterator[tuple[str, _Leaf]]:
    # uproot compares every field's parent with every field. A plain attribute makes that ten times as fast.
    for record in ntuple.field_records:
        vars(record)["parent_field_id"] = record.parent_field_id
    for field in ntuple.fields:
        try:
            kind = field.to_akform()[0].content(field.name).type
        except Exception:  # a C++ object that uproot cannot describe keeps no other field from being read
            yield from _readable_members(field)
        else:
            yield from _field_leaves(field, kind)


def _readable_members(parent: Any) -> Iterator[tuple[str, _Leaf]]:
    for field in parent.fields:
        try:
            kind = field.array(entry_stop=1).type.content
        except Exception:
            yield from _readable_members(field)
        else:
            yield from _field_leaves(field, kind)


def _field_leaves(field: Any, kind: Any) -> Iterator[tuple[str, _Leaf]]:
    for fields, column in leaves(kind):
        yield ".".join([field.path, *fields]), _Leaf(field, fields, column)


class _RootTree(NestedTree):
    def __init__(self, tree: Any, found: dict[str, _Leaf]) -> None:
        self._tree = tree
        self._classic = isinstance(tree, uproot.TTree)
        # A split object's branch is A/A.b, which ROOT's users call A.b.
        short = {name: name.rpartition("/")[2] for name in found}
        uses = Counter(short.values())
        self.aliases = {name: own for name, own in short.items() if own != name and uses[own] == 1}
        self._leaves = {self.aliases.get(name, name): replace(leaf) for name, leaf in found.items()}
        self.columns = {name: leaf.column for name, leaf in self._leaves.items()}

    def entries(self, column: str) -> int:
        return int(self._tree.num_entries)  # Geant4's writer stores it as a double

    def array(self, column: str, start: int, stop: int) -> Any:
        leaf = self._leaves[column]
        if self._classic:
            borders = leaf.branch.entry_offsets
        else:
            borders = [one.num_first_entry + one.num_entries for one in self._tree.cluster_summaries]
        return leaf.read(start, stop, np.array(borders))
