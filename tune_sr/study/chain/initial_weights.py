"""Fit the user's trained weights to the model from which round 0 starts."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from tune_sr.compression.state import ModelState, PartialState
from tune_sr.compression.weights import matches, matrices
from tune_sr.errors import InputError, listing, suggest
from tune_sr.spec.settings import InitialWeights
from tune_sr.study.chain.weight_files import read_weights

_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPERS = ("_orig_mod", "module")  # of torch.compile, and of DataParallel and its kin

_EXTRA_STATE = "_extra_state"  # what a module saves beside its tensors, of any type
# The file or the model may lack the counters of batch normalisation and of AveragedModel.
_COUNTERS = ("num_batches_tracked", "n_averaged")

Weights = dict[str, Tensor]


def initial_state(settings: InitialWeights | None, model: nn.Module) -> ModelState | None:
    """Return the initial weights under the model's names. Raise InputError unless they fit it."""
    if settings is None:
        return None
    weights = _fitted(settings, model) if settings.file else dict(model.state_dict())
    masks = {}
    if settings.keep_zeros:
        masks = {name: weights[name] != 0 for name in matrices(model) if name in weights}
    return PartialState(weights, masks)


def _fitted(settings: InitialWeights, model: nn.Module) -> Weights:
    assert settings.file is not None
    found = read_weights(settings.file)
    if settings.prefix is None:
        for key in _USUAL_KEYS:
            if isinstance(found, dict) and isinstance(found.get(key), dict):
                found = found[key]
    tensors = _with_masks_applied(dict(_flat(found)))
    if not tensors:
        raise InputError(f"{settings.file} holds no state dict. Save model.state_dict().")
    if not settings.skip and settings.prefix is None:
        with suppress(RuntimeError):  # the model's own way to load may know names of its older versions
            loaded = copy.deepcopy(model)
            loaded.load_state_dict(found)
            return dict(loaded.state_dict())
    wanted = model.state_dict()
    return _checked(_renamed(tensors, wanted, settings), wanted, settings.skip)


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the tensors of nested mappings, under their keys joined with dots."""
    if isinstance(value, Tensor) and name:
        yield name, value.detach()
    elif name.endswith(_EXTRA_STATE):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flat(item, f"{name}.{key}" if name else str(key))


def _with_masks_applied(tensors: Weights) -> Weights:
    """Multiply out the NAME_orig and NAME_mask that torch.nn.utils.prune keeps in place of a weight."""
    for name in [key.removesuffix("_orig") for key in tensors if key.endswith("_orig")]:
        if f"{name}_mask" in tensors:
            tensors[name] = tensors.pop(f"{name}_orig") * tensors.pop(f"{name}_mask")
    return tensors


def _unwrapped(names: Mapping[str, Any]) -> dict[str, str]:
    """Map each name without its wrappers to the name itself, unless two would then be equal."""
    plain = {".".join(part for part in name.split(".") if part not in _WRAPPERS): name for name in names}
    return plain if len(plain) == len(names) else {name: name for name in names}


def _prefixes(names: Mapping[str, Any], endings: Mapping[str, Any]) -> Counter[str]:
    """Count, for each prefix, the names that consist of that prefix and one of the endings."""
    counts = Counter[str]()
    for name in names:
        starts = [0, *(place + 1 for place, letter in enumerate(name) if letter == ".")]
        counts.update(name[:start] for start in starts if name[start:] in endings)
    return counts


def _renamed(tensors: Weights, wanted: Weights, settings: InitialWeights) -> Weights:
    """Rename the file's tensors to match the model, by removing or adding the prefix that fits best."""
    in_file, in_model = _unwrapped(tensors), _unwrapped(wanted)
    ways = {(prefix, ""): count for prefix, count in _prefixes(in_file, in_model).items()}
    ways |= {("", prefix): count for prefix, count in _prefixes(in_model, in_file).items()}
    if settings.prefix is not None:
        stated = "".join(f".{part}" for part in settings.prefix.split(".") if part and part not in _WRAPPERS)
        present = [lost.rstrip(".") for lost, _ in ways]
        ways = {way: count for way, count in ways.items() if f".{way[0]}".endswith(f"{stated}.")}
        if not ways:
            raise InputError(f"no weights of the model have this prefix. {suggest(settings.prefix, present)}")
    best = [way for way, count in ways.items() if count == max(ways.values())]
    if len(best) > 1 and ("", "") not in best:
        places = listing("".join(way).rstrip(".") for way in best)
        if any(gained for _, gained in best):
            raise InputError(
                f"these weights fit several parts of the model: {places}. Save the whole model's."
            )
        raise InputError(f"the file holds several models: {places}. Choose one with 'prefix'.")
    lost, gained = best[0] if len(best) == 1 else ("", "")
    plain = {gained + name.removeprefix(lost): key for name, key in in_file.items() if name.startswith(lost)}
    return {in_model.get(name, name): tensors[key] for name, key in plain.items()}


def _checked(given: Weights, wanted: Weights, skip: list[str]) -> Weights:
    for pattern in skip:
        if not any(matches(name, pattern) for name in (*given, *wanted)):
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name in wanted)
            raise InputError(f"skip: no layer is named '{pattern}'. {suggest(pattern, layers)}")
    given, wanted = _without(given, skip), _without(wanted, skip)
    if not wanted:
        raise InputError("skip: names every layer, so no weight would be loaded. Skip fewer.")
    given = {name: value for name, value in given.items() if name in wanted or not name.endswith(_COUNTERS)}
    tensors = {name: value for name, value in wanted.items() if isinstance(value, Tensor)}
    same_memory = {tensor.data_ptr(): given[name] for name, tensor in tensors.items() if name in given}
    for name, tensor in tensors.items():  # safetensors holds a tied weight once
        if tensor.data_ptr() in same_memory:
            given.setdefault(name, same_memory[tensor.data_ptr()])
    missing = [name for name in wanted if name not in given and not name.endswith(_COUNTERS)]
    unequal = [name for name in tensors if name in given and _shape(given[name]) != _shape(wanted[name])]
    faults = {
        "Not in the file": [f"{name} {_shape(wanted[name])}" for name in missing],
        "Not in the model": [f"{name} {_shape(given[name])}" for name in given if name not in wanted],
        "Of another shape": [
            f"{name} {_shape(given[name])} in the file and {_shape(wanted[name])} in the model"
            for name in unequal
        ],
    }
    if any(faults.values()):
        lists = " ".join(f"{title}: {listing(names, 8)}." for title, names in faults.items() if names)
        raise InputError(
            f"these weights do not fit the model. {lists} To leave a layer out, name it in 'skip'."
        )
    return given


def _shape(value: Any) -> list[int]:
    return list(getattr(value, "shape", ()))


def _without(weights: Weights, skip: list[str]) -> Weights:
    return {name: tensor for name, tensor in weights.items() if not any(matches(name, one) for one in skip)}
