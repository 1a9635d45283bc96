"""Which entries of the files are in which split."""

import hashlib

import numpy as np

from tune_sr.errors import InputError
from tune_sr.results.stored import StoredRun
from tune_sr.support.archives import unpacked

_NAMES = ("train", "validation", "test")


def entries_by_split(stored: StoredRun) -> dict[str, np.ndarray]:
    content = stored.run.split()
    if content is None:
        return _drawn_again(stored)
    flags = unpacked(content)
    return {name: np.flatnonzero(flags[name]) for name in _NAMES}


def _drawn_again(stored: StoredRun) -> dict[str, np.ndarray]:
    """A run of format 1 kept the split's digest alone. It had no cut."""
    counts, own_files = stored.summary.events, stored.settings.data.by_split()
    drawn = [name for name in reversed(_NAMES) if name not in own_files]
    order = np.random.default_rng(stored.settings.seed).permutation(sum(counts[name] for name in drawn))
    parts = dict(zip(drawn, np.split(order, np.cumsum([counts[name] for name in drawn])), strict=False))
    found = {name: np.sort(parts.get(name, np.arange(counts[name]))) for name in _NAMES}
    digest = hashlib.sha256(b"|".join(part.astype("<i8").tobytes() for part in found.values())).hexdigest()
    if not digest.startswith(stored.summary.split_digest):
        raise InputError(
            f"{stored.run.location} lacks split.npz, and this NumPy draws another split. "
            "Use the run's version."
        )
    return found
