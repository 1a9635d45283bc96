"""Describe what `init` has found in the files. Each task makes its proposal from this."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tune_sr.data.layout import Layout
from tune_sr.support.json_values import Json


class ChallengeGrid(NamedTuple):
    shape: list[int]
    coarsen: list[int]


# CaloChallenge's data sets 2 and 3, by their number of cells. They store flat lists.
CALO_CHALLENGE = {6480: ChallengeGrid([45, 16, 9], [5, 2, 1]), 40500: ChallengeGrid([45, 50, 18], [5, 2, 2])}


@dataclass(frozen=True)
class ImageSet:
    """A kind of image in the files, with the source that reads it."""

    source: Json
    layout: Layout
    hit_cells: float  # the mean number of nonzero cells in an event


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
