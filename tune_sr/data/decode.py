"""Decode a source's files in chunks of bounded size, refusing whatever could be misread."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tune_sr.data.layout import Layout, Shape
from tune_sr.data.readers import open_file, reading
from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.data.select import Request, Selection, regroups, select
from tune_sr.errors import InputError
from tune_sr.spec.data import Bins, Hits

CHUNK_CELLS = 2**22


@dataclass(frozen=True)
class Chunk:
    path: str
    selection: Selection
    values: np.ndarray  # (events, cells): float32, or int64 for labels
    numbers: np.ndarray | None


def is_empty(trees: dict[str, Tree]) -> bool:
    """Whether a file has branches, but no events."""
    entries = [tree.entries(name) for tree in trees.values() for name in tree.columns]
    return bool(entries) and not any(entries)


def decode(request: Request) -> Iterator[Chunk]:
    """All the events in file order. A file without events is passed over."""
    first: tuple[str, Layout] | None = None
    for path in request.source.files or []:
        with open_file(path) as trees:
            if is_empty(trees):
                continue
            selection = select(trees, request, path)
            layout, tree = selection.layout, trees[selection.tree]
            first = first or (path, layout)
            if layout != first[1]:
                raise InputError(f"{path} holds {layout}, but {first[0]} holds {first[1]}. They must agree.")
            entries, step = tree.entries(layout.names[0]), max(1, CHUNK_CELLS // layout.size)
            for start in range(0, entries, step):
                yield _Span(tree, request, path, start, min(start + step, entries)).chunk(selection)
    if first is None:
        raise InputError(f"{request.key}.files: no events in {', '.join(request.source.files or [])}.")


@dataclass(frozen=True)
class _Span:
    """A range of one tree's entries."""

    tree: Tree
    request: Request
    path: str
    start: int
    stop: int

    def chunk(self, selection: Selection) -> Chunk:
        layout = selection.layout
        if self.request.role == "labels":
            values = self._labels(layout.names[0])
        elif hits := self.request.source.hits:
            values = self._hit_images(hits, layout.shapes[0])
        else:
            parts = [self._images(*pair) for pair in zip(layout.names, layout.shapes, strict=True)]
            values = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        numbers = np.asarray(self._read(selection.event_branch), np.int64) if selection.event_branch else None
        return Chunk(self.path, selection, values, numbers)

    def _read(self, branch: str) -> np.ndarray | Ragged:
        with reading(f"{self.path}: branch {branch}, entries {self.start} to {self.stop - 1}"):
            return self.tree.read(branch, self.start, self.stop)

    def _refuse(self, branch: str, entry: int | np.integer, problem: str) -> InputError:
        return InputError(f"{self.path}: branch {branch}, entry {self.start + entry}: {problem}")

    def _finite(self, branch: str, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(values, np.float32).reshape(self.stop - self.start, -1)
        if not (finite := np.isfinite(values).all(axis=1)).all():
            problem = "holds NaN or infinity (as float32). Mend or remove that event."
            raise self._refuse(branch, finite.argmin(), problem)
        return values

    def _labels(self, branch: str) -> np.ndarray:
        values = np.asarray(self._read(branch)).reshape(-1)
        with np.errstate(invalid="ignore"):
            labels = values.astype(np.int64)
        if (wrong := labels != values).any():
            problem = f"{values[wrong][0]} is not a whole number. Check {self.request.key}.branch."
            raise self._refuse(branch, wrong.argmax(), problem)
        return labels[:, None]

    def _images(self, branch: str, shape: Shape) -> np.ndarray:
        data = self._read(branch)
        if not isinstance(data, Ragged):
            return self._finite(branch, data)
        owner = np.arange(self.stop - self.start)  # the entry of each list at the current depth
        advice = f"Mend that event, or correct {self.request.key}.shape."
        stored = tuple(int(lengths[0]) if len(lengths) else 0 for lengths in data.lengths)
        if not regroups(stored, shape):
            problem = f"has the shape {list(stored)}, not {list(shape)}. {advice}"
            raise self._refuse(branch, 0, problem)
        for lengths, expected in zip(data.lengths, stored, strict=True):
            if (wrong := lengths != expected).any():
                problem = f"has a list of {lengths[wrong][0]} values where {expected} are needed. {advice}"
                raise self._refuse(branch, owner[wrong.argmax()], problem)
            owner = np.repeat(owner, expected) if lengths is not data.lengths[-1] else owner
        return self._finite(branch, data.values)

    def _hit_list(self, branch: str) -> Ragged:
        data = self._read(branch)
        return data if isinstance(data, Ragged) else Ragged(data.ravel(), [np.full(len(data), data.shape[1])])

    def _hit_images(self, hits: Hits, shape: Shape) -> np.ndarray:
        energies, size = self._hit_list(hits.value), math.prod(shape)
        owner = np.repeat(np.arange(self.stop - self.start), energies.lengths[0])
        branches = hits.indices or hits.coordinates or []
        cell, inside = np.zeros(len(owner), np.int64), np.ones(len(owner), bool)
        lengths = shape if len(branches) > 1 else (size,)  # a lone branch holds flat indices
        for axis, (branch, bins) in enumerate(zip(branches, lengths, strict=True)):
            column = self._hit_list(branch)
            if (uneven := column.lengths[0] != energies.lengths[0]).any():
                raise self._refuse(
                    branch, uneven.argmax(), f"differs in length from {hits.value}. Mend that event."
                )
            place = column.values.astype(np.float64)
            if (wrong := ~np.isfinite(place) | (bool(hits.indices) & (place != np.floor(place)))).any():
                problem = f"{place[wrong][0]} is not a valid {'index' if hits.indices else 'position'}."
                raise self._refuse(branch, owner[wrong.argmax()], f"{problem} Check {self.request.key}.hits.")
            index = _bin(place, hits.edges[axis]) if hits.edges else place
            outside = (index < 0) | (index >= bins)
            if outside.any() and hits.outside == "refuse":
                problem = (
                    f"a hit at {place[outside][0]:g} lies outside the {bins} cells of its axis. "
                    f"Correct the shape or the edges, or set {self.request.key}.hits.outside: drop."
                )
                raise self._refuse(branch, owner[outside.argmax()], problem)
            inside &= ~outside
            cell = cell * bins + np.where(outside, 0, index).astype(np.int64)
        events = self.stop - self.start
        summed = np.bincount((owner * size + cell)[inside], energies.values[inside], minlength=events * size)
        return self._finite(hits.value, summed)


def _bin(positions: np.ndarray, axis: list[float] | Bins) -> np.ndarray:
    """Each bin holds its lower edge, and the last one holds its upper edge too."""
    edges = np.linspace(axis.low, axis.high, axis.bins + 1) if isinstance(axis, Bins) else np.array(axis)
    return np.searchsorted(edges, positions, side="right") - 1 - (positions == edges[-1])
