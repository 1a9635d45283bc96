"""Hash an object's code and state. Unlike a pickle, the hash stays the same when a script runs again."""

import dis
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
# Class attributes that are bookkeeping of Python or pickle, or that only say where the class was defined.
_INCIDENTAL = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__dataclass_fields__", "__dataclass_params__", "__parameters__", "__orig_bases__"),
}
CACHED_FUNCTION = type(functools.cache(int))
_WRAPPERS = (staticmethod, classmethod, property, functools.cached_property, CACHED_FUNCTION)


def is_users(module: object) -> bool:
    """Return whether a module is a script, a notebook or an uninstalled file, which workers may lack."""
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    if name == "__main__":
        return True
    if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] == "tune_sr":
        return False
    return not file.startswith(_INSTALLED) and not {"site-packages", "dist-packages"} & set(Path(file).parts)


def fingerprint(value: object) -> str:
    digest, waiting = hashlib.sha256(), [value]
    seen: dict[int, tuple[int, object]] = {}  # keeps each object alive, so that no id is reused
    while waiting:
        item = waiting.pop()
        if isinstance(item, bytes | memoryview):
            digest.update(item)
        elif item is None or item is Ellipsis or isinstance(item, str | int | float | complex):
            digest.update(repr(item).encode(errors="backslashreplace") + b",")
        elif id(item) in seen:
            waiting.append(f"as {seen[id(item)][0]}")
        else:
            if not isinstance(item, tuple | frozenset):  # Python may or may not share equal constants
                seen[id(item)] = len(seen), item
            parts = list(_parts(item))
            waiting += [*parts, len(parts), type(item).__name__]
    return digest.hexdigest()[:24]


def _parts(item: Any) -> Iterator[object]:
    torch = sys.modules.get("torch")
    if isinstance(item, types.ModuleType):
        yield item.__name__
        if is_users(item) and item.__name__ != "__main__":  # it is pickled with all that it holds
            yield {name: value for name, value in vars(item).items() if not name.startswith("__")}
    elif isinstance(item, type | types.FunctionType):
        yield from _definition(item)
    elif isinstance(item, types.CodeType):
        yield from (item.co_code, item.co_consts, item.co_names, item.co_varnames)
    elif torch and isinstance(item, torch.Tensor):
        if not torch.nn.parameter.is_lazy(item):
            flat = item.detach().cpu().to_dense().flatten().contiguous()
            yield from (str(item.dtype), tuple(item.shape), item.requires_grad)
            yield flat.view(torch.uint8).numpy()
    elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
        yield from (item.dtype.str, item.shape, np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
    elif isinstance(item, dict):
        for key, value in item.items():
            if not (isinstance(key, str) and key.startswith("_tune_sr_in_eval")):  # a mark of our own
                yield from (None if _is_hook_table(item) else key, value)
    elif isinstance(item, list | tuple):
        yield from item
    elif isinstance(item, set | frozenset):
        yield from sorted(map(fingerprint, item))
    else:
        yield from _state(item)


def _is_hook_table(table: dict[Any, Any]) -> bool:
    """Recognise a module's hooks, whose keys come from a process-wide counter and must not be hashed."""
    key, value = next(iter(table.items()))
    return isinstance(key, int) and callable(value)


def _definition(item: Any) -> Iterator[object]:
    module = sys.modules.get(item.__module__)
    yield item.__qualname__
    if module is not None and not is_users(module):
        yield item.__module__
    elif isinstance(item, type):
        yield item.__bases__
        yield {name: value for name, value in vars(item).items() if name not in _INCIDENTAL}
    else:
        yield from (item.__code__, item.__defaults__, item.__kwdefaults__, item.__closure__)
        yield [item.__globals__[name] for name in _names(item.__code__) if name in item.__globals__]


def _names(code: types.CodeType) -> Iterator[str]:
    """Yield the names of the globals that the code reads. Unlike co_names, this leaves out attributes."""
    yield from (
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _state(item: Any) -> Iterator[object]:
    """Yield what a wrapper or a closure cell holds, or else the state that pickle would store."""
    if isinstance(item, _WRAPPERS):
        yield [getattr(item, name, None) for name in ("__wrapped__", "fget", "func")]
        return
    if isinstance(item, types.CellType):
        with suppress(ValueError):  # the cell is empty
            yield item.cell_contents
        return
    try:
        reduced = item.__reduce_ex__(4)
    except TypeError:  # cloudpickle has its own way with a few such types, which hold no values
        return
    for part in [reduced] if isinstance(reduced, str) else reduced:
        yield list(part) if isinstance(part, Iterator) else part
