"""Where the windows of a convolution or a pooling lie in an image."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tune_sr.export.targets.c.tensors.columns import ColumnView
from tune_sr.graph.nodes import Node


@dataclass(frozen=True, eq=False)
class Taps:
    """The nonzero weights of a convolution, as the argument of a `convolution` node.

    Weight n adds `weights[n] * input[channels[n], place * stride + offsets[n]]` to `output[units[n], place]`.
    The input is zero beyond its edges.
    """

    units: np.ndarray
    channels: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray
    bias: np.ndarray
    stride: tuple[int, ...]

    def of_unit(self, unit: int) -> slice:
        """Return where a unit's weights lie, if they are sorted by their units."""
        first, last = np.searchsorted(self.units, np.array([unit, unit + 1])).tolist()
        return slice(first, last)


def window_places(
    shape: tuple[int, ...], counts: tuple[int, ...], stride: tuple[int, ...], offsets: np.ndarray
) -> np.ndarray:
    """Return the flat place in an image of each `place * stride + offset`, or −1 where that is outside.

    The places run up to `counts`. The result has a row for each of them, and a column for each offset.
    """
    places = np.indices(counts).reshape(len(counts), -1).T[:, None] * stride + offsets
    is_inside = ((places >= 0) & (places < shape)).all(2)
    return np.where(is_inside, np.ravel_multi_index(tuple(places.transpose(2, 0, 1)), shape, "clip"), -1)


class PaddedWindows:
    """The copies of a convolution's input channels, in which each weight meets one run of floats.

    A copy has the width of the output, and some lines more. There is one for each offset along the later
    axes, and for each remainder of the first offset by the stride. It is known by the place at which it
    starts.
    """

    def __init__(self, node: Node) -> None:
        self.copies: dict[tuple[int, tuple[int, ...]], ColumnView] = {}  # Each has its channel and its start.
        self._taps: Taps = node["taps"]
        self._image, (lines, *across) = node["self"].shape[2:], node.shape[2:]
        steps = self._taps.offsets[:, 0] // self._taps.stride[0]
        self._first = int(steps.min(initial=0))
        self._counts = (lines + int(steps.max(initial=0)) - self._first, *across)
        self._places: dict[tuple[int, ...], np.ndarray] = {}

    def reads(self, unit: int) -> Iterator[tuple[int, tuple[int, ...], int]]:
        """Yield the channel, the copy's start and the offset into that copy, for each of a unit's weights."""
        taps, own, width = self._taps, self._taps.of_unit(unit), math.prod(self._counts[1:])
        for channel, (down, *across) in zip(
            taps.channels[own].tolist(), taps.offsets[own].tolist(), strict=True
        ):
            steps, remainder = divmod(down, taps.stride[0])
            yield channel, (self._first * taps.stride[0] + remainder, *across), (steps - self._first) * width

    def places(self, start: tuple[int, ...]) -> np.ndarray:
        """Return the place in a channel of each float of a copy, or −1 for padding."""
        if start not in self._places:
            found = window_places(self._image, self._counts, self._taps.stride, np.array([start]))
            self._places[start] = found[:, 0]
        return self._places[start]
