"""The geometry of a cylinder, in which a layer's rows are angles and its columns are rings.

As in the CaloChallenge, the angles run from −π to π, and a cell lies at its middle angle and radius.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Radii = tuple[tuple[float, ...], ...]  # the edges of each layer's rings


class RingSet(NamedTuple):
    """The layers that have the same rings."""

    edges: tuple[float, ...]
    layers: list[int]


def ring_sets(radii: Radii) -> list[RingSet]:
    return [
        RingSet(edges, [n for n, own in enumerate(radii) if own == edges]) for edges in dict.fromkeys(radii)
    ]


def ring_energies(images: Sequence[np.ndarray], radii: Radii) -> np.ndarray:
    """Return (events, rings): the energy in each ring of each `RingSet`, summed over its layers."""
    by_layer = [image.sum(1, np.float64) for image in images]
    return np.hstack([np.sum([by_layer[n] for n in one.layers], axis=0) for one in ring_sets(radii)])


def cartesian_moments(
    images: Sequence[np.ndarray], radii: Radii, *, is_y: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each event's energy-weighted mean and spread in x or y.

    A layer with one angular bin says nothing about either, and is left out.
    """
    summed: dict[tuple[int, tuple[float, ...]], np.ndarray] = {}  # the layers of each grid
    for image, edges in zip(images, radii, strict=True):
        if (rows := image.shape[1]) > 1:
            summed[rows, edges] = np.add(summed.get((rows, edges), 0), image, dtype=np.float64)
    if not summed:
        return np.full(len(images[0]), np.nan), np.full(len(images[0]), np.nan)
    places = np.concatenate([_places(rows, np.array(edges), is_y).ravel() for rows, edges in summed])
    weights = np.hstack([image.reshape(len(image), -1) for image in summed.values()])
    with np.errstate(invalid="ignore"):
        weights /= weights.sum(1, keepdims=True)
    mean = (weights * places).sum(1)
    return mean, np.sqrt((weights * (places - mean[:, None]) ** 2).sum(1))


def _places(rows: int, edges: np.ndarray, is_y: bool) -> np.ndarray:
    angles = (np.arange(rows) + 0.5) * 2 * np.pi / rows - np.pi
    return np.outer(np.sin(angles) if is_y else np.cos(angles), (edges[1:] + edges[:-1]) / 2)


def has_wide_range(edges: Sequence[float]) -> bool:
    """Return whether a linear axis would hide the inner rings."""
    return bool(edges[-1] - edges[0] > 2 * (len(edges) - 1) * (edges[1] - edges[0]))


def as_disc(image: np.ndarray, edges: Sequence[float], pixels: int, *, is_logarithmic: bool) -> np.ndarray:
    """Draw a layer of (angles, rings) as a square picture with x to the right and y up, and NaN outside."""
    x, y = np.meshgrid(*(sign * ((2 * np.arange(pixels) + 1) / pixels - 1) for sign in (1, -1)))
    drawn = np.log1p(np.array(edges) / (edges[1] - edges[0])) if is_logarithmic else np.array(edges)
    ring = np.searchsorted(drawn / drawn[-1], np.hypot(x, y), side="right") - 1
    row = ((np.arctan2(y, x) + np.pi) / (2 * np.pi) * len(image)).astype(int) % len(image)
    is_inside = (ring >= 0) & (ring < image.shape[1])
    return np.where(is_inside, image[row, ring * is_inside], np.nan)
