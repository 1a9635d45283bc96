"""The paired bootstrap: every model on the same events meets the same resamples.

Entries that share a value in the column `group`, such as the jets of one collision, are resampled together.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tune_sr.models.losses import PerEvent

if TYPE_CHECKING:
    from tune_sr.tasks.scorer import Scorer

RESAMPLES = 1000
MOST_EVENTS = 10_000
_FEWEST_GROUPS = 100  # in a sample whose spread stands for that of all groups


class Chosen(PerEvent):
    """The events at the given indices. Only the columns that a metric asks for are copied."""

    def __init__(self, events: PerEvent, indices: np.ndarray) -> None:
        self._events, self._indices = events, indices

    def __contains__(self, name: object) -> bool:
        return name in self._events

    def __missing__(self, name: str) -> np.ndarray:
        return self.setdefault(name, self._events[name][self._indices])


def groups_of(events: PerEvent) -> np.ndarray:
    """Return each entry's group, numbered from 0 without gaps. Without groups, each entry is its own."""
    if "group" not in events:
        return np.arange(len(events["loss"]))
    return np.unique(events["group"], return_inverse=True)[1]


def draws(events: PerEvent) -> Iterator[np.ndarray]:
    """Yield the indices of each resample. Where the groups differ in size, so do the resamples."""
    groups, generator = groups_of(events), np.random.RandomState(0)
    count, entries = int(groups.max()) + 1, np.arange(len(groups))
    for _ in range(RESAMPLES):
        drawn = generator.randint(count, size=count)
        yield drawn if count == len(groups) else entries.repeat(np.bincount(drawn, minlength=count)[groups])


def resampled(
    scorer: "Scorer", events: PerEvent, names: Sequence[str], most: int = MOST_EVENTS
) -> dict[str, np.ndarray]:
    """Compute each metric on each resample.

    Of more than `most` entries, a fixed sample of whole groups is resampled. Its spread is scaled to the
    number of all groups, around the value of all. One group has no spread to show.
    """
    groups = groups_of(events)
    count = int(groups.max(initial=0)) + 1
    if count < 2:
        return dict.fromkeys(names, np.full(RESAMPLES, np.nan))
    if len(groups) <= most:
        return scorer.resampled(names, events)
    taken = min(count, max(_FEWEST_GROUPS, most * count // len(groups)))
    chosen = np.random.RandomState(0).choice(count, taken, replace=False)
    sample = Chosen(events, chosen if count == len(groups) else np.flatnonzero(np.isin(groups, chosen)))
    return {
        name: scorer.value(name, events) + (values - scorer.value(name, sample)) * np.sqrt(taken / count)
        for name, values in scorer.resampled(names, sample).items()
    }
