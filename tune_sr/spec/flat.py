"""Flatten nested settings into dotted keys, and compare them."""

from collections.abc import Sequence

from tune_sr.spec.distributions import is_distribution
from tune_sr.spec.training import FUNCTION_KEYS
from tune_sr.support.json_values import Json

_NAMED = ("search.sampler.", *(f"training.{key}." for key in ("optimizer", *FUNCTION_KEYS)))


def flatten(values: Json, prefix: str = "", *, names: bool = True) -> Json:
    """Return values by dotted key. With `names`, `optimizer: {name: sgd}` counts as `optimizer: sgd`."""
    flat: Json = {}
    for key, value in values.items():
        if isinstance(value, dict) and not is_distribution(value):
            flat |= flatten(value, f"{prefix}{key}.", names=names)
        elif names and key == "name" and prefix in _NAMED:
            flat[prefix[:-1]] = value
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differing(flats: Sequence[Json]) -> list[str]:
    keys = dict.fromkeys(key for flat in flats for key in flat)
    return [key for key in keys if any(flat.get(key) != flats[0].get(key) for flat in flats)]
