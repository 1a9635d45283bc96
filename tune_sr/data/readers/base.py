"""The contract between the file formats and the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import numpy as np

Kind = Literal["float", "integer", "flag", "text"]
KINDS: dict[str, Kind] = {"f": "float", "i": "integer", "u": "integer", "b": "flag", "U": "text", "S": "text"}


@dataclass(frozen=True)
class Column:
    """A branch of numbers, or of one text for each event. An axis of None varies; a scalar has no axes."""

    shape: tuple[int | None, ...]
    kind: Kind

    @property
    def is_scalar(self) -> bool:
        return self.shape in ((), (1,))


@dataclass(frozen=True)
class Ragged:
    """Entries that may differ in length: all their values, and the lengths of the lists at each depth."""

    values: np.ndarray
    lengths: list[np.ndarray]

    def __getitem__(self, kept: np.ndarray) -> "Ragged":
        """The entries with these flags."""
        lengths = []
        for own in self.lengths:
            lengths.append(own[kept])
            kept = kept.repeat(own)
        return Ragged(self.values[kept], lengths)


class Tree(ABC):
    """Named columns with one entry for each event: a ROOT tree, an HDF5 group, a table, an archive."""

    columns: dict[str, Column]
    aliases: Mapping[str, str] = MappingProxyType({})  # other names of columns

    @abstractmethod
    def entries(self, column: str) -> int: ...

    @abstractmethod
    def read(self, column: str, start: int, stop: int) -> np.ndarray | Ragged:
        """These entries alone. Calls come in rising order, and must not load the rest of the file."""

    def named(self, name: str) -> str | None:
        """The column that a user means by this name."""
        return name if name in self.columns else self.aliases.get(name)
