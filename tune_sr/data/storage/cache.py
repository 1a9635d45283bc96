"""Cache decoded events as memory-mapped arrays, which are sparse where that is smaller.

An entry is built under a lock in a temporary folder, which is renamed once it is complete.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tune_sr.data.decoding.chunks import Chunk, decode
from tune_sr.data.decoding.hit_lists import Dropped
from tune_sr.data.layout import Layout
from tune_sr.data.readers import linked_files
from tune_sr.data.selection.request import Request, Selection
from tune_sr.data.splitting.hashes import event_hashes
from tune_sr.data.storage.cache_folder import Hold, adding_to_cache, cache_root
from tune_sr.errors import InputError, listing
from tune_sr.support import remote
from tune_sr.support.locks import exclusively

_FORMAT = 4
META = "meta.json"


class Hits(NamedTuple):
    """The nonzero cells of some events, in order. `event` counts within those events."""

    event: np.ndarray
    cell: np.ndarray
    value: np.ndarray

    @classmethod
    def of(cls, dense: np.ndarray) -> "Hits":
        flat = np.flatnonzero(dense != 0)
        return cls(*np.divmod(flat, dense.shape[1]), dense.reshape(-1)[flat])

    def hashes(self, events: int) -> np.ndarray:
        return event_hashes(np.bincount(self.event, minlength=events), self.cell, self.value)


def runs(offsets: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate range(offsets[i], offsets[i + 1]) for each index i. Return that and the ranges' lengths."""
    starts = offsets[indices]
    counts = offsets[indices + 1] - starts
    shifts = np.repeat(starts - np.cumsum(counts) + counts, counts)
    return shifts + np.arange(len(shifts)), counts


class Cached:
    """A cache entry: the inputs, the targets or a single column of a set of events."""

    def __init__(self, key: str, root: Path | None = None, hold: Hold | None = None) -> None:
        self.key, self.folder = key, (root or cache_root()) / key
        self._hold = hold or Hold(self.folder, self.folder.parent)
        meta = json.loads((self.folder / META).read_text())
        self.layout = Layout.from_json(meta["layout"])
        self.trees: list[str] = meta["trees"]  # the tree that each of `files` was read from
        self.tree = self.trees[0]
        self.digest: str = meta["digest"]
        self.files: list[tuple[str, int]] = [(path, events) for path, events in meta["files"]]
        self.event_branch: str | None = meta["event_branch"]
        self.event_branches: list[str] = meta["event_branches"]  # from the file that has the most of them
        self.passed_over: list[str] = meta["passed_over"]
        self.dropped = Dropped(*meta["dropped"])
        self._arrays = {
            name: np.asarray(np.memmap(self.folder / name, kind, "r")) if size else np.zeros(0, kind)
            for name, (kind, size) in meta["arrays"].items()
        }
        self.totals, self.hashes = self._arrays["totals"], self._arrays["hashes"]
        self.numbers = self._arrays["numbers"] if self.event_branch else None

    def __len__(self) -> int:
        return len(self.totals)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cached, (self.key, self.folder.parent)  # a DataLoader's workers map the files themselves

    @property
    def column(self) -> np.ndarray:
        """Return all values of a cache entry that has one exact value for each event."""
        return self._arrays["dense"]

    def dense(self, indices: np.ndarray) -> np.ndarray:
        """Return these events as a new array of (events, cells)."""
        if "dense" in self._arrays:
            return self._arrays["dense"].reshape(len(self), -1)[indices]
        hits, size = self.hits(indices), self.layout.size
        images = np.zeros(len(indices) * size, np.float32)
        images[hits.event * size + hits.cell] = hits.value
        return images.reshape(len(indices), size)

    def hits(self, indices: np.ndarray) -> Hits:
        if "dense" in self._arrays:
            return Hits.of(self.dense(indices))
        at, counts = runs(self._arrays["offsets"], indices)
        events = np.repeat(np.arange(len(indices)), counts)
        return Hits(events, self._arrays["cells"][at].astype(np.int64), self._arrays["values"][at])

    def locate(self, index: int) -> str:
        """Name the file and the entry that an event came from, for messages."""
        before = 0
        for path, events in self.files:
            if index < before + events:
                entry = self._arrays["entries"][index] if "entries" in self._arrays else index - before
                return f"{path}, entry {entry}"
            before += events
        raise IndexError(index)


def cached(request: Request, kept: Cached | None = None) -> Cached:
    """Return the source's events, and decode them unless they are in the cache.

    `kept` has a flag for each event that passes the cut.
    """
    return cached_together([(request, kept)])


def cached_together(pieces: Sequence[tuple[Request, Cached | None]]) -> Cached:
    """Return the events of several sources of one layout, each less those that fail its cut, as one entry."""
    described = [
        (
            request.source.model_dump(mode="json"),
            (request.role, request.texts, request.lenient, request.reserved, request.centre_steps),
            [remote.stamp(own) for path in request.source.files or [] for own in (path, *linked_files(path))],
            None if kept is None else kept.digest,
        )
        for request, kept in pieces
    ]
    return ensure(_key(_FORMAT, described), lambda folder: _write(folder, _decoded(pieces)))


def _decoded(pieces: Sequence[tuple[Request, Cached | None]]) -> Iterator[Chunk]:
    """Yield the chunks of one source after another, and refuse a source whose layout is not the first's."""
    first = None
    for request, kept in pieces:
        for chunk in decode(request, None if kept is None else kept.column):
            layout = chunk.selection.layout
            first = first or layout
            if layout != first:
                differing = sorted(set(first.names) ^ set(layout.names))
                raise InputError(
                    f"{request.place} holds {layout}, but {pieces[0][0].place} holds {first}. They must agree"
                    + (f": name {listing(differing, 5)} in the inputs' 'exclude'." if differing else ".")
                )
            yield chunk


def cached_column(
    name: str,
    sources: Iterable[Cached | None],
    compute: Callable[[], Iterable[np.ndarray]],
    layout: Layout | None = None,
) -> Cached:
    """Cache each event's exact values, which `compute` yields in pieces. `name` and `sources` are the key."""
    selection = Selection("", layout or Layout((name,), ((),)))

    def fill(folder: Path) -> None:
        _write(
            folder,
            (
                Chunk("", selection, values.reshape(len(values), selection.layout.size), None)
                for values in compute()
            ),
        )

    return ensure(_key(_FORMAT, name, [source.key for source in sources if source is not None]), fill)


def cached_chunks(key: Sequence[Any], chunks: Callable[[], Iterable[Chunk]]) -> Cached:
    """Cache events that are computed from others. `key` must hold all that they depend on."""
    return ensure(_key(*key), lambda folder: _write(folder, chunks()))


def block_sums(fine: Hits, parent: np.ndarray, events: int, cells: int) -> np.ndarray:
    return np.bincount(fine.event * cells + parent[fine.cell], fine.value, events * cells).reshape(-1, cells)


def ensure(key: str, fill: Callable[[Path], None]) -> Cached:
    """Return the events of this key, which `fill` writes into a folder if they are missing."""
    return Cached(key, hold=held(key, fill))


def held(key: str, fill: Callable[[Path], None]) -> Hold:
    """Hold the entry of this key. If it is missing, one process makes it with `fill` while others wait."""
    hold = Hold(cache_root() / key, cache_root())
    if not is_whole(key):
        with adding_to_cache() as root, exclusively(root / key):
            if not is_whole(key):
                _make(root / key, fill)
    return hold


def _make(entry: Path, fill: Callable[[Path], None]) -> None:
    for leftover in (entry, *entry.parent.glob(f"{entry.name}.*partial")):
        shutil.rmtree(leftover, ignore_errors=True)
    partial = entry.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    partial.mkdir()
    try:
        fill(partial)
        for path in partial.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def is_whole(key: str) -> bool:
    folder = cache_root() / key
    try:
        arrays = json.loads((folder / META).read_text())["arrays"]
        return all((folder / name).stat().st_size == size for name, (_, size) in arrays.items())
    except (OSError, ValueError):
        return False


def _key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def _write(folder: Path, chunks: Iterable[Chunk]) -> None:
    """Write the chunks' arrays and their metadata. The digest does not depend on format, chunks or paths."""
    hashes = [hashlib.sha256() for _ in range(3)]
    files: list[list[Any]] = []  # the path, the tree and the events of each
    event_branches: tuple[str, ...] = ()
    passed_over: dict[str, None] = {}
    kinds: dict[str, str] = {}
    streams: dict[str, Any] = {}
    stored, numbered, sparse, dropped = 0, True, None, Dropped()
    with ExitStack() as stack:

        def append(name: str, array: np.ndarray) -> None:
            if name not in streams:
                streams[name], kinds[name] = stack.enter_context((folder / name).open("wb")), array.dtype.str
            streams[name].write(array.tobytes())

        for chunk in chunks:
            values, hits = chunk.values, Hits.of(chunk.values)
            counts = np.bincount(hits.event, minlength=len(values))
            cells = hits.cell.astype(np.uint16 if values.shape[1] <= 2**16 else np.uint32)
            for digest, part in zip(hashes, (counts, cells, hits.value), strict=True):
                digest.update(part.tobytes())
            if sparse is None:
                # Dense rows are quicker to read, so the sparse form must at least halve the size.
                sparse = values.dtype == np.float32 and 2 * (cells.nbytes + hits.value.nbytes) < values.nbytes
                append("offsets", np.zeros(1, np.int64))
            if sparse:
                append("offsets", stored + np.cumsum(counts))
                append("cells", cells)
                append("values", hits.value)
                stored += len(cells)
            else:
                append("dense", values)
            append("totals", np.bincount(hits.event, hits.value, len(values)).astype(np.float64))
            append("hashes", event_hashes(counts, hits.cell, hits.value))
            numbered &= chunk.numbers is not None
            if chunk.numbers is not None:
                append("numbers", chunk.numbers)
            if chunk.entries is not None:
                append("entries", chunk.entries)
            dropped += chunk.dropped
            if not files or files[-1][:2] != [chunk.path, chunk.selection.tree]:
                files.append([chunk.path, chunk.selection.tree, 0])
                event_branches = max(event_branches, chunk.selection.event_branches, key=len)
                passed_over |= dict.fromkeys(chunk.selection.passed_over)
            files[-1][2] += len(values)
    selection = chunk.selection
    meta = {
        "layout": asdict(selection.layout),
        "trees": [tree for _, tree, _ in files],
        "event_branches": event_branches,
        "passed_over": list(passed_over),
        "event_branch": selection.event_branch if numbered else None,
        "dropped": [dropped.outside, dropped.total],
        "files": [(path, events) for path, _, events in files],
        "digest": _key(
            selection.layout.shapes, [digest.hexdigest() for digest in hashes], *selection.layout.texts
        ),
        "arrays": {name: (kind, (folder / name).stat().st_size) for name, kind in kinds.items()},
    }
    (folder / META).write_text(json.dumps(meta))
