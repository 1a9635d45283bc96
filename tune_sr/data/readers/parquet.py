"""Read Parquet files."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import awkward as ak
import pyarrow as pa
from pyarrow import parquet

from tune_sr.data.readers.base import refuse_repeated
from tune_sr.data.readers.nested import Fields, NestedTree, leaves, with_nulls

_ROWS = 1024  # in a batch; one may hold whole images


class _Stream:
    """A cursor that serves ranges of rows from batches of any size. Going backwards reopens the file."""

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


def _plain(kind: Any) -> Any:
    """Return the Arrow type as which Awkward can read this one, such as a category's values or a tensor's."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type)
    if types.is_dictionary(kind):
        return _plain(kind.value_type)
    if types.is_fixed_size_list(kind):
        return pa.list_(_plain(kind.value_type), kind.list_size)
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(_plain(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, _plain(field.type)) for field in kind])
    if types.is_decimal(kind) or types.is_null(kind):
        return pa.float64()
    if types.is_string_view(kind):
        return pa.large_string()
    return pa.float32() if types.is_float16(kind) else kind


def _awkward(values: Any) -> Any:
    """Convert an Arrow array. A tensor column gets the axes of its tensors."""
    kind = values.type
    array = ak.from_arrow(values.cast(_plain(kind)))
    if not isinstance(kind, pa.FixedShapeTensorType):
        return array
    if kind.permutation and kind.permutation != sorted(kind.permutation):
        raise ValueError("its tensors are stored with their axes permuted")
    present = ak.to_numpy(~ak.is_none(array))
    layout = ak.flatten(array, axis=1).layout
    for size in reversed(kind.shape):
        layout = ak.contents.RegularArray(layout, size)
    return with_nulls(ak.Array(layout), ~present)


def _names(fields: Iterable[Any]) -> Iterator[str]:
    """Yield the name of each column, with those of records as `record.field`."""
    for field in fields:
        kind = _plain(field.type)
        while pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
            kind = kind.value_type
        if pa.types.is_struct(kind):
            yield from (f"{field.name}.{name}" for name in _names(kind))
        else:
            yield field.name


class ParquetTree(NestedTree):
    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        self._streams: dict[str, _Stream] = {}
        self._fields: dict[str, Fields] = {}
        self.columns, unreadable = {}, {}
        schema = self._file.schema_arrow
        refuse_repeated(schema.names, path)
        refuse_repeated(_names(schema), path)
        for top in schema:
            try:
                found = list(leaves(_awkward(pa.nulls(0, top.type)).type.content, (top.name,)))
            except Exception as error:  # a type that Awkward lacks keeps no other column from being read
                unreadable[top.name] = f"cannot be read ({error}). Save it as numbers or lists of numbers."
                continue
            for fields, column in found:
                self._fields[".".join(fields)], self.columns[".".join(fields)] = fields, column
        self.unreadable = unreadable

    def entries(self, column: str) -> int:
        return self._file.metadata.num_rows

    def array(self, column: str, start: int, stop: int) -> Any:
        top, *inner = self._fields[column]
        rows = _ROWS if self.columns[column].shape else 64 * _ROWS
        stream = self._streams.setdefault(top, _Stream(lambda: self._file.iter_batches(rows, columns=[top])))
        array = _awkward(stream.rows(start, stop).column(top).combine_chunks())
        for name in inner:
            array = array[name]
        return array
