"""Define the interface of a set of events, and implement it for the events in the cache."""

import operator
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from tune_sr.data.layout import Layout
from tune_sr.data.selection.pairs import Pair
from tune_sr.data.storage.cache import Hits

Images = Tensor | list[Tensor]


class Batch(NamedTuple):
    inputs: Images
    targets: Images
    weights: Tensor | None = None  # of each event


def joined(branches: list[Tensor]) -> Images:
    """Stack the branches into one tensor. Leave them as a list if they differ in shape or in type."""
    first = branches[0]
    if any(branch.shape[1:] != first.shape[1:] or branch.dtype != first.dtype for branch in branches[1:]):
        return branches
    return torch.stack(branches, dim=1) if len(branches) > 1 else branches[0]


def flatten(images: Images) -> Tensor:
    """Return the images as one tensor of (events, cells), in the order of the layout."""
    if isinstance(images, Tensor):
        return images.flatten(1) if images.ndim > 1 else images[:, None]
    return torch.cat([flatten(part) for part in images], dim=1)


def each(images: Any, change: Any) -> Any:
    return change(images) if isinstance(images, Tensor) else [change(part) for part in images]


class Events(Dataset[tuple[Images, Images]], ABC):
    """Pairs of inputs and targets in physical units. An index gives one event, and a slice a batch."""

    layouts: tuple[Layout, Layout]
    _is_weighted = False
    _groups: np.ndarray | None = None  # entries with one number here lie in one split
    _passed_over: str | None = None  # a warning about parts of the items that are not used

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _batch(self, indices: np.ndarray) -> Batch: ...

    def _weights(self, indices: np.ndarray) -> np.ndarray:
        weights = self._batch(indices).weights if self._is_weighted else None
        return np.ones(len(indices)) if weights is None else weights.double().numpy()

    def _cells_and_hits(self, indices: np.ndarray) -> tuple[np.ndarray, Hits]:
        inputs, targets = (flatten(side).float().numpy() for side in self._batch(indices)[:2])
        return inputs, Hits.of(targets)

    def _hits(self, indices: np.ndarray) -> tuple[Hits, Hits]:
        inputs, targets = self._cells_and_hits(indices)
        return Hits.of(inputs), targets

    def _conditions(self, indices: np.ndarray) -> np.ndarray:
        return np.zeros((len(indices), 0), np.float32)

    def _extras(self, indices: np.ndarray) -> dict[str, Tensor]:
        return {}

    def _digests(self) -> list[str]:
        """Return digests of the inputs, the targets and any conditions, if every read gives the same."""
        return []

    def _labels(self, indices: np.ndarray) -> np.ndarray:
        return flatten(self._batch(indices).targets).numpy()[:, 0]

    def __getitem__(self, index: int | slice) -> tuple[Images, Images]:
        if isinstance(index, slice):
            return self._batch(np.arange(*index.indices(len(self))))[:2]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no event {index} among {len(self)}")
        inputs, targets, _ = self._batch(np.array([operator.index(index) % len(self)]))
        return each(inputs, lambda batch: batch[0]), each(targets, lambda batch: batch[0])


class FileEvents(Events):
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        inputs = pair.inputs.layout
        if pair.conditions is not None:
            inputs = inputs.with_conditions(pair.conditions.layout)
        self.layouts = (inputs, pair.targets.layout)
        self._is_weighted = pair.weights is not None

    def __len__(self) -> int:
        return len(self._pair.inputs)

    def _batch(self, indices: np.ndarray) -> Batch:
        sides = [side.dense(indices) for side in (self._pair.inputs, self._pair.targets)]
        if self._pair.conditions is not None:
            sides[0] = np.hstack([sides[0], self._conditions(indices)])
        inputs, targets = (self.layouts[n].shaped(torch.from_numpy(side)) for n, side in enumerate(sides))
        weights = torch.from_numpy(self._weights(indices)).float() if self._is_weighted else None
        return Batch(each(inputs, Tensor.contiguous), each(targets, Tensor.contiguous), weights)

    def _weights(self, indices: np.ndarray) -> np.ndarray:
        weights = self._pair.weights
        return np.ones(len(indices)) if weights is None else weights.column[indices]

    def _cells_and_hits(self, indices: np.ndarray) -> tuple[np.ndarray, Hits]:
        return self._pair.inputs.dense(indices), self._pair.targets.hits(indices)

    def _hits(self, indices: np.ndarray) -> tuple[Hits, Hits]:
        return self._pair.inputs.hits(indices), self._pair.targets.hits(indices)

    def _conditions(self, indices: np.ndarray) -> np.ndarray:
        conditions = self._pair.conditions
        return super()._conditions(indices) if conditions is None else conditions.dense(indices)

    def _extras(self, indices: np.ndarray) -> dict[str, Tensor]:
        if (extras := self._pair.extras) is None:
            return {}
        layout = extras.layout
        named = zip(layout.names, layout.branches(extras.dense(indices)), layout.kinds, strict=True)
        return {
            name: torch.from_numpy(values.astype(np.int64 if kind == "integer" else np.float32))
            for name, values, kind in named
        }

    def _digests(self) -> list[str]:
        sides = self._pair.inputs, self._pair.targets, self._pair.conditions
        return [side.digest for side in sides if side is not None]

    def _labels(self, indices: np.ndarray) -> np.ndarray:
        return self._pair.targets.dense(indices)[:, 0]
