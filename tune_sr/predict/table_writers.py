"""Write columns with one row for each event, chunk by chunk, as ROOT, HDF5 or Parquet."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, BinaryIO

import awkward as ak
import numpy as np
import uproot

from tune_sr.data.readers.base import Ragged
from tune_sr.errors import require

Columns = dict[str, np.ndarray | Ragged]  # numbers of any fixed shape, texts, or one list for each event
Append = Callable[[Columns], None]  # every call has the same names and types
Writer = Callable[[BinaryIO, str], AbstractContextManager[Append]]  # takes the file and the tree's name

HDF5_ENDINGS = (".h5", ".hdf5")
_HDF5_CHUNK_VALUES = 2**16


@contextmanager
def _root(handle: BinaryIO, tree_name: str) -> Iterator[Append]:
    """Write a TTree."""
    tree = None

    def append(columns: Columns) -> None:
        nonlocal tree
        branches = {name: _branch(values) for name, values in columns.items()}
        if tree is None:
            tree = file.mktree(tree_name, {name: _branch_type(values) for name, values in branches.items()})
        tree.extend(branches)

    with uproot.recreate(handle) as file:
        yield append


def _branch(values: np.ndarray | Ragged) -> Any:
    if isinstance(values, Ragged):
        return ak.unflatten(values.values, values.lengths[0])
    return ak.Array(values.tolist()) if values.dtype.kind == "U" else values


def _branch_type(values: Any) -> Any:
    return values.type.content if isinstance(values, ak.Array) else np.dtype((values.dtype, values.shape[1:]))


@contextmanager
def _hdf5(handle: BinaryIO, _: str) -> Iterator[Append]:
    """Write a data set for each column, at the top of the file."""
    h5py = require("h5py", "hdf5", "Writing HDF5")

    def append(columns: Columns) -> None:
        for name, values in columns.items():
            rows = _hdf5_rows(values, h5py)
            shape = rows.shape[1:]
            if name not in file:
                chunks = (max(1, _HDF5_CHUNK_VALUES // rows[:1].size), *shape)
                file.create_dataset(
                    name, (0, *shape), rows.dtype, maxshape=(None, *shape), chunks=chunks, compression=1
                )
            start = len(file[name])
            file[name].resize(start + len(rows), axis=0)
            # An assignment would take lists of equal length for a further axis.
            file[name].write_direct(np.ascontiguousarray(rows), dest_sel=np.s_[start:])

    with h5py.File(handle, "w") as file:
        yield append


def _hdf5_rows(values: np.ndarray | Ragged, h5py: Any) -> np.ndarray:
    if isinstance(values, Ragged):
        lists = np.split(values.values, np.cumsum(values.lengths[0])[:-1])
        return np.fromiter(lists, h5py.vlen_dtype(values.values.dtype), len(lists))
    return values.astype(h5py.string_dtype()) if values.dtype.kind == "U" else values


@contextmanager
def _parquet(handle: BinaryIO, _: str) -> Iterator[Append]:
    """Write a row group for each chunk. An array becomes nested lists of fixed size."""
    import pyarrow as pa
    from pyarrow import parquet

    writer = None

    def column(values: np.ndarray | Ragged) -> Any:
        if isinstance(values, Ragged):
            return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(values.lengths[0])), values.values)
        array = pa.array(values.ravel())
        for length in reversed(values.shape[1:]):
            array = pa.FixedSizeListArray.from_arrays(array, length)
        return array

    def append(columns: Columns) -> None:
        nonlocal writer
        table = pa.table({name: column(values) for name, values in columns.items()})
        writer = writer or stack.enter_context(parquet.ParquetWriter(handle, table.schema))
        writer.write_table(table)

    with ExitStack() as stack:
        yield append


WRITERS: dict[str, Writer] = {".root": _root, **dict.fromkeys(HDF5_ENDINGS, _hdf5), ".parquet": _parquet}
