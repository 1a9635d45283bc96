"""Events as tensors, from the cache or from a user's Dataset."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, default_collate

from tune_sr.data.cache import Hits
from tune_sr.data.layout import Layout
from tune_sr.data.pairs import Pair
from tune_sr.errors import InputError, listing, suggest
from tune_sr.spec.data import Data

Images = Tensor | list[Tensor]


def flatten(images: Images) -> Tensor:
    """(events, cells), in the order of the layout."""
    if isinstance(images, Tensor):
        return images.flatten(1) if images.ndim > 1 else images[:, None]
    return torch.cat([flatten(part) for part in images], dim=1)


def each(images: Any, change: Any) -> Any:
    return change(images) if isinstance(images, Tensor) else [change(part) for part in images]


class Events(Dataset[tuple[Images, Images]], ABC):
    """Pairs of inputs and targets in physical units. An index gives one event, and a slice a batch."""

    layouts: tuple[Layout, Layout]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _take(self, indices: np.ndarray) -> tuple[Images, Images]: ...

    def _hits(self, indices: np.ndarray) -> tuple[Hits, Hits]:
        inputs, targets = self._take(indices)
        return Hits.of(flatten(inputs).float().numpy()), Hits.of(flatten(targets).float().numpy())

    def _labels(self, indices: np.ndarray) -> np.ndarray:
        return flatten(self._take(indices)[1]).numpy()[:, 0]

    def __getitem__(self, index: int | slice) -> tuple[Images, Images]:
        if isinstance(index, slice):
            return self._take(np.arange(*index.indices(len(self))))
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no event {index} among {len(self)}")
        inputs, targets = self._take(np.array([operator.index(index) % len(self)]))
        return each(inputs, lambda batch: batch[0]), each(targets, lambda batch: batch[0])


class FileEvents(Events):
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self.layouts = (pair.inputs.layout, pair.targets.layout)

    def __len__(self) -> int:
        return len(self._pair.inputs)

    def _take(self, indices: np.ndarray) -> tuple[Images, Images]:
        sides = (self._pair.inputs, self._pair.targets)
        inputs, targets = (side.layout.shaped(torch.from_numpy(side.dense(indices))) for side in sides)
        return each(inputs, Tensor.contiguous), each(targets, Tensor.contiguous)

    def _hits(self, indices: np.ndarray) -> tuple[Hits, Hits]:
        return self._pair.inputs.hits(indices), self._pair.targets.hits(indices)

    def _labels(self, indices: np.ndarray) -> np.ndarray:
        return self._pair.targets.dense(indices)[:, 0]


class DatasetEvents(Events):
    def __init__(self, dataset: Any, name: str, settings: Data) -> None:
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, a) for a in ("__len__", "__getitem__")
        ):
            raise InputError(
                f"{name}: must return a Dataset with __len__ and __getitem__, so that it can be split."
            )
        if not len(dataset):
            raise InputError(f"{name}: returned a Dataset without events.")
        self._dataset, self._name = dataset, name
        self._keys = {"input_key": settings.input_key, "target_key": settings.target_key}
        inputs, targets = self._take(np.array([0]))
        self.layouts = (_layout(inputs, settings.input_key), _layout(targets, settings.target_key))

    def __len__(self) -> int:
        return len(self._dataset)

    def _take(self, indices: np.ndarray) -> tuple[Images, Images]:
        items = [self._sides(self._dataset[index]) for index in indices.tolist() or [0]]
        try:
            inputs, targets = (_as_images(side, len(indices)) for side in default_collate(items))
        except (TypeError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{self._name}: the items {listing(indices, 5)} do not make a batch ({str(error)[:200]}). "
                "Inputs and targets must be numbers, arrays, tensors or lists of them, of the same "
                "shapes in all items."
            ) from None
        return inputs, targets

    def _sides(self, item: Any) -> tuple[Any, ...]:
        if isinstance(item, Mapping):
            for setting, key in self._keys.items():
                if key not in item:
                    raise InputError(
                        f"{self._name}: its items have no '{key}'. Set data.{setting}. {suggest(key, item)}"
                    )
            return tuple(item[key] for key in self._keys.values())
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(f"{self._name}: each item must be a tuple (inputs, target) or a dict.")
        return tuple(item[:2])


def _as_images(batch: Any, events: int) -> Images:
    """As from files: float32, and one tensor unless the layers differ in shape."""
    if isinstance(batch, Tensor):
        return (batch.float() if batch.is_floating_point() else batch)[:events]
    if not isinstance(batch, list | tuple) or not all(isinstance(part, Tensor) for part in batch):
        raise TypeError("they hold texts or nested containers")
    parts = each(batch, lambda part: _as_images(part, events))
    return torch.stack(parts, dim=1) if len({part.shape for part in parts}) == 1 else parts


def _layout(batch: Images, name: str) -> Layout:
    if isinstance(batch, Tensor):
        return Layout((name,), (tuple(batch.shape[1:]),))
    names = tuple(f"{name}_L{n + 1}" for n in range(len(batch)))
    return Layout(names, tuple(tuple(part.shape[1:]) for part in batch))
