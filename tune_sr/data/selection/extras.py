"""Read `data.extras`: the branches that a user's step or metric sees, and the model does not."""

from collections.abc import Iterator, Sequence

import numpy as np

from tune_sr.data.decoding.chunks import CHUNK_CELLS
from tune_sr.data.layout import Layout, Shape
from tune_sr.data.selection.cuts import FileSet
from tune_sr.data.selection.request import Request
from tune_sr.data.selection.shapes import padded_length
from tune_sr.data.storage.cache import Cached, cached, cached_column
from tune_sr.errors import InputError, listing
from tune_sr.spec.data import Data, Source

KEY = "data.extras"


def cached_extras(settings: Data, file_sets: Sequence[FileSet], inputs: Cached) -> Cached:
    """Return the extras of the events that pass the cuts, as one row of float64 for each event."""
    names = settings.extras or []
    if seen := [name for name in names if name in inputs.layout.names]:
        raise InputError(
            f"{KEY}: {listing(seen)} is among the inputs, but the model is not to see an extra. "
            "Take it out of one of them."
        )
    read = [[_read(name, one, settings.inputs or one.inputs.source) for name in names] for one in file_sets]
    for name, of_sets in zip(names, zip(*read, strict=True), strict=True):
        if len({shape for _, shape, _ in of_sets}) > 1:
            raise InputError(f"{KEY}: {name} differs in shape between the samples.")
        if (entries := sum(len(values) for values, _, _ in of_sets)) != len(inputs):
            raise InputError(f"{KEY}: {name} has {entries} entries for {len(inputs)} events.")
    kinds = ("integer" if all(own[place][2] for own in read) else "float" for place in range(len(names)))
    layout = Layout(tuple(names), tuple(shape for _, shape, _ in read[0]), tuple(kinds))
    step = max(1, CHUNK_CELLS // layout.size)

    def rows() -> Iterator[np.ndarray]:
        for own in read:
            for start in range(0, len(own[0][0]), step):
                indices = np.arange(start, min(start + step, len(own[0][0])))
                yield np.hstack([values.dense(indices) for values, _, _ in own], dtype=np.float64)

    return cached_column(f"extras {layout!r}", [values for own in read for values, _, _ in own], rows, layout)


def _read(name: str, file_set: FileSet, inputs: Source) -> tuple[Cached, Shape, bool]:
    """Return an extra's values, their shape in one event, and whether they are integers.

    Lists are padded as those of the inputs are.
    """
    branches = file_set.branches
    request, column = branches.request_for(name, KEY), branches.column_of(name)
    is_integer = column is not None and column.kind in ("integer", "flag")
    if request is None or column is None or column.is_scalar:
        return branches.weights(name, file_set.kept, KEY), (), is_integer
    source = request.source.model_copy(update={"length": padded_length(inputs, name), "fill": inputs.fill})
    values = cached(Request(source, "features", "data.inputs"), file_set.kept)
    return values, values.layout.shapes[0], is_integer
