"""Tell from the images themselves whether coarse and fine ones show the same events, in the same order.

Their totals may be uncorrelated even so: if the targets are only a part of the energy, or under much noise.
"""

from dataclasses import replace

import numpy as np

from tune_sr.data.layout import Layout, blocks, parents
from tune_sr.data.parts import possible_parts
from tune_sr.data.storage.cache import Hits, block_sums

_MOST_EVENTS, _FEWEST_EVENTS, _MOST_CELLS = 200, 10, 2**22  # that are compared
_LEAST_AGREEMENT = 0.9  # Shuffled events reach 0.5, and events of which half are shuffled 0.75.


def compared_events(start: int, stop: int, fine: Layout) -> np.ndarray:
    """Return the indices of a few events that are spread evenly over this range."""
    count = min(stop - start, _MOST_EVENTS, max(_FEWEST_EVENTS, _MOST_CELLS // fine.size))
    return np.linspace(start, stop - 1, count).astype(int)


def show_the_same_events(inputs: np.ndarray, coarse: Layout, targets: np.ndarray, fine: Layout) -> bool:
    """Return whether each event's target is more like its own input than like those of other events."""
    hits = Hits.of(targets)
    for reading in (replace(fine, parts=parts) for parts in (1, *possible_parts(fine))):
        if blocks(coarse, reading):
            sums = block_sums(hits, parents(coarse, reading)[0], *inputs.shape)
            has_energy = sums.any(1)
            if has_energy.sum() >= _FEWEST_EVENTS // 2 and _agreement(inputs[has_energy], sums[has_energy]):
                return True
    return False


def _agreement(inputs: np.ndarray, sums: np.ndarray) -> bool:
    likeness = _fluctuations(sums) @ _fluctuations(inputs).T
    wins = (likeness.diagonal()[:, None] > likeness).sum()
    return bool(wins >= _LEAST_AGREEMENT * len(sums) * (len(sums) - 1))


def _fluctuations(cells: np.ndarray) -> np.ndarray:
    """Return how each event differs from the mean one, at unit length. The root lets faint cells count."""
    roots = np.sign(cells) * np.sqrt(np.abs(cells), dtype=np.float64)
    roots -= roots.mean(0)
    return roots / np.linalg.norm(roots, axis=1, keepdims=True).clip(np.finfo(float).tiny)
