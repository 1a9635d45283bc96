"""Sum lists of hits into images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tune_sr.data.decoding.entry_range import EntryRange
from tune_sr.data.layout import Shape
from tune_sr.data.readers.base import Ragged
from tune_sr.spec.data import HitSettings, edges_of

_TIE = 1e-6  # of a cell. A shower in one coarse cell is often a tie, which rounding noise must not decide


@dataclass(frozen=True)
class Dropped:
    """The summed absolute energy of the hits outside the image, and of all hits."""

    outside: float = 0.0
    total: float = 0.0

    @property
    def percentage(self) -> str:
        return f"{100 * self.outside / self.total:.3g}%"

    def __add__(self, other: "Dropped") -> "Dropped":
        return Dropped(self.outside + other.outside, self.total + other.total)


class HitList:
    """The hits of one collection. `owner` has each hit's event."""

    def __init__(self, entries: EntryRange, hits: HitSettings) -> None:
        self._entries, self.settings = entries, hits
        energies = self._list(hits.value)
        self._counts = energies.lengths[0]
        self.energies = energies.values.astype(np.float64)
        self.owner = np.repeat(np.arange(len(entries)), self._counts)
        self._is_undefined = np.zeros(len(entries), bool)

    def _list(self, branch: str) -> Ragged:
        """Return a branch's hits, without the nulls that its lists may end in as padding."""
        data = _as_lists(self._entries.read(branch))
        if not np.isnan(data.values).any():
            return data
        is_hit = ~np.isnan(data.values) | np.isnan(_as_lists(self._entries.read(branch, 0)).values)
        owner = np.repeat(np.arange(len(self._entries)), data.lengths[0])
        if (~is_hit[:-1] & is_hit[1:] & (owner[:-1] == owner[1:])).any():  # a null among hits is no padding
            return data
        return Ragged(data.values[is_hit], [np.bincount(owner[is_hit], minlength=len(self._entries))])

    def _stored(self, branch: str) -> np.ndarray:
        entries, hits, column = self._entries, self.settings, self._list(branch)
        uneven = column.lengths[0] != self._counts
        if uneven.any():
            raise entries.refusal(
                branch, uneven.argmax(), f"differs in length from {hits.value}. Mend that event."
            )
        place = column.values.astype(np.float64)
        wrong = ~np.isfinite(place) | (bool(hits.indices) & (place != np.floor(place)))
        if wrong.any() and entries.request.lenient:  # the whole event becomes NaN
            self._is_undefined[self.owner[wrong]] = True
            return np.where(wrong, 0, place)
        if wrong.any():
            problem = f"{place[wrong][0]} is not a valid {'index' if hits.indices else 'position'}."
            raise entries.refusal(
                branch, self.owner[wrong.argmax()], f"{problem} Check {entries.request.key}.hits."
            )
        return place

    @cached_property
    def _position(self) -> list[np.ndarray]:
        return [self._stored(branch) for branch in self.settings.xyz]

    def place(self, name: str) -> np.ndarray:
        return _computed(name, *self._position) if self.settings.is_computed(name) else self._stored(name)

    def coordinate(self, name: str, centres: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return each hit's coordinate, counted from its event's centre if this coordinate has one."""
        if name not in centres:
            return self.place(name)
        place = self.place(name) - centres[name][self.owner]
        return _wrapped(place) if self.is_angle(name) else place

    def is_angle(self, name: str) -> bool:
        """Return whether a coordinate wraps at ±π. A stored phi does only if it is centred."""
        is_ours = self.settings.is_computed(name) or name in (self.settings.centre or [])
        return is_ours and name.lower().endswith("phi")

    def _index(self, name: str, place: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Return each hit's bin. A bin includes its lower edge, and the last one its upper edge too."""
        if self.is_angle(name):
            place = (place - edges[0]) % (2 * np.pi) + edges[0]
            if abs(edges[-1] - edges[0] - 2 * np.pi) < 1e-2:  # the whole circle, with π rounded
                place = np.minimum(place, edges[-1])
        return np.searchsorted(edges, place, side="right") - 1 - (place == edges[-1])

    def images(self, shape: Shape, centres: Mapping[str, np.ndarray]) -> tuple[np.ndarray, Dropped]:
        entries, hits, size = self._entries, self.settings, math.prod(shape)
        names = hits.indices or hits.coordinates or []
        cell, inside = np.zeros(len(self.owner), np.int64), np.ones(len(self.owner), bool)
        lengths = shape if len(names) > 1 else (size,)  # a lone branch holds flat indices
        for axis, (name, bins) in enumerate(zip(names, lengths, strict=True)):
            place = self.coordinate(name, centres)
            index = self._index(name, place, edges_of(hits.edges[axis])) if hits.edges else place
            outside = (index < 0) | (index >= bins)
            outside &= ~self._is_undefined[self.owner]
            index = np.where(self._is_undefined[self.owner], 0, index)
            if outside.any() and hits.outside == "refuse":
                problem = (
                    f"a hit at {place[outside][0]:g} lies outside the {bins} cells of its axis. "
                    f"Correct the shape or the edges, or set {entries.request.key}.hits.outside: drop."
                )
                raise entries.refusal(name, self.owner[outside.argmax()], problem)
            inside &= ~outside
            cell = cell * bins + np.where(outside, 0, index).astype(np.int64)
        summed = np.bincount((self.owner * size + cell)[inside], self.energies[inside], len(entries) * size)
        summed = np.where(self._is_undefined[:, None], np.nan, summed.reshape(len(entries), size))
        sizes = np.abs(np.nan_to_num(self.energies))
        return entries.finite(hits.value, summed), Dropped(float(sizes[~inside].sum()), float(sizes.sum()))


class HitLists:
    """The collections of hits that make one image. A centred window follows all their energy together."""

    def __init__(self, entries: EntryRange) -> None:
        self._entries = entries
        self.collections = [HitList(entries, hits) for hits in entries.request.source.collections]

    @cached_property
    def centres(self) -> dict[str, np.ndarray]:
        """The position that each event's edges count from, for each centred coordinate."""
        return {name: self._centre(name) for name in self.collections[0].settings.centre or []}

    def _centre(self, name: str) -> np.ndarray:
        """Return each event's energy-weighted mean.

        A window that super-resolution is to fill moves by whole coarse cells, and goes by the coarse cells'
        energies alone. Its position then holds nothing that the coarse image does not.
        """
        lists, is_angle = self.collections, self.collections[0].is_angle(name)
        place, owner, energies = (
            np.concatenate(column)
            for column in zip(*((one.place(name), one.owner, one.energies) for one in lists), strict=True)
        )
        weights = np.maximum(energies, 0) * np.isfinite(place)

        def sums(values: np.ndarray | float) -> np.ndarray:
            return np.bincount(owner, weights * np.nan_to_num(values), len(self._entries))

        def mean(values: np.ndarray) -> np.ndarray:
            return sums(values) / np.maximum(sums(1.0), 1e-300)

        exact = np.arctan2(sums(np.sin(place)), sums(np.cos(place))) if is_angle else mean(place)
        step = dict(self._entries.request.centre_steps).get(name)
        if step is None:
            return exact
        if is_angle:
            place = exact[owner] + _wrapped(place - exact[owner])
        low = np.repeat(
            [one.settings.edges_along(name)[0] for one in lists], [len(one.owner) for one in lists]
        )
        middle = mean(np.floor((place - low) / step) + 0.5 + low / step)
        return step * np.floor(middle + 0.5 + _TIE)

    def images(self, shapes: Sequence[Shape]) -> tuple[np.ndarray, Dropped]:
        """Return the images as (events, cells), one collection's after another's."""
        found = [one.images(shape, self.centres) for one, shape in zip(self.collections, shapes, strict=True)]
        images, dropped = zip(*found, strict=True)
        return np.hstack(images) if images[1:] else images[0], sum(dropped, Dropped())


def _wrapped(angle: np.ndarray) -> np.ndarray:
    return (angle + np.pi) % (2 * np.pi) - np.pi


def _as_lists(data: np.ndarray | Ragged) -> Ragged:
    return data if isinstance(data, Ragged) else Ragged(data.ravel(), [np.full(len(data), data.shape[1])])


def _computed(name: str, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Compute a coordinate from x, y and z. The beam runs along z, and r is the distance from it."""
    if name == "phi":
        return np.arctan2(y, x)
    if name == "eta":
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.arcsinh(z / np.hypot(x, y))
    return {"x": x, "y": y, "z": z, "r": np.hypot(x, y)}[name]
