"""Read branches from the first event to the last, and note what decides whether they can be inputs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tune_sr.data.decoding.precision import FLOAT32_MAX, loses_differences
from tune_sr.data.inference.tables import Table, Window
from tune_sr.data.readers.base import Ragged
from tune_sr.errors import InputError
from tune_sr.support.seeds import derive

_FIRST_STEP, _MOST_ENTRIES, _MOST_VALUES = 1000, 2**17, 2**24  # of a chunk
_SAMPLED_EVENTS = 1000  # of each class


@dataclass
class Profile:
    """Statistics of one branch's values over all the files."""

    events: int
    error: InputError | None = None  # with which reading failed
    low: float = np.inf  # of the finite values
    high: float = -np.inf
    total: float = 0.0
    negative_total: float = 0.0  # the sum of the negative values, and that of their squares
    negative_squares: float = 0.0
    missing: np.ndarray | None = None  # a flag for each event that holds NaN or infinity, if any does
    is_whole: bool = True
    is_too_precise: bool = False  # for float32
    rises: int = 0  # how often a scalar is larger than in the event before
    sampled: list[np.ndarray] = field(default_factory=list)  # a scalar's values in the sampled events
    lengths: Counter[tuple[int, int]] = field(default_factory=Counter)  # events, by class and list length
    item_shapes: set[tuple[int, ...]] = field(default_factory=set)  # () stands for items of uneven shape

    @property
    def exceeds_float32(self) -> bool:
        return max(-self.low, self.high) > FLOAT32_MAX

    @property
    def cancels(self) -> bool:
        """Return whether negative values cancel most of the sum, so that a split may sum below zero."""
        return self.total < min(-self.negative_total, 10 * self.negative_squares**0.5)

    @property
    def is_sound(self) -> bool:
        """Return whether every value could be read, and is finite in float32."""
        return not (self.error or self.missing is not None or self.exceeds_float32)

    def add(self, data: np.ndarray | Ragged, first: int, classes: np.ndarray, is_sampled: np.ndarray) -> None:
        """Take in a chunk that begins at the event `first`. The two arrays cover just this chunk."""
        if isinstance(data, Ragged):
            self._add_lists(data, classes)
        values = data.values if isinstance(data, Ragged) else data
        self.is_too_precise = self.is_too_precise or (values.size > 0 and loses_differences(values))
        if not isinstance(data, Ragged) and data.size == len(data):
            scalars = data.reshape(-1)
            self.rises += int(np.count_nonzero(scalars[1:] > scalars[:-1]))
            self.sampled.append(scalars[is_sampled].astype(np.float64))
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            self.missing = np.zeros(self.events, bool) if self.missing is None else self.missing
            # A cut cannot look into longer lists, so it does not matter which of their events are flagged.
            is_single = values.size == len(classes)
            self.missing[first : first + len(classes)] = ~is_finite.reshape(-1) if is_single else True
            values = values[is_finite]
        if values.size:
            self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
            with np.errstate(over="ignore"):
                self.total += float(values.sum(dtype=np.float64))
                negative = values[values < 0].astype(np.float64)
                self.negative_total += float(negative.sum())
                self.negative_squares += float(np.square(negative).sum())
            self.is_whole = self.is_whole and (values.dtype.kind != "f" or not (values % 1).any())

    def _add_lists(self, data: Ragged, classes: np.ndarray) -> None:
        keys, counts = np.unique(classes.astype(np.int64) * 2**32 + data.lengths[0], return_counts=True)
        self.lengths.update({divmod(int(key), 2**32): int(n) for key, n in zip(keys, counts, strict=True)})
        inner = data.lengths[1:]
        if inner and len(inner[0]):
            is_even = all(len(lengths) and lengths[0] and not np.ptp(lengths) for lengths in inner)
            self.item_shapes.add(tuple(int(lengths[0]) for lengths in inner) if is_even else ())


def sampled_events(classes: np.ndarray) -> np.ndarray:
    """Return a flag for each event. Up to a thousand of each class are set, at random but reproducibly."""
    labelled = classes >= 0
    sizes = np.bincount(classes[labelled])
    draws = np.random.default_rng(derive("profiles")).random(len(classes))
    return labelled & (draws * sizes[classes] < _SAMPLED_EVENTS)


def profiles_of(
    table: Table, branches: Iterable[str], classes: np.ndarray | None = None
) -> dict[str, Profile]:
    """Read these branches of all the events, in chunks of bounded size. `classes` has each event's."""
    classes = np.zeros(len(table), int) if classes is None else classes
    profiles = {branch: Profile(len(table)) for branch in branches}
    is_sampled, done = sampled_events(classes), 0
    for tree, part in table.trees():
        start, step = 0, _FIRST_STEP
        while start < part.entries:
            window = Window(tree, part.path, start, min(start + step, part.entries))
            here, size = slice(done + start, done + window.stop), 1
            for branch, profile in profiles.items():
                if profile.error or () in profile.item_shapes:
                    continue
                try:
                    data = window.read(branch)
                except InputError as error:
                    profile.error = error
                    continue
                profile.add(data, here.start, classes[here], is_sampled[here])
                values = (data.values if isinstance(data, Ragged) else data).size
                size += values
                if not start and not values and None in table.columns[branch].shape[1:]:
                    profile.item_shapes.add(())  # decoding takes the items' shape from a file's first entries
            step = max(1, min(_MOST_ENTRIES, 8 * step, _MOST_VALUES * (window.stop - start) // size))
            start = window.stop
        done += part.entries
    return profiles
