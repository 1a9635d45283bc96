"""Nested settings as dotted keys."""

from collections.abc import Sequence
from typing import Any

from tune_sr.spec.distributions import is_distribution


def flatten(values: dict[str, Any], prefix: str = "", *, names: bool = True) -> dict[str, Any]:
    """With `names`, `optimizer: {name: sgd}` fills the same column as `optimizer: adam`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and not is_distribution(value):
            flat |= flatten(value, f"{prefix}{key}.", names=names)
        elif names and (prefix, key) == ("training.optimizer.", "name"):
            flat[prefix[:-1]] = value
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differing(flats: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for flat in flats for key in flat)
    return [key for key in keys if any(flat.get(key) != flats[0].get(key) for flat in flats)]
