"""The paired bootstrap: all models that are scored on the same events get the same resamples.

Entries that share a value in the column `group`, such as the jets of one collision, are resampled together.
"""

from collections.abc import Iterator

import numpy as np

from tune_sr.models.losses import PerEvent

RESAMPLES = 1000


class Chosen(PerEvent):
    """A view of the events at the given indices. A column is copied only when a metric asks for it."""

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
