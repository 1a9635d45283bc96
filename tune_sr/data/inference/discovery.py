"""Describe what `init` has found in the files. Each task makes its proposal from this."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tune_sr.data.layout import Layout
from tune_sr.support.json_values import Json


@dataclass(frozen=True)
class ImageSet:
    """A kind of image in the files, with the source that reads it."""

    source: Json
    layout: Layout
    hit_cells: float  # the mean number of nonzero cells in an event
    # If the detector is known, so are the block that suits it and the keys of `data` that describe it.
    coarsen: list[Any] | None = None
    further: Json = field(default_factory=dict)


def smallest_factor(lengths: Iterable[int]) -> int:
    """Return the smallest number above 1 that divides all these lengths, or 1."""
    common = math.gcd(*lengths)
    return next((factor for factor in range(2, common + 1) if common % factor == 0), 1)


@dataclass(frozen=True)
class Target:
    """The labels or the numbers that are to be predicted."""

    source: Json  # empty where `data.samples` gives the classes
    has_classes: bool
    is_stated: bool  # by the user


@dataclass
class Discovery:
    files: list[str] = field(default_factory=list)  # those that hold events
    images: list[ImageSet] = field(default_factory=list)  # the inputs first, if there are two
    inputs: Json | None = None  # the source from which `target` is to be predicted
    target: Target | None = None
    further: Json = field(default_factory=dict)  # other keys of `data`, such as `cut` and `weight`
    remarks: list[str] = field(default_factory=list)  # what was chosen, and what else there is
