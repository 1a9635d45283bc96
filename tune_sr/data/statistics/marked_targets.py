"""Refuse markers among the values that a model is to predict, where they would decide every score."""

from collections.abc import Iterable

import numpy as np

from tune_sr.data.loading.events import flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.markers import cut_without_marker, looks_like_marker, marker_among_targets
from tune_sr.errors import InputError


def refuse_marked_targets(splits: Iterable[Split], role: str) -> None:
    """Raise InputError if the targets hold a marker. `role` is theirs; a label may be any number."""
    filled = [split for split in splits if len(split)]
    if role == "numbers":
        _check_numbers(filled)
    elif role == "fine":
        for split in filled:
            _check_images(split)


def _check_numbers(splits: list[Split]) -> None:
    layout = splits[0].events.layouts[1]
    targets = np.concatenate([split_targets(split) for split in splits])
    for name, column in zip(np.repeat(layout.names, layout.sizes), targets.T, strict=True):
        if (marker := marker_among_targets(column)) is not None:
            raise InputError(
                f"the target {name} is {marker:.7g} in {(column == marker).sum():,} of {len(column):,} "
                "events. That marks a missing value, and would spoil the training and the scores. "
                f"Remove those events with data.cut, such as '{cut_without_marker(name, marker)}'."
            )


def _check_images(split: Split) -> None:
    for positions in split.chunks():
        for layout, hits in zip(split.events.layouts, split.hits(positions), strict=True):
            extremes = np.array([hits.value.min(initial=0), hits.value.max(initial=0)])
            if looks_like_marker(extremes).any() and (marker := marker_among_targets(hits.value)) is not None:
                raise InputError(
                    f"cells of {layout} hold {marker:.7g}. That marks a missing value, and would count as "
                    "energy. Set those cells to zero, or remove their events with data.cut."
                )


def split_targets(split: Split) -> np.ndarray:
    """Return the targets of all the split's events, as (events, targets)."""
    pieces = [flatten(split.take(positions)[1]).numpy() for positions in split.chunks(most=2**16)]
    return np.concatenate(pieces)
