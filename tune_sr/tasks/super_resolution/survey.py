"""What the built-in models must know of the training events."""

import numpy as np

from tune_sr.data.cache import block_sums
from tune_sr.data.layout import blocks, parents
from tune_sr.data.splits import Split
from tune_sr.errors import InputError

_STEP_EVENTS = 256
_STEPS_CHECKED = 1000  # further up, a step such as 0.1 drowns in the rounding of floats
_FEWEST_REPEATS = 1.5  # of a value, on average: a few unrounded ones can lie on a grid by chance


def energy_mismatch(split: Split) -> tuple[float | None, float]:
    """Σ|input − sum of its fine cells| / Σ|target| if the grids nest, and then the lowest target, or 0."""
    coarse, fine = split.events.layouts
    if blocks(coarse, fine) is None:
        return None, 0.0
    parent, wrong, total, lowest = parents(coarse, fine)[0], 0.0, 0.0, 0.0
    for positions in split.chunks(most=32):
        inputs, targets = split.hits(positions)
        sums = block_sums(targets, parent, len(positions), coarse.size).astype(np.float64, copy=False)
        sums[inputs.event, inputs.cell] -= inputs.value
        wrong += np.abs(sums).sum()
        total += np.abs(targets.value).sum(dtype=np.float64)
        lowest = min(lowest, float(targets.value.min(initial=0)))
    if not total:
        raise InputError(f"every cell of the training targets {fine} is zero. Check data.targets.")
    return float(wrong / total), lowest


def energy_step(split: Split) -> float:
    """That to which the targets are rounded, as counts or stored energies are; else 0."""
    sample = split.sample(_STEP_EVENTS)
    values = sample.hits(next(sample.chunks()))[1].value.astype(np.float64)
    distinct = np.unique(values[values > 0])
    if not 0 < _FEWEST_REPEATS * len(distinct) <= len(values):
        return 0.0
    gap = np.diff(distinct, prepend=0).min()
    low = distinct[distinct < _STEPS_CHECKED * gap]
    if not len(low):
        return 0.0
    step = low[0] / round(low[0] / gap)
    return float(step) if np.abs(low / step - np.round(low / step)).max() < 0.01 else 0.0
