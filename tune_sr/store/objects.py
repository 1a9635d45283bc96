"""Pickle the objects in a Python caller's space, so that other processes and nodes can use them."""

import copy
import functools
import pickle
import sys
import tempfile
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle

from tune_sr.data.storage.cache_folder import adding_to_cache, cache_root, hold_for_good
from tune_sr.errors import InputError, SearchError
from tune_sr.spec.usercode import Bundle, sha256_of
from tune_sr.store.fingerprint import CACHED_FUNCTION, fingerprint, is_users
from tune_sr.support.urls import HiddenUrls, hidden, usable

_FILE = "object.pickle"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MOST_REMEMBERED = 16

# The objects that this process has supplied, by fingerprint, so that loaded models have the caller's classes.
_supplied: OrderedDict[str, object] = OrderedDict()


def folder_in_cache(bundle: Bundle) -> Path:
    folder = cache_root() / f"code-{bundle.digest}"
    hold_for_good(folder)
    return folder


def bundle_object(name: str, value: object, urls: HiddenUrls | None = None) -> Bundle:
    """Pickle an object into the cache. With `urls`, the tokens of the URLs in it stay out of the pickle."""
    try:
        value = _plain_copy(value) if hasattr(value, "state_dict") and not isinstance(value, type) else value
        mark = fingerprint(value)
        with adding_to_cache() as cache, tempfile.TemporaryDirectory(dir=cache) as folder:
            path = Path(folder, _FILE)
            _dump(value, path, urls)
            bundle = Bundle("", None, {_FILE: sha256_of(path)}, mark, _PYTHON)
            root = folder_in_cache(bundle)
            root.mkdir(exist_ok=True)
            path.replace(root / _FILE)
    except (InputError, SearchError):
        raise
    except (pickle.PicklingError, TypeError, RuntimeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{name} cannot be sent to the workers ({error}). Keep open files, locks and the like out of it "
            "and out of the globals that it uses, or give a function that makes it."
        ) from None
    if callable(value):
        _supplied[mark] = value
        while len(_supplied) > _MOST_REMEMBERED:
            _supplied.popitem(last=False)
    return replace(bundle, root=str(root))


def _plain_copy(module: Any) -> Any:
    """Copy a module to the CPU, without its compile or parallel wrappers and torch's pruning masks."""
    from torch import Tensor, nn
    from torch.nn.utils import prune

    from tune_sr.compression.parts import mark_eval_modes

    if not isinstance(module, nn.Module):
        return module
    while hasattr(module, "_orig_mod") or isinstance(
        module, nn.DataParallel | nn.parallel.DistributedDataParallel
    ):
        module = module._orig_mod if hasattr(module, "_orig_mod") else module.module
    # A weight that a hook has computed carries its graph, which cannot be copied.
    computed = [
        value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor)
    ]
    plain = copy.deepcopy(module, {id(value): value.detach().clone() for value in computed})
    for layer in plain.modules():
        for name, _ in list(layer.named_parameters(recurse=False)):
            if name.endswith("_orig") and prune.is_pruned(layer):
                prune.remove(layer, name.removesuffix("_orig"))
    plain.zero_grad()
    mark_eval_modes(plain)
    return plain.cpu().eval()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle cached functions and cached properties by value, which cloudpickle cannot do."""
        if isinstance(value, CACHED_FUNCTION) and is_users(sys.modules.get(value.__module__)):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, functools.cached_property):
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)


class _HidingPickler(_Pickler):
    def __init__(self, file: Any, urls: HiddenUrls) -> None:
        super().__init__(file)
        self._urls = urls

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is str and "://" in value and (name := hidden(value, self._urls)) != value:
            return name
        return None


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dump(value: object, path: Path, urls: HiddenUrls | None) -> None:
    """Pickle an object, with the user's own modules by value, as cloudpickle does for a script."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack, path.open("wb") as file:
        for name, module in list(sys.modules.items()):
            if is_users(module) and name == module.__name__ and name not in ("__main__", *registered):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        pickler = _Pickler(file) if urls is None else _HidingPickler(file, urls)
        pickler.dump(value)


def supplied(bundle: Bundle) -> Any:
    """Return the caller's own object if this process supplied it and it is unchanged, and else None."""
    value = _supplied.get(bundle.fingerprint or "")
    return value if value is not None and fingerprint(value) == bundle.fingerprint else None


def unpickled(name: str, bundle: Bundle, root: Path) -> Any:
    if bundle.python != _PYTHON:
        raise InputError(
            f"{name} was stored by Python {bundle.python}, and this is Python {_PYTHON}. "
            "Use that version here."
        )
    return _load(root / _FILE, bundle.fingerprint)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, text: str) -> str:
        return usable(text)

    def find_class(self, module: str, name: str) -> Any:
        """Build each class anew. cloudpickle would reuse the caller's class and overwrite its methods."""
        found = super().find_class(module, name)
        if (module.partition(".")[0], name) != ("cloudpickle", "_make_skeleton_class"):
            return found
        return lambda *arguments: found(*arguments[:4], None, *arguments[5:])


@functools.lru_cache(_MOST_REMEMBERED)
def _load(path: Path, mark: str | None) -> Any:
    """Unpickle a file once. The fingerprint `mark` joins the cache key, since a hidden token changes it."""
    with path.open("rb") as file:
        return _Unpickler(file).load()
