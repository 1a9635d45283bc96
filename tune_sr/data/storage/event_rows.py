"""Cache tables in which each event has some rows. Each event is compressed by itself, and read by itself.

Tables are stored column by column, which compresses better. The file is read and not mapped,
so a process's memory does not grow with it.
"""

import json
import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tune_sr.data.storage.cache import META, held
from tune_sr.data.storage.cache_folder import cache_root

_CODEC = pa.Codec("lz4_raw")
_BYTES, _INDEX = "bytes", "index"


class EventRows(NamedTuple):
    """Tables of (rows, columns), whose rows are ordered by event."""

    tables: list[np.ndarray]
    counts: np.ndarray  # the number of rows that each event has in every table

    def by_event(self) -> list[list[np.ndarray]]:
        """Return each event's part of each table."""
        parts = (np.split(table, self.counts.cumsum()[:-1]) for table in self.tables)
        return [list(own) for own in zip(*parts, strict=True)]

    @classmethod
    def of_events(cls, events: list[list[np.ndarray]]) -> "EventRows":
        tables = [np.ascontiguousarray(np.concatenate(parts)) for parts in zip(*events, strict=True)]
        return cls(tables, np.array([len(own[0]) for own in events], np.int64))


class CachedRows:
    """A cache entry. If it is missing, it is made from the pieces that `compute` yields."""

    def __init__(self, key: str, compute: Callable[[], Iterable[EventRows]]) -> None:
        self._hold, folder = held(key, lambda new: _write(new, compute())), cache_root() / key
        self._columns = json.loads((folder / META).read_text())["columns"]
        self._index = np.fromfile(folder / _INDEX, np.int64).reshape(-1, 3)
        self._row_bytes = sum(np.dtype(kind).itemsize * width for kind, width in self._columns)
        self._file = os.open(folder / _BYTES, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self.bytes = os.fstat(self._file).st_size

    def __getitem__(self, event: int) -> list[np.ndarray]:
        """Return an event's part of each table."""
        start, length, rows = self._index[event].tolist()
        content = _CODEC.decompress(os.pread(self._file, length, start), rows * self._row_bytes, asbytes=True)
        parts, offset = [], 0
        for kind, width in self._columns:
            parts.append(np.frombuffer(content, kind, rows * width, offset).reshape(width, rows).T)
            offset += parts[-1].nbytes
        return parts


def _write(folder: Path, pieces: Iterable[EventRows]) -> None:
    index = []  # Each event has its start and its length in the file, and its number of rows.
    with (folder / _BYTES).open("wb") as file:
        for piece in pieces:
            for parts in piece.by_event():
                packed = _CODEC.compress(b"".join(part.tobytes("F") for part in parts), asbytes=True)
                index.append((file.tell(), len(packed), len(parts[0])))
                file.write(packed)
    (folder / _INDEX).write_bytes(np.array(index, np.int64).tobytes())
    sizes = {name: (folder / name).stat().st_size for name in (_BYTES, _INDEX)}
    meta = {
        "columns": [(table.dtype.str, table.shape[1]) for table in piece.tables],
        "arrays": {name: ("|u1", size) for name, size in sizes.items()},
    }
    (folder / META).write_text(json.dumps(meta))
