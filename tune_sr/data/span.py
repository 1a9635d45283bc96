"""A range of one tree's entries, less those that the cut removes."""

from dataclasses import dataclass

import numpy as np

from tune_sr.data.readers import reading
from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.data.select import Request
from tune_sr.errors import InputError


@dataclass(frozen=True)
class Span:
    tree: Tree
    request: Request
    path: str
    start: int
    kept: np.ndarray  # a flag for each entry from `start` on

    def __len__(self) -> int:
        return int(self.kept.sum())

    @property
    def entries(self) -> np.ndarray:
        return self.start + np.flatnonzero(self.kept)

    def read(self, branch: str) -> np.ndarray | Ragged:
        stop = self.start + len(self.kept)
        with reading(f"{self.path}: branch {branch}, entries {self.start} to {stop - 1}"):
            values = self.tree.read(self.tree.named(branch) or branch, self.start, stop)
            return values if self.kept.all() else values[self.kept]

    def refusal(self, branch: str, event: int | np.integer, problem: str) -> InputError:
        return InputError(f"{self.path}: branch {branch}, entry {self.entries[event]}: {problem}")

    def finite(self, branch: str, values: np.ndarray) -> np.ndarray:
        """As (events, cells) of float32."""
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(values, np.float32).reshape(len(self), -1)
        finite = np.isfinite(values).all(axis=1)
        if not (finite.all() or self.request.lenient):
            problem = (
                "holds NaN or infinity (as float32), or nothing. Mend that event, or remove it with data.cut."
            )
            raise self.refusal(branch, finite.argmin(), problem)
        return values
