"""Find or change the tensors inside lists, tuples and dicts."""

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
    """Return a copy of the containers in which `change` has been applied to each tensor."""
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
        return getattr(value, "_make", type(value))(items)  # a named tuple is built by `_make`
    return value
