"""Hand a batch to a model in the form that its `forward` takes."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tune_sr.data.events import Images, flatten, joined
from tune_sr.data.layout import Layout
from tune_sr.data.summary import DataSummary

Form = Literal["joined", "table", "list", "arguments", "dict", "keywords"]
_ATTRIBUTE = "_tune_sr_calling"
_STORED_TYPES = {"integer": torch.int64, "flag": torch.bool}


@dataclass(frozen=True)
class Calling:
    layout: Layout
    form: Form = "joined"
    as_stored: bool = (
        False  # whole numbers and flags in their own types, rather than as the floats of the cache
    )

    def arguments(self, images: Images) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.form == "table":
            return (flatten(images),), {}
        if self.form == "joined" and not self.as_stored and isinstance(images, Tensor):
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
        if not self.as_stored:
            return parts
        return [
            part.to(_STORED_TYPES.get(kind, part.dtype))
            for part, kind in zip(parts, self.layout.kinds, strict=True)
        ]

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


def candidates(layout: Layout) -> Iterator[Calling]:
    """The ways in which a user's model may want these inputs, the likeliest first."""
    forms: list[Form] = ["joined"]
    if layout.keyed:  # never by position, which could swap two inputs in silence
        forms = ["dict", "keywords", "joined"] if len(layout.names) == 1 else ["dict", "keywords"]
    elif len(layout.names) > 1:
        forms = ["joined", "keywords", "arguments", "list", "dict"]
    elif layout.stacked:
        forms = ["joined", "arguments", "list"]
    if layout.is_table and len(layout.names) > 1:
        forms.insert(1, "table")
    yield from (Calling(layout, form) for form in forms)
    if set(layout.kinds) & set(_STORED_TYPES):
        yield from (Calling(layout, form, as_stored=True) for form in forms if form != "table")


def call(model: nn.Module, images: Images) -> Any:
    calling = vars(model).get(_ATTRIBUTE)
    if calling is None:
        return model(images)
    args, kwargs = calling.arguments(images)
    return model(*args, **kwargs)


def typed(summary: DataSummary, cells: Tensor) -> Images:
    """A batch as the splits give it, from (events, cells)."""
    branches = zip(summary.inputs.branches(cells), summary.input_dtypes, strict=True)
    return joined([branch.to(getattr(torch, dtype)) for branch, dtype in branches])
