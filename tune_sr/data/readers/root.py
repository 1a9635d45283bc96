"""ROOT files: TTree and RNTuple."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO

import awkward as ak
import numpy as np
import uproot

from tune_sr.data.readers.base import Column, Tree
from tune_sr.data.readers.nested import Fields, NestedTree, leaves

_TREES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")


def open_trees(file: BinaryIO, stack: ExitStack) -> dict[str, Tree]:
    # An open file, as uproot would split a path at its colons. A name without a cycle gives the newest.
    folder = stack.enter_context(uproot.open(file, array_cache=None))
    return {
        name: _RootTree(folder[name])
        for name, kind in folder.classnames(cycle=False).items()
        if kind in _TREES
    }


@dataclass
class _Leaf:
    """It keeps the last baskets or clusters that it read, so that none is decompressed twice."""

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
    record = ntuple.to_akform()[0]
    for name in record.fields:
        for fields, column in leaves(record.content(name).type):
            yield ".".join([name, *fields]), _Leaf(ntuple[name], fields, column)


class _RootTree(NestedTree):
    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._classic = isinstance(tree, uproot.TTree)
        found = dict(_classic_leaves(tree) if self._classic else _ntuple_leaves(tree))
        # A split object's branch is A/A.b, which ROOT's users call A.b.
        short = {name: name.rpartition("/")[2] for name in found}
        uses = Counter(short.values())
        self.aliases = {name: own for name, own in short.items() if own != name and uses[own] == 1}
        self._leaves = {self.aliases.get(name, name): leaf for name, leaf in found.items()}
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
