"""HDF5 files. A group is a tree, and its data sets are the branches."""

from collections import Counter
from contextlib import ExitStack
from typing import Any, BinaryIO

import numpy as np

from tune_sr.data.readers.base import KINDS, Column, Ragged, Tree
from tune_sr.errors import InputError, require


def open_trees(file: BinaryIO, path: str, stack: ExitStack) -> dict[str, Tree]:
    h5py = require("h5py", "hdf5", "Reading HDF5")
    top = stack.enter_context(h5py.File(file, "r"))
    if any("pandas_type" in getattr(item, "attrs", ()) for item in top.values()):
        raise InputError(f"{path} is pandas' own kind of HDF5 file. Save the table with to_parquet instead.")
    groups = {"": top}
    top.visititems(lambda name, item: groups.update({name: item}) if isinstance(item, h5py.Group) else None)
    trees = {name: _Group(group, h5py) for name, group in groups.items()}
    return {name: tree for name, tree in trees.items() if tree.columns}


class _Group(Tree):
    def __init__(self, group: Any, h5py: Any) -> None:
        self._group = group
        self._fields: dict[str, tuple[str, str | None]] = {}
        self.columns = {}
        for name, item in group.items():
            if not isinstance(item, h5py.Dataset) or not item.shape:
                continue
            for field in item.dtype.names or [None]:  # a table's columns are the fields of one data set
                column = _column(item.dtype[field] if field else item.dtype, item.shape[1:], h5py)
                if column:
                    key = f"{name}.{field}" if field else name
                    self._fields[key], self.columns[key] = (name, field), column
        fields = Counter(field for _, field in self._fields.values())
        self.aliases = {
            field: key for key, (_, field) in self._fields.items() if field and fields[field] == 1
        }

    def entries(self, column: str) -> int:
        return len(self._group[self._fields[column][0]])

    def read(self, column: str, start: int, stop: int) -> np.ndarray | Ragged:
        name, field = self._fields[column]
        values = (self._group[name].fields(field) if field else self._group[name])[start:stop]
        if self.columns[column].kind == "text":
            return np.char.decode(values.astype(bytes))
        if None in self.columns[column].shape:
            return Ragged(np.concatenate(values), [np.array([len(entry) for entry in values])])
        return values


def _column(dtype: np.dtype, shape: tuple[int, ...], h5py: Any) -> Column | None:
    if h5py.check_string_dtype(dtype):
        return None if shape else Column((), "text")
    varying = None if shape else h5py.check_vlen_dtype(dtype)
    kind = KINDS.get(np.dtype(varying or dtype.base).kind)
    return Column((None,) if varying else (*shape, *dtype.shape), kind) if kind else None
