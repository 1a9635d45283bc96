"""Save and load what a user's module holds outside its state dict.

That is every tensor, array, number and text among its attributes and its non-persistent buffers, also inside
lists, dicts and plain objects. The saved form is a tree of (kind, content) pairs, which loads with
`weights_only=True`. Whatever is not data, such as a function, keeps the value that the module was built with.
"""

import copy
import re
import sys
from collections import deque
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Saved = tuple[str, Any]
Attributes = dict[str, dict[str, Saved]]  # by the module's name, and then by the attribute's

_KEEP: Saved = ("keep", None)
_PLAIN = (int, float, complex, bool, str, type(None))
_BOOKKEEPING = frozenset(vars(nn.Module()))
_ABOUT_THE_MACHINE = re.compile("device|cuda|gpu", re.IGNORECASE)  # another machine has its own value


def save_attributes(model: nn.Module) -> Attributes:
    """Return the attributes of all the model's modules, with their tensors on the CPU."""
    saver = _Saver(model)
    found = {name: saver.of_module(module) for name, module in model.named_modules()}
    return {name: own for name, own in found.items() if own}


def load_attributes(model: nn.Module, saved: Attributes, device: torch.device | None = None) -> None:
    """Give the model copies of saved attributes. A tensor that it does not have yet goes to `device`."""
    modules = dict(model.named_modules())
    for name, own in copy.deepcopy(saved).items():
        if name in modules:
            _load_into(modules[name], own, device)


class _Saver:
    def __init__(self, model: nn.Module) -> None:
        self._open = set(map(id, model.modules()))  # objects to skip: saved elsewhere, or being saved
        tensors = [one for one in model.state_dict(keep_vars=True).values() if isinstance(one, Tensor)]
        self._in_state_dict = set(map(_memory_of, tensors))

    def of_module(self, module: nn.Module) -> dict[str, Saved]:
        own = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
        if type(module).__module__.startswith("torch."):  # torch's own flags and sizes
            own = {name: one for name, one in own.items() if isinstance(one, Tensor | np.ndarray | float)}
        tensors = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        return self._of_fields(own | tensors)

    def _of_fields(self, fields: dict[str, Any]) -> dict[str, Saved]:
        nodes = {
            name: self._node(value)
            for name, value in fields.items()
            if not name.startswith("_tune_sr")
            and not (type(value) in _PLAIN and _ABOUT_THE_MACHINE.search(name))
        }
        return {name: node for name, node in nodes.items() if node is not _KEEP}

    def _node(self, value: Any) -> Saved:
        if type(value) in _PLAIN:
            return "plain", value
        if isinstance(value, Tensor):
            is_saved = nn.parameter.is_lazy(value) or _memory_of(value) in self._in_state_dict
            is_plain = type(value) in (Tensor, nn.Parameter)
            return ("tensor", value.detach().cpu()) if is_plain and not is_saved else _KEEP
        if isinstance(value, np.ndarray | np.generic):
            with suppress(TypeError, ValueError):  # torch has no type for texts and objects
                kind = "array" if isinstance(value, np.ndarray) else "scalar"
                return kind, torch.from_numpy(np.array(value, order="C"))
            return _KEEP
        if id(value) in self._open:
            return _KEEP
        self._open.add(id(value))
        node = self._container(value)
        self._open.remove(id(value))
        return node

    def _container(self, value: Any) -> Saved:
        if isinstance(value, list | tuple | deque | set):
            kind = "tuple" if isinstance(value, tuple) else "set" if isinstance(value, set) else "list"
            items = [self._node(item) for item in value]
            return _KEEP if items and all(item is _KEEP for item in items) else (kind, items)
        if isinstance(value, dict):
            return "dict", {key: self._node(item) for key, item in value.items() if _is_plain_key(key)}
        if isinstance(value, nn.Module):  # one that is kept in a plain list, and so is not registered
            return "object", self.of_module(value) | self._of_fields(dict(value.named_children()))
        return ("object", self._of_fields(vars(value))) if _holds_data(value) else _KEEP


def _holds_data(value: Any) -> bool:
    """Return False for code, and for the machinery of Python, torch and this package, such as a logger."""
    module = type(value).__module__
    if isinstance(value, SimpleNamespace) or module.startswith("torch.distributions"):
        return True
    is_machinery = module.partition(".")[0] in (*sys.stdlib_module_names, "torch", "tune_sr")
    return hasattr(value, "__dict__") and not (is_machinery or isinstance(value, type | Enum))


def _memory_of(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views."""
    has_storage = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return (tensor.untyped_storage().data_ptr() if has_storage else 0) or id(tensor)


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in _PLAIN


class _NotBuilt(Exception):
    """A saved container held something other than data, in a place that the new model does not have."""


_ABSENT = object()


def _load_into(owner: Any, saved: dict[str, Saved], device: torch.device | None) -> None:
    registries = (owner._parameters, owner._buffers, owner._modules) if isinstance(owner, nn.Module) else ()
    for name, node in saved.items():
        holder = next((one for one in registries if name in one), vars(owner))
        with suppress(_NotBuilt, TypeError):  # a read-only container raises the latter
            holder[name] = _value(node, dict(holder.items()).get(name, _ABSENT), device)


def _value(node: Saved, built: Any, device: torch.device | None) -> Any:
    """Return the saved value. `built` is what the new model has in its place."""
    kind, content = node
    if kind == "plain":
        return content
    if kind == "tensor":
        tensor = content.to(built.device if isinstance(built, Tensor) else device)
        return nn.Parameter(tensor, built.requires_grad) if isinstance(built, nn.Parameter) else tensor
    if kind in ("array", "scalar"):
        return content.numpy() if kind == "array" else content.numpy()[()]
    if kind == "dict":
        merged = built if isinstance(built, dict) else {}  # in place, since several modules may share it
        for key in [key for key in merged if _is_plain_key(key) and key not in content]:
            del merged[key]
        for key, item in content.items():
            merged[key] = _value(item, merged.get(key, _ABSENT), device)
        return merged
    if kind in ("list", "tuple", "set"):
        return _sequence(kind, content, built, device)
    if built is _ABSENT or (kind == "object" and not hasattr(built, "__dict__")):
        raise _NotBuilt
    if kind == "object":
        _load_into(built, content, device)
    return built


def _sequence(kind: str, nodes: list[Saved], built: Any, device: torch.device | None) -> Any:
    before = dict(enumerate(built)) if isinstance(built, list | tuple | deque) else {}
    items = [_value(node, before.get(place, _ABSENT), device) for place, node in enumerate(nodes)]
    if kind == "list" and isinstance(built, list | deque):
        built.clear()
        built.extend(items)
        return built
    if kind == "tuple":
        return getattr(built, "_make", torch.Size if isinstance(built, torch.Size) else tuple)(items)
    return set(items) if kind == "set" else items
