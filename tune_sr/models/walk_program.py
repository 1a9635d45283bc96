"""The description that a network gives to the code generators, if it draws showers by halving cells.

A level halves cells along one axis. A cell is known by its anchor: its first fine cell.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tune_sr.data.layout import Layout

NOT_HALVED = 8  # a pass number of this or more marks a cell that the level does not halve


class AxisTable(NamedTuple):
    """Look-up tables for the rows, or the columns, of all layers. A cell adds its row's and its column's."""

    slots: np.ndarray  # each row's or column's index in the other arrays
    passes: np.ndarray
    second: np.ndarray  # the anchor of the second half
    window: (
        np.ndarray
    )  # the anchors of the neighbours; at least the image's size for a place outside the image
    position: np.ndarray  # along and across, from 0 to 1
    marks: np.ndarray  # from 0 to 1: which layer, level and pass, and how uneven the cut is


@dataclass(frozen=True)
class Level:
    rows: AxisTable
    columns: AxisTable
    passes: tuple[int, ...]  # in their order
    anchors: np.ndarray  # of each fine cell, once this level is done


@dataclass(frozen=True, eq=False)
class WalkProgram:
    """The tables and the numbers of a walk from the coarse cells to the fine ones, and its network.

    `outputs` takes a tensor of (halvings, features), and gives the parameters of each one's distribution. The
    features are the neighbours, then `own_features` of the cell, then the marks, and then the conditions as
    they are stored.
    """

    inputs: Layout
    fine: Layout
    coarse_anchors: np.ndarray  # Each fine cell has the anchor of its coarse cell.
    levels: list[Level]
    sides: np.ndarray  # Each neighbour has the signs of its place along the cut and across it.
    mirrored: np.ndarray  # Each of the four mirror images has the neighbour that it shows in each place.
    own_features: int
    outputs: Callable[[Tensor], Tensor]
    constants: dict[str, float]  # These enter the features and the draw.
