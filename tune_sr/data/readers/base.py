"""The contract between the file formats and the decoder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Column:
    """A numeric branch. An axis of None varies from entry to entry; a scalar has no axes."""

    shape: tuple[int | None, ...]
    integer: bool


@dataclass(frozen=True)
class Ragged:
    """Entries that may differ in length: all their values, and the lengths of the lists at each depth."""

    values: np.ndarray
    lengths: list[np.ndarray]


class Tree(ABC):
    """Named columns with one entry for each event: a ROOT tree, an HDF5 group, the arrays of an archive."""

    columns: dict[str, Column]

    @abstractmethod
    def entries(self, column: str) -> int: ...

    @abstractmethod
    def read(self, column: str, start: int, stop: int) -> np.ndarray | Ragged:
        """These entries alone. Calls come in rising order, and must not load the rest of the file."""
