"""The paired bootstrap: every model on the same events meets the same resamples."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tune_sr.models.losses import PerEvent

if TYPE_CHECKING:
    from tune_sr.tasks.scorer import Scorer

RESAMPLES = 1000
MOST_EVENTS = 10_000


class Chosen(PerEvent):
    """The events at the given indices. Only the columns that a metric asks for are copied."""

    def __init__(self, events: PerEvent, indices: np.ndarray) -> None:
        self._events, self._indices = events, indices

    def __contains__(self, name: object) -> bool:
        return name in self._events

    def __missing__(self, name: str) -> np.ndarray:
        return self.setdefault(name, self._events[name][self._indices])


def draws(count: int) -> Iterator[np.ndarray]:
    """The indices of each resample."""
    generator = np.random.RandomState(0)
    return (generator.randint(count, size=count) for _ in range(RESAMPLES))


def resampled(
    scorer: "Scorer", events: PerEvent, names: Sequence[str], most: int = MOST_EVENTS
) -> dict[str, np.ndarray]:
    """Each metric on each resample.

    Of more than `most` events, a fixed sample is resampled. Its spread is scaled to their number, around
    their value. One event has no spread to show.
    """
    count = len(events["loss"])
    if count < 2:
        return dict.fromkeys(names, np.full(RESAMPLES, np.nan))
    if count <= most:
        return scorer.resampled(names, events)
    sample = Chosen(events, np.random.RandomState(0).choice(count, most, replace=False))
    return {
        name: scorer.value(name, events) + (values - scorer.value(name, sample)) * np.sqrt(most / count)
        for name, values in scorer.resampled(names, sample).items()
    }
