"""Define the interface that the reader of each file format offers to the decoder."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal

import numpy as np

from tune_sr.errors import InputError

Kind = Literal["float", "integer", "flag", "text"]
KINDS: dict[str, Kind] = {"f": "float", "i": "integer", "u": "integer", "b": "flag", "U": "text", "S": "text"}


@dataclass(frozen=True)
class Column:
    """A branch of numbers, or of one text for each event. An axis of None varies; a scalar has no axes."""

    shape: tuple[int | None, ...]
    kind: Kind
    dtype: str = field(default="", compare=False)  # NumPy's name for the stored type, if the format has one

    @classmethod
    def of(cls, shape: tuple[int | None, ...], dtype: np.dtype) -> "Column":
        return cls(shape, KINDS[dtype.kind], dtype.name)

    @property
    def is_scalar(self) -> bool:
        return self.shape in ((), (1,))


@dataclass(frozen=True)
class Ragged:
    """Entries that may differ in length: all their values, and the lengths of the lists at each depth."""

    values: np.ndarray
    lengths: list[np.ndarray]

    def __getitem__(self, kept: np.ndarray) -> "Ragged":
        """Return the entries whose flag is set in `kept`."""
        lengths = []
        for own in self.lengths:
            lengths.append(own[kept])
            kept = kept.repeat(own)
        return Ragged(self.values[kept], lengths)


class Tree(ABC):
    """Named columns with one entry for each event: a ROOT tree, an HDF5 group, a table, an archive."""

    columns: dict[str, Column]
    aliases: Mapping[str, str] = MappingProxyType({})  # other names of columns
    # Names that may stand for numbers but cannot be read as such, each with the reason and the remedy as the
    # rest of a sentence. A pattern that matches one is refused, so that no input goes missing unnoticed.
    unreadable: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def entries(self, column: str) -> int: ...

    @abstractmethod
    def read(self, column: str, start: int, stop: int) -> np.ndarray | Ragged:
        """Return these entries, with NaN for missing numbers.

        Calls come in rising order, and must not load the rest of the file.
        """

    def read_filled(self, column: str, start: int, stop: int, fill: float) -> np.ndarray | Ragged:
        """Return these entries, with `fill` for the null items of lists. Most formats have no nulls."""
        return self.read(column, start, stop)

    def named(self, name: str) -> str | None:
        """Return the column that has this name or alias, or None."""
        if name in self.unreadable and name not in self.columns:
            raise InputError(f"branch {name} {self.unreadable[name]}")
        return name if name in self.columns else self.aliases.get(name)


def refuse_repeated(names: Iterable[str], path: str) -> None:
    """Refuse a table in which two columns have one name, since either could be meant."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{path}: the columns have the name '{name}' twice. Rename one column.")
