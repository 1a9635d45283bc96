"""Read a range of one tree's entries, without those that the cut removes."""

from dataclasses import dataclass

import numpy as np

from tune_sr.data.decoding.precision import FLOAT32_MAX, loses_differences
from tune_sr.data.readers import reading
from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.data.selection.request import Request
from tune_sr.errors import InputError


@dataclass(frozen=True)
class EntryRange:
    tree: Tree
    request: Request
    path: str
    start: int
    kept: np.ndarray  # a flag for each entry from `start` on

    def __len__(self) -> int:
        return int(self.kept.sum())

    @property
    def indices(self) -> np.ndarray:
        return self.start + np.flatnonzero(self.kept)

    def read(self, branch: str, fill: float = np.nan) -> np.ndarray | Ragged:
        stop = self.start + len(self.kept)
        with reading(f"{self.path}: branch {branch}, entries {self.start} to {stop - 1}"):
            values = self.tree.read_filled(self.tree.named(branch) or branch, self.start, stop, fill)
            return values if self.kept.all() else values[self.kept]

    def refusal(self, branch: str, event: int | np.integer, problem: str) -> InputError:
        return InputError(f"{self.path}: branch {branch}, entry {self.indices[event]}: {problem}")

    def finite(self, branch: str, values: np.ndarray) -> np.ndarray:
        """Return the values as (events, cells) of float32, or refuse what that type cannot hold."""
        values = values.reshape(len(self), -1)
        if not self.request.lenient and loses_differences(values, is_target=self.request.role == "numbers"):
            raise InputError(
                f"{self.path}: branch {branch} has values that differ only beyond the seven digits of "
                "float32, in which networks compute. Subtract their common part in the file, give tiny "
                f"values a smaller unit, or leave the branch out of {self.request.key}."
            )
        if values.dtype.itemsize > 4 and values.dtype.kind == "f" and self.request.role == "features":
            # The largest double marks a missing value, as the largest float does.
            values = np.where(np.isfinite(values), values.clip(-FLOAT32_MAX, FLOAT32_MAX), values)
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(values, np.float32)
        finite = np.isfinite(values).all(axis=1)
        if not (finite.all() or self.request.lenient):
            problem = (
                "holds NaN or infinity (as float32), or nothing. Mend that event, or remove it with data.cut."
            )
            raise self.refusal(branch, finite.argmin(), problem)
        return values
