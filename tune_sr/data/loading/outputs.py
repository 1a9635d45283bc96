"""Tell a model's first output, which the task scores, from the further ones that it may return beside it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from tune_sr.data.loading.calling import call, with_batch_axis
from tune_sr.data.loading.events import Images


def _by_name(returned: Any, is_layered: bool) -> dict[str, Any]:
    if isinstance(returned, Mapping) and returned:
        return {str(name): value for name, value in returned.items()}
    is_sequence = isinstance(returned, list | tuple) and len(returned) > 0
    if not is_sequence or (is_layered and isinstance(returned[0], Tensor)):
        return {"": returned}
    names = getattr(returned, "_fields", None) or [f"output_{place}" for place in range(len(returned))]
    return dict(zip(names, returned, strict=True))


def first_output(returned: Any, *, is_layered: bool = False) -> Any:
    """Return the first item of a tuple, a list or a dict, and anything else as it is.

    `is_layered` says that the targets are images of different sizes. A list of tensors is then one output.
    """
    return next(iter(_by_name(returned, is_layered).values()))


def with_first_output(returned: Any, first: Any) -> Any:
    """Return a copy of what a model returned, with `first` in place of its first output."""
    if isinstance(returned, Mapping) and returned:
        changed: Any = copy.copy(returned) if isinstance(returned, dict) else dict(returned)
        changed[next(iter(returned))] = first
        return changed
    if isinstance(returned, list | tuple) and returned:
        return getattr(returned, "_make", type(returned))([first, *returned[1:]])
    return first


def further_outputs(returned: Any, *, is_layered: bool = False) -> dict[str, Tensor]:
    """Return the tensors after the first output, named by their keys or fields, or else as output_1, ..."""
    found: dict[str, Tensor] = {}
    for name, value in list(_by_name(returned, is_layered).items())[1:]:
        for own, tensor in _named_tensors(name, value):
            while own in found:
                own += "_"
            found[own] = tensor
    return found


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(f"{name}_{key}", item)


def scored_output(model: nn.Module, images: Images, *, is_layered: bool = False) -> Any:
    """Run the model on a batch, and return its first output."""
    return with_batch_axis(first_output(call(model, images), is_layered=is_layered), images)


def outputs_of_events(model: nn.Module, images: Images) -> dict[str, Tensor]:
    """Run the model on several events. Return its first output under "", and others with a row for each."""
    returned = call(model, images)
    first = first_output(returned)
    further = further_outputs(returned).items()
    return {"": first} | {
        name: one for name, one in further if one.shape[:1] == first.shape[:1] and one.numel()
    }
