"""Measure what the built-in models, the baseline and the observables need to know of the training events."""

from dataclasses import replace

import numpy as np

from tune_sr.data.layout import Layout, blocks, parents
from tune_sr.data.loading.events import flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.calibration import as_fitted, measure_layers
from tune_sr.data.statistics.conditions import with_condition_scales
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.data.storage.cache import block_sums
from tune_sr.errors import InputError
from tune_sr.models.program import RINGS
from tune_sr.spec.data import Data
from tune_sr.tasks.super_resolution.baseline import noise_thresholds
from tune_sr.tasks.super_resolution.details import COPIED, LAYER_ENERGIES, ROUNDING
from tune_sr.tasks.super_resolution.parts import layouts_with_parts

_BRIGHTEST_EVENTS = 1000
_CALIBRATED_CELLS, _FEWEST_CALIBRATED = 2**22, 8  # the sample's cells, and its events
_STEP_EVENTS = 256
_STEPS_CHECKED = 1000  # beyond so many steps, float rounding hides a step such as 0.1
_FEWEST_REPEATS = 1.5  # mean count of each value; a few unrounded values can lie on a grid by chance


def survey_showers(train: Split, summary: DataSummary, data: Data) -> DataSummary:
    """Add the targets' parts to the summary, and how the inputs agree with the targets."""
    coarse, fine = layouts_with_parts(train, data)
    summary = replace(summary, inputs=replace(summary.inputs, parts=coarse.parts), targets=fine)
    summary = with_condition_scales(summary, train)
    fitted = {"lowest": [0.0], "step": [energy_step(train)], COPIED: [], LAYER_ENERGIES: [1.0]}
    if data.cylinder is not None:
        _check_radii(fine.total, data)
        fitted[RINGS] = [1.0]
    if fine.parts > 1:
        summary = replace(summary, brightest=max(summary.brightest, _brightest_sum(train, fine)))
    if (sizes := blocks(coarse, fine)) is None:
        return replace(summary, fitted=summary.fitted | fitted)
    wrong, total, lowest = _mismatch(train, coarse, fine)
    mismatch = float(wrong.sum() / total.sum())
    if coarse.parts == fine.parts:
        is_same = (np.prod(sizes, axis=1) == 1) & (wrong <= ROUNDING * total)
        fitted[COPIED] = np.flatnonzero(is_same.reshape(fine.parts, -1).all(0)).astype(float).tolist()
    mismatches = np.divide(wrong, total, out=np.where(wrong > 0, np.inf, 0), where=total > 0)
    if mismatches.max() > ROUNDING:
        calibrations = measure_layers(*_cells_and_sums(train, coarse, fine), mismatches, is_signed=lowest < 0)
        fitted |= as_fitted(calibrations)
    if mismatch > ROUNDING:
        fitted |= noise_thresholds(train, coarse, fine, calibrations)
    return replace(summary, mismatch=mismatch, fitted=summary.fitted | fitted | {"lowest": [lowest]})


def _check_radii(fine: Layout, data: Data) -> None:
    radii = data.radii(len(fine.layers))
    if len(radii) != len(fine.layers):
        raise InputError(
            f"data.cylinder: has {len(radii)} lists of edges, but {fine} has {len(fine.layers)} layers. "
            "Give one list for all layers, or one for each."
        )
    for number, (edges, (_, columns)) in enumerate(zip(radii, fine.layers, strict=True), 1):
        if len(edges) != columns + 1 or edges[0] < 0 or (np.diff(edges) <= 0).any():
            raise InputError(
                f"data.cylinder: needs {columns + 1} rising edges, none below 0, for the {columns} columns "
                f"in layer {number} of {fine}. Its rows are the angles, and its columns the rings."
            )


def _mismatch(split: Split, coarse: Layout, fine: Layout) -> tuple[np.ndarray, np.ndarray, float]:
    """Return Σ|input − sum of its fine cells| and Σ|target| of each coarse layer, and the lowest target."""
    parent, wrong, total, lowest = parents(coarse, fine)[0], np.zeros(coarse.size), np.zeros(coarse.size), 0.0
    for positions in split.chunks(most=32):
        inputs, targets = split.cells_and_hits(positions)
        sums = block_sums(targets, parent, len(positions), coarse.size).astype(np.float64, copy=False)
        wrong += np.abs(sums - inputs).sum(0)
        total += np.bincount(parent[targets.cell], np.abs(targets.value), coarse.size)
        lowest = min(lowest, float(targets.value.min(initial=0)))
    if not total.any():
        raise InputError(f"every cell of the training targets {fine} is zero. Check data.targets.")
    starts = coarse.layer_starts[:-1]
    return np.add.reduceat(wrong, starts), np.add.reduceat(total, starts), lowest


def _cells_and_sums(split: Split, coarse: Layout, fine: Layout) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return a sample of each coarse layer's inputs, and the sums of their fine cells, as (events, cells)."""
    parent, pieces = parents(coarse, fine)[0], []
    sample = split.sample(max(_FEWEST_CALIBRATED, _CALIBRATED_CELLS // coarse.size))
    for positions in sample.chunks(most=32):
        inputs, targets = sample.cells_and_hits(positions)
        pieces.append(np.array([inputs, block_sums(targets, parent, *inputs.shape)], np.float32))
    layers = np.split(np.concatenate(pieces, axis=1), coarse.layer_starts[1:-1], axis=2)
    return [both[0] for both in layers], [both[1] for both in layers]


def _brightest_sum(split: Split, fine: Layout) -> float:
    """Return the highest energy that the parts of one cell add up to."""
    sample = split.sample(_BRIGHTEST_EVENTS)
    return max(float(fine.summed(flatten(sample.take(own)[1])).max()) for own in sample.chunks())


def energy_step(split: Split) -> float:
    """Return the step to which the targets are rounded, as counts or stored energies are, or 0."""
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
