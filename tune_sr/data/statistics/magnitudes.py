"""Measure how large each branch's values are, so that a file in another unit can be recognised."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from tune_sr.data.layout import Layout
from tune_sr.data.statistics.markers import find_markers, looks_like_marker

if TYPE_CHECKING:
    from tune_sr.data.storage.cache import Hits

_FAR = 100  # a factor: less than that between GeV and MeV, and more than that between two energy points
_FEW_EVENTS = 10  # fewer may all come from the tail of the training distribution
_KNOWN_TAILS = 100  # training events, from which on their extremes tell how far the tails reach
_FEWEST_SEEN = 8  # training events that can show a scale
_GAP = 10  # a factor between those few and nearly all new events
_HANDFUL = 3  # new events, whose median hardly ever lies in a training tail by chance
_FAR_TAIL = 30  # a factor for an extreme value, which scatters more than a quantile
_KNOWN_SHAPE = 20  # training events that can show how wide the distribution is
_SAME_SHAPE = 5  # a factor between the widths of two samples of one distribution
_MOST_COLUMNS = 100  # of an array whose columns are compared one by one


@dataclass(frozen=True)
class Magnitude:
    """The distribution of a branch's largest absolute value in an event. Zeros and markers do not count."""

    events: int
    quantiles: tuple[float, float, float, float, float]  # the least, 2%, the median, 98% and the largest
    class_medians: tuple[float, float]  # the least and the largest of the classes' medians
    markers: tuple[float, ...] = ()

    @classmethod
    def of(
        cls, peaks: np.ndarray, classes: np.ndarray | None = None, markers: Sequence[float] = ()
    ) -> "Magnitude":
        """Summarise the largest values of one or more events."""
        least, low, median, high, largest = np.quantile(peaks, [0, 0.02, 0.5, 0.98, 1]).tolist()
        medians = [median]
        if classes is not None:
            medians += [float(np.median(peaks[classes == one])) for one in np.unique(classes)]
        return cls(
            len(peaks), (least, low, median, high, largest), (min(medians), max(medians)), tuple(markers)
        )

    @property
    def median(self) -> float:
        return self.quantiles[2]

    def is_far_from(self, training: "Magnitude", *, is_selection: bool) -> bool:
        """Return whether these events are in another unit than the training events.

        Another unit moves the whole distribution. One class, or another energy, may move the median as far,
        but stays near one of the training's tails. `is_selection` says that the training events may be a
        small part of an honest file, as after a cut. Such a file has some events that are like them.
        """
        _, low, median, high, largest = self.quantiles
        least_seen, low_seen, median_seen, high_seen, largest_seen = training.quantiles
        is_above = median > max(_FAR * median_seen, 3 * training.class_medians[1])
        is_below = median < min(median_seen / _FAR, training.class_medians[0] / 3)
        if self.events < _FEW_EVENTS:
            if training.events < _KNOWN_TAILS or is_selection:
                return False
            is_past_high_tail = is_above and median > high_seen and high > _FAR_TAIL * high_seen
            is_past_low_tail = is_below and median < low_seen and low < low_seen / _FAR_TAIL
            if self.events >= _HANDFUL and (is_past_high_tail or is_past_low_tail):
                return True
            return median > _FAR * largest_seen or median < least_seen / _FAR
        has_same_shape = (
            training.events >= _KNOWN_SHAPE
            and 1 / _SAME_SHAPE < (high / median) / (high_seen / median_seen) < _SAME_SHAPE
        )
        if training.events < _KNOWN_TAILS and not has_same_shape:
            # They may lack a whole class, so only a wide gap is proof.
            is_apart = low > _GAP * largest_seen or high < least_seen / _GAP
            if training.events < _FEWEST_SEEN or not is_apart:
                return False
        if is_above and high > _FAR * high_seen:
            return not is_selection or low > median_seen
        if is_below and low < low_seen / _FAR:
            has_moved_whole = has_same_shape and largest < largest_seen / _FAR_TAIL
            return not is_selection or largest < median_seen or has_moved_whole
        return False


def by_branch(hits: "Hits", layout: Layout) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the name of each branch, and the events and the values of its nonzero cells.

    A short flat array may hold several quantities, so each of its columns follows it, named like `cells[0]`.
    """
    ends = np.cumsum(layout.sizes)
    branch = np.searchsorted(ends, hits.cell, side="right")
    order = np.argsort(branch, kind="stable")
    bounds = pairwise(np.searchsorted(branch[order], np.arange(len(ends) + 1)))
    for name, shape, end, (start, stop) in zip(layout.names, layout.shapes, ends, bounds, strict=True):
        events, cells, values = (part[order[start:stop]] for part in hits)
        yield name, events, values
        if len(shape) == 1 and 1 < shape[0] <= _MOST_COLUMNS:
            for column, cell in enumerate(range(end - shape[0], end)):
                is_own = cells == cell
                yield f"{name}[{column}]", events[is_own], values[is_own]


def markers_of(values: np.ndarray) -> list[float]:
    """Return the markers among a branch's values."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    return distinct[find_markers(distinct, counts)].tolist()


def peaks_of(
    events: np.ndarray, values: np.ndarray, markers: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the events that have a measured value in a branch, and the largest absolute value of each."""
    measured = (
        np.isfinite(values) & ~looks_like_marker(values) & ~np.isin(values, np.array(markers, np.float32))
    )
    present, starts = np.unique(events[measured], return_index=True)
    return present, np.maximum.reduceat(np.abs(values[measured]).astype(np.float64), starts)


def magnitudes(hits: "Hits", layout: Layout, classes: np.ndarray | None = None) -> dict[str, Magnitude]:
    """Measure each branch that has a measured value in these events. `classes` has a label for each event."""
    found, count = {}, hits.event.max(initial=0) + 1
    for name, events, values in by_branch(hits, layout):
        if name not in layout.names and 2 * len(events) < count:
            continue  # a column that is mostly empty is rather a cell of an image than a quantity
        markers = markers_of(values)
        present, peaks = peaks_of(events, values, markers)
        if len(present):
            found[name] = Magnitude.of(peaks, None if classes is None else classes[present], markers)
    return found
