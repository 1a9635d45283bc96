"""HDF5 files. A group is a tree, and its data sets are the branches."""

from contextlib import ExitStack
from typing import Any, BinaryIO

import numpy as np

from tune_sr.data.readers.base import Column, Ragged, Tree
from tune_sr.errors import require


def open_trees(file: BinaryIO, stack: ExitStack) -> dict[str, Tree]:
    h5py = require("h5py", "hdf5", "Reading HDF5")
    top = stack.enter_context(h5py.File(file, "r"))
    groups = {"": top}
    top.visititems(lambda name, item: groups.update({name: item}) if isinstance(item, h5py.Group) else None)
    trees = {name: _Group(group, h5py) for name, group in groups.items()}
    return {name: tree for name, tree in trees.items() if tree.columns}


class _Group(Tree):
    def __init__(self, group: Any, h5py: Any) -> None:
        self._group = group
        self.columns = {}
        for name, item in group.items():
            if isinstance(item, h5py.Dataset) and item.shape:
                varying = h5py.check_vlen_dtype(item.dtype) if item.ndim == 1 else None
                kind = np.dtype(varying or item.dtype).kind
                if kind in "biuf":
                    self.columns[name] = Column((None,) if varying else item.shape[1:], kind != "f")

    def entries(self, column: str) -> int:
        return len(self._group[column])

    def read(self, column: str, start: int, stop: int) -> np.ndarray | Ragged:
        values = self._group[column][start:stop]
        if None in self.columns[column].shape:
            return Ragged(np.concatenate(values), [np.array([len(entry) for entry in values])])
        return values
