"""Decode a sample's inputs without the branches that a wildcard must not take."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from tune_sr.data.cache import Cached, cached_together
from tune_sr.data.select import Request

_LOOKED_AT, _FEWEST_EVENTS = 1000, 30


def cached_inputs(pieces: Sequence[tuple[Request, Cached | None]]) -> Cached:
    """Decode the inputs, and decode them again if a wildcard has taken a branch that counts the entries."""
    inputs = cached_together(pieces)
    counters = _counters(inputs, pieces[0][0])
    if not counters:
        return inputs
    return cached_together([(replace(one, reserved=one.reserved + counters), kept) for one, kept in pieces])


def _counters(inputs: Cached, request: Request) -> tuple[str, ...]:
    """Return the matched branches whose whole numbers rise from each of the first entries to the next."""
    named, count = request.source.branch or [], min(inputs.files[0][1], _LOOKED_AT)
    if request.role != "features" or not named or count < _FEWEST_EVENTS or 1 not in inputs.layout.sizes:
        return ()
    columns = zip(inputs.layout.names, inputs.layout.branches(inputs.dense(np.arange(count))), strict=True)
    return tuple(
        name
        for name, values in columns
        if name not in named
        and values.size == count
        and (values == np.floor(values)).all()
        and (np.diff(values.ravel()) > 0).all()
        and any(set(pattern) & set("*?[") and fnmatchcase(name, pattern) for pattern in named)
    )
