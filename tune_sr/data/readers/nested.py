"""Columns as Awkward Array describes them, for the formats that store lists and records."""

from collections.abc import Iterator
from typing import Any

import awkward as ak
import numpy as np

from tune_sr.data.readers.base import KINDS, Column, Ragged

Fields = tuple[str, ...]  # the way into nested records


def leaves(
    kind: Any, fields: Fields = (), shape: tuple[int | None, ...] = ()
) -> Iterator[tuple[Fields, Column]]:
    """Those of an Awkward type that can be read."""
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
        yield fields, Column(shape, KINDS[np.dtype(kind.primitive).kind])


def as_values(array: Any, column: Column) -> np.ndarray | Ragged:
    """A missing number becomes NaN, a missing text or list an empty one."""
    if column.kind == "text":
        return np.array(ak.fill_none(array, "").tolist(), str)
    lengths = []
    for _ in column.shape:
        lengths.append(ak.to_numpy(ak.fill_none(ak.num(array, axis=1), 0)))
        array = ak.flatten(array, axis=1)
    values = ak.to_numpy(array)
    values = values.astype(float).filled(np.nan) if np.ma.is_masked(values) else np.asarray(values)
    return Ragged(values, lengths) if None in column.shape else values.reshape(-1, *column.shape)
