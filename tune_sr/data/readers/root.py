"""ROOT files: TTree and RNTuple."""

from contextlib import ExitStack
from typing import Any, BinaryIO

import awkward as ak
import numpy as np
import uproot

from tune_sr.data.readers.base import Column, Ragged, Tree

_TREES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")


def open_trees(file: BinaryIO, stack: ExitStack) -> dict[str, Tree]:
    # An open file, as uproot would split a path at its colons. A name without a cycle gives the newest.
    folder = stack.enter_context(uproot.open(file, array_cache=None))
    return {
        name: _RootTree(folder[name])
        for name, kind in folder.classnames(cycle=False).items()
        if kind in _TREES
    }


def _column(form: Any) -> Column | None:
    shape: list[int | None] = []
    kind = form.type
    while isinstance(kind, ak.types.RegularType | ak.types.ListType) and not kind.parameter("__array__"):
        shape.append(getattr(kind, "size", None))
        kind = kind.content
    return (
        Column(tuple(shape), "float" not in kind.primitive) if isinstance(kind, ak.types.NumpyType) else None
    )


class _RootTree(Tree):
    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._classic = isinstance(tree, uproot.TTree)
        found = {}
        if self._classic:
            for name, branch in tree.iteritems():
                try:
                    found[name] = _column(branch.interpretation.awkward_form(branch.file))
                except (
                    uproot.interpretation.objects.CannotBeAwkward,
                    uproot.interpretation.identify.UnknownInterpretation,
                ):
                    continue  # a C++ object, which cannot be an image
        else:
            record = tree.to_akform()[0]
            found = {name: _column(record.content(name)) for name in record.fields}
        self.columns = {name: column for name, column in found.items() if column}

    def entries(self, column: str) -> int:
        return self._tree.num_entries

    def read(self, column: str, start: int, stop: int) -> np.ndarray | Ragged:
        shape, branch = self.columns[column].shape, self._tree[column]
        if None not in shape and self._classic:
            return branch.array(entry_start=start, entry_stop=stop, library="np")
        array = branch.array(entry_start=start, entry_stop=stop)
        if None not in shape:
            return ak.to_numpy(array)
        lengths = []
        for _ in shape:
            lengths.append(ak.to_numpy(ak.num(array, axis=1)))
            array = ak.flatten(array, axis=1)
        return Ragged(ak.to_numpy(array), lengths)
