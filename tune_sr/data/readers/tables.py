"""Parquet files, and the batches in which Arrow streams any table."""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import awkward as ak
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.data.readers.nested import as_values, leaves

_ROWS = 1024  # in a batch; one may hold whole images


class Stream:
    """Ranges of rows, in rising order, from batches of any size."""

    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        self._open = batches
        self._batches: Iterator[Any] | None = None
        self._held: list[Any] = []
        self._first = self._end = 0

    def rows(self, start: int, stop: int) -> Any:
        if self._batches is None or start < self._first:
            self._batches, self._held, self._first, self._end = self._open(), [], 0, 0
        while self._end < stop:
            self._held.append(next(self._batches))
            self._end += len(self._held[-1])
        table = pa.Table.from_batches(self._held).slice(start - self._first)
        self._held, self._first = table.to_batches(), start
        return table.slice(0, stop - start)


def _awkward(table: Any) -> Any:
    """A categorical column stands for its values."""
    plain = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in table.schema.types]
    return ak.from_arrow(table.cast(pa.schema(zip(table.column_names, plain, strict=True))))


class _Parquet(Tree):
    def __init__(self, file: BinaryIO) -> None:
        self._file = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        self._streams: dict[str, Stream] = {}
        self._fields, self.columns = {}, {}
        empty = self._file.schema_arrow.empty_table()
        for top in empty.column_names:
            try:
                found = list(leaves(_awkward(empty.select([top])).type.content))
            except Exception:  # a type that Awkward lacks keeps no other column from being read
                continue
            for fields, column in found:
                self._fields[".".join(fields)], self.columns[".".join(fields)] = fields, column

    def entries(self, column: str) -> int:
        return self._file.metadata.num_rows

    def read(self, column: str, start: int, stop: int) -> np.ndarray | Ragged:
        fields = self._fields[column]
        rows = _ROWS if self.columns[column].shape else 64 * _ROWS
        stream = self._streams.setdefault(
            fields[0], Stream(lambda: self._file.iter_batches(rows, columns=fields[:1]))
        )
        array = _awkward(stream.rows(start, stop).select(fields[:1]))
        for name in fields:
            array = array[name]
        return as_values(array, self.columns[column])


def open_parquet(file: BinaryIO) -> dict[str, Tree]:
    return {"": _Parquet(file)}
