"""Decode a source's files in chunks of bounded size, refusing whatever could be misread."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tune_sr.data.decoding.entry_range import EntryRange
from tune_sr.data.decoding.hit_lists import Dropped, HitLists
from tune_sr.data.decoding.labels import read_labels, text_codes
from tune_sr.data.layout import Layout, Shape
from tune_sr.data.readers import open_file
from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.data.selection.branches import select
from tune_sr.data.selection.request import Request, Selection
from tune_sr.data.selection.shapes import padded_length, regroups
from tune_sr.errors import InputError, listing

CHUNK_CELLS = 2**22
NO_NUMBER = -0x5EED_0000_0000_0001  # in place of a missing event number; no counter comes near it
_MOST_ENTRIES = 2**17  # in a chunk
_MOST_TEXTS = 10_000


@dataclass(frozen=True)
class Chunk:
    path: str
    selection: Selection
    values: np.ndarray  # (events, cells): float32; int64 for labels and texts; float64 for a column
    numbers: np.ndarray | None
    entries: np.ndarray | None = None  # each event's entry number in the file
    dropped: Dropped = field(default_factory=Dropped)


def is_empty(trees: dict[str, Tree], tree: str | None = None) -> bool:
    """Return whether a file has no events: in the named tree, or in any of its trees that have branches."""
    if tree is not None and tree.strip("/") in trees:
        return not _has_events(trees[tree.strip("/")])
    return any(one.columns for one in trees.values()) and not any(map(_has_events, trees.values()))


def _has_events(tree: Tree) -> bool:
    return any(map(tree.entries, tree.columns))


def as_event_numbers(values: np.ndarray | Ragged) -> np.ndarray:
    """Return the values as int64, with NO_NUMBER for those that are missing or not whole."""
    values = np.asarray(values).reshape(-1)
    if values.dtype.kind != "f":
        return values.astype(np.int64)
    is_whole = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
    return np.where(is_whole, np.where(is_whole, values, 0).astype(np.int64), NO_NUMBER)


def entry_ranges(
    request: Request, kept: np.ndarray | None = None, *, keep_empty_rows: bool = False
) -> Iterator[tuple[EntryRange, Selection]]:
    """Yield the source's entries in file order, skipping empty files. `kept` has a flag for each."""
    first: tuple[str, Layout] | None = None
    done, read_from = 0, set[str]()
    unfit: list[tuple[InputError, set[str]]] = []  # files that lack the branches, with their empty trees
    for path in request.source.files or []:
        with open_file(path, keep_empty_rows) as trees:
            if is_empty(trees, request.source.tree):
                continue
            try:
                selection = select(trees, request, path)
            except InputError as error:
                unfit.append((error, {name for name, one in trees.items() if not _has_events(one)}))
                if not unfit[-1][1]:
                    raise
                continue
            read_from.add(selection.tree)
            layout, tree = selection.layout, trees[selection.tree]
            entries = tree.entries(selection.branches[0])
            if not entries:
                continue
            first = first or (path, layout)
            if (layout, layout.texts) != (first[1], first[1].texts):
                raise InputError(f"{path} holds {layout}, but {first[0]} holds {first[1]}. They must agree.")
            flags = np.broadcast_to(True, entries) if kept is None else kept[done : done + entries]
            done += entries
            step = max(1, min(_MOST_ENTRIES, CHUNK_CELLS // layout.size))
            for start in range(0, len(flags), step):
                if flags[start : start + step].any():
                    yield EntryRange(tree, request, path, start, flags[start : start + step]), selection
    for refusal, empty_trees in unfit:
        if not empty_trees & read_from:
            raise refusal
    files = listing(request.source.files or [], 3)
    if first is None:
        raise InputError(f"{request.place}.files: no events in {files}.")
    if kept is not None and done != len(kept):
        raise InputError(
            f"{request.key}: {files} and the branches of data.cut differ in their numbers of events: "
            f"{done} and {len(kept)}. Name files that hold the same events."
        )


def decode(request: Request, kept: np.ndarray | None = None) -> Iterator[Chunk]:
    for entries, selection in entry_ranges(request, kept):
        values, dropped = read_values(entries, selection)
        numbers = as_event_numbers(entries.read(selection.event_branch)) if selection.event_branch else None
        yield Chunk(entries.path, selection, values, numbers, entries.indices, dropped)


def read_values(entries: EntryRange, selection: Selection) -> tuple[np.ndarray, Dropped]:
    layout, request = selection.layout, entries.request
    if request.role == "labels":
        return read_labels(entries, selection.branches), Dropped()
    if request.role == "column":
        return _column(entries, layout.names[0]), Dropped()
    if request.source.hits:
        return HitLists(entries).images(layout.shapes)
    parts = [_images(entries, *pair) for pair in zip(layout.names, layout.shapes, strict=True)]
    return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0], Dropped()


def distinct_texts(request: Request) -> set[str]:
    """Return the different texts in the request's branch. The set is empty for a branch of numbers."""
    found: set[str] = set()
    for entries, selection in entry_ranges(request):
        branch = selection.branches[0]
        if entries.tree.columns[branch].kind != "text":
            break
        found.update(np.unique(np.asarray(entries.read(branch))).tolist())
        if len(found) > _MOST_TEXTS:
            raise InputError(
                f"{entries.path}: branch {branch} has over {_MOST_TEXTS:,} texts. Check {request.key}."
            )
    return found


def one_value_each(entries: EntryRange, branch: str) -> np.ndarray:
    """Read a branch of single values, which Delphes and EDM4hep store as lists of one item."""
    data = entries.read(branch)
    if isinstance(data, Ragged) and (uneven := data.lengths[0] != 1).any():
        problem = f"is not one value for each event. Check {entries.request.key}."
        raise entries.refusal(branch, uneven.argmax(), problem)
    return (data.values if isinstance(data, Ragged) else data).reshape(-1)


def _column(entries: EntryRange, branch: str) -> np.ndarray:
    values = one_value_each(entries, branch)[:, None]
    if values.dtype.kind == "U":
        return text_codes(values, entries.request.texts)
    exact = values.astype(np.float64)
    if values.dtype.kind in "iu" and np.abs(exact).max() >= 2**53:
        raise entries.refusal(branch, np.abs(exact).argmax(), "is too large a whole number to compute with.")
    return exact


def _images(entries: EntryRange, branch: str, shape: Shape) -> np.ndarray:
    data, request = entries.read(branch, entries.request.source.fill), entries.request
    if not isinstance(data, Ragged):
        return entries.finite(branch, data)
    if entries.tree.columns[branch].shape[0] is None and padded_length(request.source, branch):
        return entries.finite(branch, _padded(entries, branch, data, shape))
    advice = f"Mend that event, or correct {request.key}.shape."
    if request.role == "features":
        advice += f" To pad or cut lists of varying length, set {request.key}.length."
    if request.role == "conditions":
        advice = f"Each branch of {request.key} needs the same length in all events."
    stored = tuple(int(lengths[0]) if len(lengths) else 0 for lengths in data.lengths)
    if not regroups(stored, shape):
        raise entries.refusal(branch, 0, f"has the shape {list(stored)}, not {list(shape)}. {advice}")
    _check_lengths(entries, branch, data, stored, advice)
    return entries.finite(branch, data.values)


def _check_lengths(
    entries: EntryRange, branch: str, data: Ragged, shape: tuple[int | None, ...], advice: str
) -> None:
    owner = np.arange(len(entries))  # the event of each list at the current depth
    for lengths, expected in zip(data.lengths, shape, strict=True):
        wrong = lengths != (lengths if expected is None else expected)
        if wrong.any():
            problem = f"has a list of {lengths[wrong][0]} values where {expected} are needed. {advice}"
            raise entries.refusal(branch, owner[wrong.argmax()], problem)
        if lengths is not data.lengths[-1]:
            owner = np.repeat(owner, lengths)


def _padded(entries: EntryRange, branch: str, data: Ragged, shape: Shape) -> np.ndarray:
    """Truncate or pad each event's list to the length that `shape` gives."""
    _check_lengths(entries, branch, data, (None, *shape[1:]), "Only the outermost list is padded.")
    counts = data.lengths[0]
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    padded = np.full((len(entries), *shape), entries.request.source.fill)
    padded[np.arange(shape[0]) < counts[:, None]] = data.values.reshape(-1, *shape[1:])[places < shape[0]]
    return padded
