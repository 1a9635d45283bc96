"""Hand a batch to a model in the form that its `forward` takes."""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tune_sr.data.layout import Layout
from tune_sr.data.loading.events import Images, flatten, joined
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.support.nested import tensors_in

Form = Literal["joined", "table", "list", "arguments", "dict", "keywords"]
_ATTRIBUTE = "_tune_sr_calling"
_STORED_TYPES = {"integer": torch.int64, "flag": torch.bool}


@dataclass(frozen=True)
class Calling:
    layout: Layout
    form: Form = "joined"
    # whole numbers and flags in their own types, rather than as the floats of the cache
    as_stored: bool = False
    squeezed: bool = False  # a branch of single numbers as (events,), rather than as (events, 1)

    def arguments(self, images: Images) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.form == "table":
            return (flatten(images),), {}
        if self.form == "joined" and not (self.as_stored or self.squeezed) and isinstance(images, Tensor):
            return (images,), {}
        parts = self._parts(images)
        if self.form == "joined":
            alike = len(parts) > 1 and len(set(self.layout.shapes)) == 1
            return (torch.stack(parts, dim=1) if alike else joined(parts),), {}
        if self.form in ("list", "arguments"):
            return ((parts,) if self.form == "list" else tuple(parts)), {}
        named = dict(zip(self.layout.names, parts, strict=True))
        return ((named,), {}) if self.form == "dict" else ((), named)

    def _parts(self, images: Images) -> list[Tensor]:
        parts = images
        if isinstance(parts, Tensor):
            parts = list(parts.unbind(1)) if len(self.layout.names) > 1 or self.layout.stacked else [parts]
        if self.squeezed:
            with_shapes = zip(parts, self.layout.shapes, strict=True)
            parts = [part[:, 0] if shape == (1,) else part for part, shape in with_shapes]
        if not self.as_stored:
            return parts
        with_kinds = zip(parts, self.layout.kinds, strict=True)
        return [part.to(_STORED_TYPES.get(kind, part.dtype)) for part, kind in with_kinds]

    def binds_to(self, model: nn.Module, example: Images) -> bool:
        args, kwargs = self.arguments(example)
        try:
            inspect.signature(model.forward).bind(*args, **kwargs)
        except TypeError:
            return False
        except ValueError:  # TorchScript has no signature
            return True
        return True

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self


def candidates(layout: Layout, model: nn.Module) -> list[Calling]:
    """Return the ways in which a user's model may take these inputs, the likeliest first."""
    stored = (False, True) if set(layout.kinds) & set(_STORED_TYPES) else (False,)
    squeezed = (False, True) if (1,) in layout.shapes and layout.kinds and len(layout.names) > 1 else (False,)
    ways = itertools.product(_forms(layout, _parameters(model)), stored, squeezed)
    return [Calling(layout, *way) for way in ways if way[0] != "table" or not any(way[1:])]


def _parameters(model: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(model.forward).parameters)
    except ValueError:  # TorchScript has no signature
        return []


def _forms(layout: Layout, parameters: list[str]) -> list[Form]:
    names = layout.names
    if len(names) > 1 and set(names) <= set(parameters):
        return ["keywords"]
    if layout.keyed:  # never by position, which could swap two inputs in silence
        return ["dict", "keywords", "joined"] if len(names) == 1 else ["dict", "keywords"]
    if len(names) == 1:
        return ["joined", "arguments", "list"] if layout.stacked else ["joined"]
    forms: list[Form] = ["joined", "table"] if layout.is_table else ["joined"]
    if all(parameters.index(name) == place for place, name in enumerate(names) if name in parameters):
        forms.append("arguments")
    return [*forms, "keywords", "list", "dict"]


def call(model: nn.Module, images: Images) -> Any:
    """Run the model on a batch, and return all that it returns."""
    args, kwargs = arguments_for(model, images)
    return with_batch_axis(model(*args, **kwargs), images)


def arguments_for(model: nn.Module, images: Images) -> tuple[tuple[Any, ...], dict[str, Any]]:
    calling = vars(model).get(_ATTRIBUTE)
    return calling.arguments(images) if calling else ((images,), {})


class Arguments(tuple[Any, ...]):
    """The inputs of a model that takes several arguments. A step may unpack them with * or with **."""

    names: tuple[str, ...]  # empty if they are passed by position

    def keys(self) -> tuple[str, ...]:
        if not self.names:
            raise TypeError("the model takes its inputs by position. Write model(*inputs)")
        return self.names

    def __getitem__(self, key: Any) -> Any:
        return dict(zip(self.keys(), self, strict=True))[key] if isinstance(key, str) else tuple(self)[key]


def inputs_for(model: nn.Module, images: Images) -> Any:
    """Return a batch as the model takes it: its one argument, or `Arguments` in the order of `forward`."""
    args, kwargs = arguments_for(model, images)
    if len(args) == 1:
        return args[0]
    names = tuple(dict.fromkeys(name for name in (*_parameters(model), *kwargs) if name in kwargs))
    inputs = Arguments(args or (kwargs[name] for name in names))
    inputs.names = names
    return inputs


def unpack_arguments(model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A forward pre-hook with which the model also takes `Arguments` as they are."""
    if not args or not isinstance(inputs := args[0], Arguments):
        return args, kwargs
    return (args[1:], {**inputs, **kwargs}) if inputs.names else ((*inputs, *args[1:]), kwargs)


def with_batch_axis(returned: Any, images: Images) -> Any:
    """Restore the batch axis of a single event's output, if the model has squeezed it away."""
    if isinstance(returned, Tensor) and next(tensors_in(images)).shape[0] == 1 and returned.shape[:1] != (1,):
        return returned[None]
    return returned


def typed(summary: DataSummary, cells: Tensor) -> Images:
    """Convert (events, cells) to the shapes and types in which the splits give their inputs."""
    branches = zip(summary.inputs.branches(cells), summary.input_dtypes, strict=True)
    return joined([branch.to(getattr(torch, dtype)) for branch, dtype in branches])
