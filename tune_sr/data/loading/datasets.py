"""Read events from a user's Dataset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from tune_sr.data.layout import Layout
from tune_sr.data.loading.events import Batch, Events, Images, each, joined
from tune_sr.data.selection.identifiers import EVENT_NUMBER
from tune_sr.errors import InputError, listing, suggest
from tune_sr.spec.data import Data

_LOOKED_AT = 8  # items, to tell a weight from an item's number


class DatasetEvents(Events):
    def __init__(self, dataset: Any, name: str, settings: Data, weight: object) -> None:
        """Inspect the first item. `weight` is the value of `data.weight` for this Dataset."""
        is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not is_indexable:
            raise InputError(
                f"{name}: must return a Dataset with __len__ and __getitem__, so that it can be split."
            )
        if not len(dataset):
            raise InputError(f"{name}: returned a Dataset without events.")
        self._dataset, self._name, self._settings = dataset, name, settings
        item = dataset[0]
        first = self._sides(item)
        self._weight_key = self._find_weight(item, weight)
        self._is_weighted = self._weight_key is not None
        self._latest: tuple[np.ndarray, dict[str, Tensor]] | None = None  # the last batch's items and extras
        self._check_extras(item)
        self.group_key = self._find_group(item, settings.group)
        self._input_keys = list(first[0]) if isinstance(first[0], Mapping) else None
        inputs, targets = self._collated([first], np.array([0]))
        parts = len(first[0]) if isinstance(first[0], list | tuple) and isinstance(inputs, Tensor) else 0
        input_name = settings.input_key if isinstance(settings.input_key, str) else ""
        input_layout = replace(_layout(inputs, input_name, self._input_keys), stacked=parts)
        self.layouts = (input_layout, _layout(targets, settings.target_key))

    def __len__(self) -> int:
        return len(self._dataset)

    def _find_weight(self, item: Any, setting: object) -> str | int | None:
        """Return the key or the index of the weight in an item, or None if it has none."""
        if setting is False:
            return None
        if isinstance(item, Mapping):
            if setting is not None:
                self._field(item, "weight", str(setting))
            key = str(setting or "weight")
            return key if key in item and (setting or _is_number(item[key])) else None
        if len(item) < 3:
            if setting is not None:
                raise InputError(
                    f"data.weight: the items of {self._name} have no third part. Add the weight there."
                )
            return None
        if len(item) == 3 and _is_number(item[2]) and not self._third_is_index():
            return 2
        self._passed_over = (
            f"the items of {self._name} have {len(item)} parts, and only the first two are used. "
            "A third is the event's weight if it is one number, and the last."
        )
        return None

    def _find_group(self, item: Any, setting: object) -> str | None:
        """Return the key of an item's event number, or the one that `data.group` names."""
        if setting and not isinstance(item, Mapping):
            raise InputError(f"data.group: names a key, but the items of {self._name} are not dicts.")
        if setting:
            self._field(item, "group", str(setting))
            return str(setting)
        keys = item if isinstance(item, Mapping) and setting is None else ()
        return next((key for key in keys if EVENT_NUMBER.fullmatch(str(key)) and _is_number(item[key])), None)

    def _check_extras(self, item: Any) -> None:
        names, keys = self._settings.extras or [], self._settings.input_key
        if names and not isinstance(item, Mapping):
            raise InputError(f"data.extras: names keys, but the items of {self._name} are not dicts.")
        for name in names:
            self._field(item, "extras", name)
            if name in ([keys] if isinstance(keys, str) else keys):
                raise InputError(f"data.extras: {name} is an input, but the model is not to see an extra.")

    def _extras_of(self, items: list[Any]) -> dict[str, Tensor]:
        found = {}
        for name in self._settings.extras or []:
            try:
                values = default_collate([item[name] for item in items])
                found[name] = values.float() if values.is_floating_point() else values.long()
            except (TypeError, RuntimeError, KeyError, AttributeError):
                raise InputError(
                    f"data.extras: '{name}' must be a number, an array or a tensor of one shape in all items "
                    f"of {self._name}."
                ) from None
        return found

    def _extras(self, indices: np.ndarray) -> dict[str, Tensor]:
        """Return the extras of the batch that was just read, since another read may augment otherwise."""
        if not self._settings.extras:
            return {}
        if self._latest is None or not np.array_equal(self._latest[0], indices):
            self._batch(indices)
        assert self._latest is not None
        return {name: values.clone() for name, values in self._latest[1].items()}

    def _third_is_index(self) -> bool:
        thirds = [np.asarray(self._dataset[n][2]).item() for n in range(min(_LOOKED_AT, len(self)))]
        return all(type(third) is int for third in thirds) and len(set(thirds)) == len(thirds) > 1

    def _field(self, item: Mapping[str, Any], setting: str, key: str) -> Any:
        if key not in item:
            raise InputError(
                f"{self._name}: its items have no '{key}'. Set data.{setting}. {suggest(key, item)}"
            )
        return item[key]

    def _sides(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            keys = self._settings.input_key
            if isinstance(keys, str):
                inputs = self._field(item, "input_key", keys)
            else:
                inputs = {key: self._field(item, "input_key", key) for key in keys}
            return inputs, self._field(item, "target_key", self._settings.target_key)
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(f"{self._name}: each item must be a tuple (inputs, target) or a dict.")
        return item[0], item[1]

    def _batch(self, indices: np.ndarray) -> Batch:
        return self.batch_with_groups(indices)[0]

    def own_items(self, indices: np.ndarray) -> Any:
        """Return these items as a DataLoader collates them."""
        return default_collate([self._dataset[index] for index in indices.tolist()])

    def batch_with_groups(self, indices: np.ndarray) -> tuple[Batch, list[Any]]:
        """Return these items as a batch, and each one's value under `group_key` if there is such a key."""
        items = [self._dataset[index] for index in indices.tolist() or [0]]
        inputs, targets = self._collated([self._sides(item) for item in items], indices)
        self._latest, weights = (indices, self._extras_of(items)), None
        if self._weight_key is not None:
            weights = torch.tensor([np.asarray(item[self._weight_key], np.float64).item() for item in items])
            weights = weights[: len(indices)]
        groups = [np.asarray(item[self.group_key]).item() for item in items] if self.group_key else []
        return Batch(_as_images(inputs), _as_images(targets), weights), groups

    def _collated(self, sides: list[tuple[Any, Any]], indices: np.ndarray) -> tuple[Images, Images]:
        """Collate the inputs and the targets, each into a tensor or a list of tensors."""
        try:
            inputs, targets = default_collate(sides)
            if self._input_keys:
                inputs = [inputs[key] for key in self._input_keys]
            inputs, targets = _checked(inputs, len(indices)), _checked(targets, len(indices))
            return inputs if self._input_keys else _stacked(inputs), _stacked(targets, promote=True)
        except (TypeError, RuntimeError, ValueError, KeyError) as error:
            raise InputError(
                f"{self._name}: the items {listing(indices, 5)} do not make a batch ({str(error)[:200]}). "
                "Inputs and targets must be numbers, arrays, tensors or lists of them, of the same "
                "shapes in all items. Inputs may also be a dict of them."
            ) from None


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.reshape(-1).shape == (1,)
    return isinstance(value, int | float | np.number | np.bool_)


def _checked(batch: Any, events: int) -> Images:
    """Require tensors, and keep the first `events` rows. Floats become float32, as they do from files."""
    if isinstance(batch, Tensor):
        return (batch.float() if batch.is_floating_point() else batch)[:events]
    if not isinstance(batch, list | tuple) or not all(isinstance(part, Tensor) for part in batch):
        raise TypeError("they hold texts or nested containers")
    return each(batch, lambda part: _checked(part, events))


def _stacked(batch: Images, *, promote: bool = False) -> Images:
    """Stack parts of one shape and type as the layers of one image. With `promote`, types may differ."""
    if isinstance(batch, Tensor) or len({part.shape for part in batch}) > 1:
        return batch
    return torch.stack(batch, dim=1) if promote or len({part.dtype for part in batch}) == 1 else batch


def _as_images(batch: Images) -> Images:
    return batch if isinstance(batch, Tensor) else joined(batch)


def _layout(batch: Images, name: str, keys: list[str] | None = None) -> Layout:
    if isinstance(batch, Tensor):
        return Layout((name,), (tuple(batch.shape[1:]),))
    names = tuple(map(str, keys or (f"{name}_L{n + 1}" for n in range(len(batch)))))
    return Layout(names, tuple(tuple(part.shape[1:]) for part in batch), keyed=bool(keys))
