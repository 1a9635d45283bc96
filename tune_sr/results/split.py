"""Find which entries of a run's data files are in which split."""

import numpy as np

from tune_sr.results.stored import StoredRun
from tune_sr.store.migrations import redrawn_split
from tune_sr.support.archives import unpacked


def entries_by_split(stored: StoredRun) -> dict[str, np.ndarray]:
    content = stored.run.split()
    if content is None:
        return redrawn_split(stored.header, stored.run.location)
    flags = unpacked(content)
    return {name: np.flatnonzero(flags[name]) for name in ("train", "validation", "test")}
