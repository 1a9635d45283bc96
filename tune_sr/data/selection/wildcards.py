"""Decode a sample's inputs without the branches that a wildcard must not take."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from tune_sr.data.selection.request import Request
from tune_sr.data.storage.cache import Cached, cached_together

_LOOKED_AT, _FEWEST_VALUES = 1000, 30


def cached_inputs(pieces: Sequence[tuple[Request, Cached | None]]) -> Cached:
    """Decode the inputs, and decode them again if a wildcard has taken a branch that counts the entries."""
    inputs = cached_together(pieces)
    counters = _counters(inputs, pieces[0][0])
    if not counters:
        return inputs
    return cached_together([(replace(one, reserved=one.reserved + counters), kept) for one, kept in pieces])


def _counters(inputs: Cached, request: Request) -> tuple[str, ...]:
    """Return the branches that a wildcard has taken, and whose values count the entries or the events."""
    named, count, layout = request.source.branch or [], min(inputs.files[0][1], _LOOKED_AT), inputs.layout
    patterns = [pattern for pattern in named if set(pattern) & set("*?[")]
    if request.role != "features" or not patterns or count < _FEWEST_VALUES or 1 not in layout.sizes:
        return ()
    columns = zip(layout.names, layout.branches(inputs.dense(np.arange(count))), strict=True)
    return tuple(
        name
        for name, values in columns
        if values.size == count
        and name not in named
        and _counts(values.ravel(), len(inputs))
        and any(fnmatchcase(name, pattern) for pattern in patterns)
    )


def _counts(first: np.ndarray, entries: int) -> bool:
    """Return whether the first values are whole numbers that rise, or a shuffled count of the entries."""
    if (first != np.floor(first)).any():
        return False
    distinct = len(np.unique(first))
    if (np.diff(first) >= 0).all():
        return distinct >= max(_FEWEST_VALUES, len(first) / 10)
    return distinct == len(first) >= _FEWEST_VALUES and abs(np.ptp(first) / entries - 1) < 0.05
