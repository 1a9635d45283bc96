"""Read columns as Awkward arrays, for the formats that store lists and records."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import reduce
from typing import Any

import awkward as ak
import numpy as np

from tune_sr.data.readers.base import KINDS, Column, Ragged, Tree

Fields = tuple[str, ...]  # the path of field names through nested records


def leaves(
    kind: Any, fields: Fields = (), shape: tuple[int | None, ...] = ()
) -> Iterator[tuple[Fields, Column]]:
    """Yield the columns of an Awkward type that hold numbers, or one text for each event."""
    if kind.parameter("__array__") in ("string", "bytestring"):
        if not shape:
            yield fields, Column((), "text")
    elif isinstance(kind, ak.types.OptionType):
        yield from leaves(kind.content, fields, shape)
    elif isinstance(kind, ak.types.RegularType | ak.types.ListType):
        yield from leaves(kind.content, fields, (*shape, getattr(kind, "size", None)))
    elif isinstance(kind, ak.types.RecordType):
        for name, content in zip(kind.fields or [], kind.contents, strict=False):
            yield from leaves(content, (*fields, name), shape)
    elif isinstance(kind, ak.types.NumpyType) and np.dtype(kind.primitive).kind in KINDS:
        yield fields, Column.of(shape, np.dtype(kind.primitive))


class NestedTree(Tree):
    """A tree whose columns are read as Awkward arrays, which may hold nulls at any depth."""

    @abstractmethod
    def array(self, column: str, start: int, stop: int) -> Any:
        """Return these entries as an Awkward array."""

    def read(self, column: str, start: int, stop: int) -> np.ndarray | Ragged:
        return self.read_filled(column, start, stop, np.nan)

    def read_filled(self, column: str, start: int, stop: int, fill: float) -> np.ndarray | Ragged:
        described = self.columns[column]
        if start < stop:
            return _as_values(self.array(column, start, stop), described, fill)
        if None in described.shape:
            return Ragged(np.zeros(0), [np.zeros(0, np.int64) for _ in described.shape])
        return np.zeros(
            [0, *(length or 0 for length in described.shape)], str if described.kind == "text" else float
        )


def _as_values(array: Any, column: Column, fill: float) -> np.ndarray | Ragged:
    """Convert to NumPy. A null item of a list becomes `fill`.

    A null event becomes an empty text, an empty list if its length varies, and NaN otherwise.
    """
    if column.kind == "text":
        texts = [text.decode() if isinstance(text, bytes) else text or "" for text in array.tolist()]
        return np.array(texts, str)
    is_null_event, lengths = _nulls(array), []
    for depth, size in enumerate(column.shape):
        is_null = _nulls(array)
        counts = ak.to_numpy(ak.fill_none(ak.num(array, axis=1), 0))
        array = ak.flatten(array, axis=1)
        if is_null.any():  # a null list inside an event stands for as many nulls as its neighbours have items
            counts = np.where(is_null, size or (counts.max() if depth else 0), counts)
            array = with_nulls(array, is_null.repeat(counts))
        lengths.append(counts)
    values = ak.to_numpy(array)
    if np.ma.is_masked(values):
        numbers = values.filled(0)
        if numbers.dtype.kind in "iu" and np.abs(numbers.astype(float)).max() > 2**53:
            raise OverflowError("it has nulls beside whole numbers over 2**53. Give the nulls a value")
        values = np.where(values.mask, fill, numbers.astype(np.float64))
        values[reduce(np.repeat, lengths, is_null_event)] = np.nan  # all values of the null events
    values = np.asarray(values)
    if None in column.shape:
        return Ragged(values, lengths)
    return values.reshape(len(is_null_event), *column.shape)


def _nulls(array: Any) -> np.ndarray:
    return ak.to_numpy(ak.is_none(array)) if array.layout.is_option else np.zeros(len(array), bool)


def with_nulls(array: Any, is_null: np.ndarray) -> Any:
    """Return a longer array, which has nulls at these places and the items of `array` at the others."""
    places = ak.index.Index64(np.where(is_null, -1, np.cumsum(~is_null) - 1))
    return ak.Array(ak.contents.IndexedOptionArray.simplified(places, array.layout))
