"""Pack and unpack the arrays by which a stored run recognises its own events in other files."""

from collections.abc import Mapping
from dataclasses import fields

import numpy as np

from tune_sr.data.splitting.event_numbers import EventNumbers
from tune_sr.data.splitting.identities import Examples, Identities

UNUSED = np.int8(-1)  # in place of a split's number
_SETS = ("main", "validation", "test")


def as_arrays(sets: Mapping[str, Identities], uses: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the sets' identities as named arrays. `uses` has the number of each entry's split."""
    arrays: dict[str, np.ndarray] = {}
    for name, one in sets.items():
        arrays |= {f"{name}_hashes": one.hashes, f"{name}_splits": uses[name]}
        if one.numbers:
            arrays[f"{name}_{'global' if one.numbers.is_global else 'own'}_numbers"] = one.numbers.values
            arrays |= {f"{name}_example_{key}": array for key, array in vars(one.examples()).items()}
    return arrays


def from_arrays(arrays: Mapping[str, np.ndarray]) -> tuple[dict[str, Identities], dict[str, np.ndarray]]:
    """Undo `as_arrays`. Arrays without hashes give empty mappings."""
    sets, uses = {}, {}
    for name in (name for name in _SETS if f"{name}_hashes" in arrays):
        numbers, kept = None, None
        for kind in ("global", "own"):
            if (key := f"{name}_{kind}_numbers") in arrays:
                numbers = EventNumbers("", arrays[key], is_global=kind == "global")
                kept = Examples(*(arrays[f"{name}_example_{one.name}"] for one in fields(Examples)))
        sets[name] = Identities(arrays[f"{name}_hashes"], numbers, kept=kept)
        uses[name] = arrays[f"{name}_splits"]
    return sets, uses
