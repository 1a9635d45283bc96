"""Evaluate cuts and weights on the branches of a set of files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tune_sr.data.decoding.chunks import distinct_texts, entry_ranges
from tune_sr.data.readers.base import Column, Tree
from tune_sr.data.selection.expressions import Expression
from tune_sr.data.selection.request import Request
from tune_sr.data.storage.cache import Cached, cached, cached_column
from tune_sr.errors import InputError, listing, suggest
from tune_sr.spec.data import Data, Source

_STEP = 2**18


class Branches:
    """The branches that a cut or a weight may use: all those in the trees of the inputs and the targets."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests

    @cached_property
    def _trees(self) -> list[tuple[Source, Tree]]:
        """Return the tree of each request's first file. That file is closed, so only names can be read."""
        found = []
        for request in self._requests:
            entries, selection = next(entry_ranges(request))
            found.append((Source(files=request.source.files, tree=selection.tree or None), entries.tree))
        return found

    def request_for(self, name: str, key: str) -> Request | None:
        """Return the request that reads this branch by itself, or None if there is no such branch."""
        for source, tree in self._trees:
            if tree.named(name):
                return Request(source.model_copy(update={"branch": [name]}), "column", key)
        return None

    def column_of(self, name: str) -> Column | None:
        """Return the shape and the type of this branch, or None if there is no such branch."""
        found = (tree.columns[own] for _, tree in self._trees if (own := tree.named(name)))
        return next(found, None)

    def _column(self, name: str, key: str) -> Cached:
        if request := self.request_for(name, key):
            return cached(replace(request, texts=tuple(sorted(distinct_texts(request)))))
        raise self._missing(name, key)

    def _missing(self, name: str, key: str) -> InputError:
        names = dict.fromkeys(name for _, tree in self._trees for name in tree.columns)
        return InputError(f"{key}: there is no branch '{name}'. {suggest(name, names)}")

    def holding(self, names: Sequence[str], key: str) -> Source:
        """Return the files and the name of the first tree that has all of these branches."""
        for source, tree in self._trees:
            if all(map(tree.named, names)):
                return source
        for name in (name for name in names if not self.request_for(name, key)):
            raise self._missing(name, key)
        raise InputError(f"{key}: {listing(names)} must all be in the inputs' tree, or all in the targets'.")

    def names_in(self, text: str, key: str) -> list[str]:
        """Return the branches that an expression reads."""
        return [text] if self.request_for(text, key) else Expression(text, key).names

    def computed(self, text: str, key: str) -> np.ndarray:
        """Return an expression's value for every entry, whatever the cut."""
        return np.concatenate(list(_in_pieces(*self._expression(text, key), key)))

    def _expression(self, text: str, key: str) -> tuple[Expression, dict[str, Cached]]:
        is_branch = any(tree.named(text) for _, tree in self._trees)
        expression = Expression(f"`{text}`" if is_branch else text, key)
        columns = {name: self._column(name, key) for name in expression.names}
        if len({len(column) for column in columns.values()}) != 1:
            problem = "its branches differ in their numbers of events" if columns else "it names no branch"
            raise InputError(f"{key}: {problem}.")
        return expression, columns

    def passing(self, cuts: Mapping[str, str | None]) -> Cached | None:
        """Return a flag for each entry, set if it passes all of these cuts, which are given by their keys."""
        kept = None
        for key, cut in cuts.items():
            kept = self._passing(cut, key, kept) if cut else kept
        return kept

    def _passing(self, cut: str, key: str, earlier: Cached | None) -> Cached:
        expression, columns = self._expression(cut, key)

        def flags() -> Iterator[np.ndarray]:
            for number, values in enumerate(_in_pieces(expression, columns, key)):
                before = True if earlier is None else earlier.column[number * _STEP : (number + 1) * _STEP]
                yield (np.nan_to_num(values) != 0) & before

        kept = cached_column(f"cut {cut}", [*columns.values(), earlier], flags)
        if not kept.column.any():
            files = listing(self._requests[0].source.files or [], 3)
            raise InputError(f"{key}: none of the {len(kept):,} events passes '{cut}' in {files}. Loosen it.")
        return kept

    def weights(self, weight: str | Source, kept: Cached | None, key: str) -> Cached:
        """Return the weights of the events that pass the cut, and refuse any that is not finite."""
        if isinstance(weight, Source):
            if not weight.branch:
                raise InputError(f"{key}: name the branch that holds the weights.")
            return Branches([Request(weight, "column", key)]).weights(weight.branch[0], kept, key)
        expression, columns = self._expression(weight, key)
        first = next(iter(columns.values()))
        flags = np.broadcast_to(True, len(first)) if kept is None else kept.column
        if len(flags) != len(first):
            raise InputError(f"{key}: there are {len(first)} weights for {len(flags)} events.")

        def values() -> Iterator[np.ndarray]:
            for number, piece in enumerate(_in_pieces(expression, columns, key)):
                own = flags[number * _STEP : (number + 1) * _STEP]
                wrong = own & ~np.isfinite(piece)
                if wrong.any():
                    place = first.locate(number * _STEP + int(wrong.argmax()))
                    raise InputError(
                        f"{key}: {place}, has the value {piece[wrong][0]}. Remove it with data.cut."
                    )
                yield piece[own]

        return cached_column(f"weight {weight}", [*columns.values(), kept], values)


def _in_pieces(expression: Expression, columns: dict[str, Cached], key: str) -> Iterator[np.ndarray]:
    events = len(next(iter(columns.values())))
    for start in range(0, events, _STEP):
        pieces = {}
        for name, column in columns.items():
            piece, texts = column.column[start : start + _STEP], column.layout.texts
            pieces[name] = np.array(texts)[piece] if texts else piece
        values = expression(pieces)
        if values.shape != piece.shape or values.dtype.kind not in "biuf":
            raise InputError(f"{key}: must give one number for each event.")
        yield values.astype(np.float64)


@dataclass(frozen=True)
class FileSet:
    """Files that are read with one tree, one cut and one weight: one of `data.samples`, or else all files."""

    key: str  # its key in the space, for messages
    inputs: Request
    targets: Request | None
    branches: Branches
    kept: Cached | None  # a flag for each entry, if there is a cut
    # The rest is for one of `data.samples`.
    name: str | None = None
    tree: str = ""
    cut: str | None = None
    weight: str | float | None = None
    entries: int = 0  # before the cuts

    @property
    def events(self) -> int:
        return self.entries if self.kept is None else int(self.kept.column.sum())


def reserved_branches(branches: Branches, weight: object, settings: Data, key: str) -> tuple[str, ...]:
    """Return the branches of the weight, the group and the extras, which no wildcard is to take as inputs."""
    extras = [(name, "data.extras") for name in settings.extras or []]
    names = (weight.branch or []) if isinstance(weight, Source) else []
    for text, place in ((weight, f"{key}.weight"), (settings.group, "data.group"), *extras):
        names = [*names, *branches.names_in(text, place)] if isinstance(text, str) else names
    return tuple(names)
