"""Read HDF5 files. A group is a tree, and its data sets are the branches."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import h5py
import numpy as np

from tune_sr.data.readers.base import KINDS, Column, Ragged, Tree
from tune_sr.data.readers.hdf5_links import BrokenLinkError, files_behind, members, points_elsewhere
from tune_sr.errors import InputError
from tune_sr.support.remote import is_url


@contextmanager
def _opened(file: BinaryIO, path: str) -> Iterator[Any]:
    """Open the file so that HDF5 can follow its links, which it does only for a file that it opens by path.

    Any other file is read through `file`, for which HDF5 takes no lock: some file systems have none.
    """
    with h5py.File(file, "r") as top:
        if is_url(path) or not points_elsewhere(top):
            yield top
            return
    with h5py.File(path, "r") as top:
        yield top


def open_trees(file: BinaryIO, path: str, stack: ExitStack) -> dict[str, Tree]:
    top = stack.enter_context(_opened(file, path))
    trees = {}
    for name, items in members(top):
        if not name and any("pandas_type" in getattr(item, "attrs", ()) for item in items.values()):
            raise InputError(
                f"{path} is pandas' own kind of HDF5 file. Save the table with to_parquet instead."
            )
        trees[name] = _Group(top, name, items)
    if not any(tree.columns for tree in trees.values()):
        for tree in trees.values():
            for name, reason in tree.unreadable.items():
                raise InputError(f"{path}: branch {name} {reason}")
    return {name: tree for name, tree in trees.items() if tree.columns or tree.unreadable}


def linked_files(file: BinaryIO, path: str) -> list[str]:
    """Return the other files whose contents are read through this one's links and virtual data sets."""
    with _opened(file, path) as top:
        if top.driver == "fileobj":
            return []
        items = (item for _, own in members(top) for item in own.values())
        sets = (item for item in items if isinstance(item, h5py.Dataset))
        return sorted({name for item in sets for name in files_behind(item)} - {top.filename})


class _Group(Tree):
    def __init__(self, top: Any, path: str, items: dict[str, Any]) -> None:
        self._top = top  # a data set that was kept would hold its linked file open
        self._fields: dict[str, tuple[str, str | None]] = {}
        self._entries: dict[str, int] = {}
        self.columns = {}
        self.unreadable = {name: str(own) for name, own in items.items() if isinstance(own, BrokenLinkError)}
        for name, item in items.items():
            if not isinstance(item, h5py.Dataset) or not item.shape:
                continue
            for field in item.dtype.names or [None]:  # a table's columns are the fields of one data set
                column = _column(item.dtype[field] if field else item.dtype, item.shape[1:])
                if column:
                    key = f"{name}.{field}" if field else name
                    self._fields[key], self.columns[key] = (f"{path}/{name}", field), column
                    self._entries[key] = len(item)
        fields = Counter(field for _, field in self._fields.values())
        self.aliases = {
            field: key for key, (_, field) in self._fields.items() if field and fields[field] == 1
        }

    def entries(self, column: str) -> int:
        return self._entries[column]

    def read(self, column: str, start: int, stop: int) -> np.ndarray | Ragged:
        name, field = self._fields[column]
        values = (self._top[name].fields(field) if field else self._top[name])[start:stop]
        if self.columns[column].kind == "text":
            return np.char.decode(values.astype(bytes))
        if None in self.columns[column].shape:
            return Ragged(np.concatenate(values), [np.array([len(entry) for entry in values])])
        return values


def _column(dtype: np.dtype, shape: tuple[int, ...]) -> Column | None:
    if h5py.check_string_dtype(dtype):
        return None if shape else Column((), "text")
    varying = None if shape else h5py.check_vlen_dtype(dtype)
    stored = np.dtype(varying or dtype.base)
    return Column.of((None,) if varying else (*shape, *dtype.shape), stored) if stored.kind in KINDS else None
