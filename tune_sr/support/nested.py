"""The tensors inside lists, tuples and dicts."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """The same containers, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        changed = {key: map_tensors(item, change) for key, item in value.items()}
        if hasattr(value, "_metadata"):  # a state dict, with the versions of its modules
            changed = OrderedDict(changed)
            vars(changed).update(vars(value))
        return changed
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return getattr(value, "_make", type(value))(items)  # a named tuple has its own way
    return value
