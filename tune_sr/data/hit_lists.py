"""Sum lists of hits into images."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tune_sr.data.layout import Shape
from tune_sr.data.readers.base import Ragged
from tune_sr.data.span import Span
from tune_sr.spec.data import Hits, edges_of


@dataclass(frozen=True)
class Dropped:
    """The energy of the hits outside the image, and of all hits. Signs do not count."""

    outside: float = 0.0
    total: float = 0.0

    @property
    def percentage(self) -> str:
        return f"{100 * self.outside / self.total:.3g}%"

    def __add__(self, other: "Dropped") -> "Dropped":
        return Dropped(self.outside + other.outside, self.total + other.total)


class HitList:
    def __init__(self, span: Span, hits: Hits) -> None:
        self._span, self._hits = span, hits
        energies = self._list(hits.value)
        self._counts = energies.lengths[0]
        self.energies = energies.values.astype(np.float64)
        self._owner = np.repeat(np.arange(len(span)), self._counts)

    def _list(self, branch: str) -> Ragged:
        data = self._span.read(branch)
        return data if isinstance(data, Ragged) else Ragged(data.ravel(), [np.full(len(data), data.shape[1])])

    def _stored(self, branch: str) -> np.ndarray:
        span, hits, column = self._span, self._hits, self._list(branch)
        uneven = column.lengths[0] != self._counts
        if uneven.any():
            raise span.refusal(
                branch, uneven.argmax(), f"differs in length from {hits.value}. Mend that event."
            )
        place = column.values.astype(np.float64)
        wrong = ~np.isfinite(place) | (bool(hits.indices) & (place != np.floor(place)))
        if wrong.any():
            problem = f"{place[wrong][0]} is not a valid {'index' if hits.indices else 'position'}."
            raise span.refusal(
                branch, self._owner[wrong.argmax()], f"{problem} Check {span.request.key}.hits."
            )
        return place

    @cached_property
    def _position(self) -> list[np.ndarray]:
        return [self._stored(branch) for branch in self._hits.xyz]

    def coordinate(self, name: str) -> np.ndarray:
        """Of each hit; from its event's centre, if this coordinate has one."""
        place = _computed(name, *self._position) if self._hits.is_computed(name) else self._stored(name)
        if name not in (self._hits.centre or []):
            return place
        weights = np.maximum(self.energies, 0) * np.isfinite(place)

        def sums(values: np.ndarray | float) -> np.ndarray:
            return np.bincount(self._owner, weights * np.nan_to_num(values), len(self._span))

        if self._is_angle(name):
            centres = np.arctan2(sums(np.sin(place)), sums(np.cos(place)))
            return (place - centres[self._owner] + np.pi) % (2 * np.pi) - np.pi
        return place - (sums(place) / np.maximum(sums(1.0), 1e-300))[self._owner]

    def _is_angle(self, name: str) -> bool:
        """A stored branch is taken for one only where it is centred, which would otherwise go wrong at ±π."""
        is_ours = self._hits.is_computed(name) or name in (self._hits.centre or [])
        return is_ours and name.lower().endswith("phi")

    def _index(self, name: str, place: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Each bin holds its lower edge, and the last one holds its upper edge too."""
        if self._is_angle(name):
            place = (place - edges[0]) % (2 * np.pi) + edges[0]
            if abs(edges[-1] - edges[0] - 2 * np.pi) < 1e-2:  # the whole circle, with π rounded
                place = np.minimum(place, edges[-1])
        return np.searchsorted(edges, place, side="right") - 1 - (place == edges[-1])

    def images(self, shape: Shape) -> tuple[np.ndarray, Dropped]:
        span, hits, size = self._span, self._hits, math.prod(shape)
        names = hits.indices or hits.coordinates or []
        cell, inside = np.zeros(len(self._owner), np.int64), np.ones(len(self._owner), bool)
        lengths = shape if len(names) > 1 else (size,)  # a lone branch holds flat indices
        for axis, (name, bins) in enumerate(zip(names, lengths, strict=True)):
            place = self.coordinate(name)
            index = self._index(name, place, edges_of(hits.edges[axis])) if hits.edges else place
            outside = (index < 0) | (index >= bins)
            if outside.any() and hits.outside == "refuse":
                problem = (
                    f"a hit at {place[outside][0]:g} lies outside the {bins} cells of its axis. "
                    f"Correct the shape or the edges, or set {span.request.key}.hits.outside: drop."
                )
                raise span.refusal(name, self._owner[outside.argmax()], problem)
            inside &= ~outside
            cell = cell * bins + np.where(outside, 0, index).astype(np.int64)
        summed = np.bincount((self._owner * size + cell)[inside], self.energies[inside], len(span) * size)
        sizes = np.abs(np.nan_to_num(self.energies))
        return span.finite(hits.value, summed), Dropped(float(sizes[~inside].sum()), float(sizes.sum()))


def _computed(name: str, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """r is the distance from the beam, which runs along z."""
    if name == "phi":
        return np.arctan2(y, x)
    if name == "eta":
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.arcsinh(z / np.hypot(x, y))
    return {"x": x, "y": y, "z": z, "r": np.hypot(x, y)}[name]
