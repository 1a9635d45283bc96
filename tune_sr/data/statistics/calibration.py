"""Measure how each coarse layer's inputs relate to its true energy: its gain, its noise and its threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from tune_sr.data.statistics.summary import CONSERVED_WITHIN, DataSummary

_PREFIX = "calibration_"  # of the keys in `DataSummary.fitted`, each of which has a value for every layer
_LOWEST = float(np.finfo(np.float32).min)
_NEGLIGIBLE_NOISE = 1e-3  # of a layer's energy
_FAINT = 0.25  # The noise is measured in this share of the cells, those with the least true energy.
_SIGNIFICANT = 4.0  # standard errors
_FEWEST_CELLS = 5  # that can measure a gain
_CLEAR = 8.0  # times the noise: from there on, it hardly biases which cells are the brightest
_LEAST_PEDESTAL = 0.2  # times the noise
_THRESHOLDS = np.linspace(0, 4, 81)  # times the noise
_PURITY = 0.5  # Of the cells above the threshold, this share must be mostly true energy.


@dataclass(frozen=True)
class Calibration:
    """What is known about one coarse layer. By default its inputs are the sums of their fine cells."""

    is_estimated: bool = False  # whether a cell's true energy has to be estimated
    gain: float = 1.0  # A cell's measured energy is gain × (input − pedestal).
    pedestal: float = 0.0
    noise: float = 0.0  # the standard deviation of an empty cell's input
    low: float = 0.0  # An input from `low` to `high` counts as empty. Any other cell is a hit.
    high: float = 0.0
    # A hit's measured energy is typically off by error + relative_error × that energy.
    error: float = 0.0
    relative_error: float = 0.0
    log_mean: float = 0.0  # of the hits' measured energies
    log_std: float = 1.0

    @property
    def is_signed(self) -> bool:
        """Whether a cell far below the pedestal is a hit too, rather than noise."""
        return self.low > _LOWEST

    def measured(self, inputs: Any) -> Any:
        """Return the measured energies of an array or a tensor of inputs."""
        inputs = inputs - self.pedestal if self.pedestal else inputs
        return inputs * self.gain if self.gain != 1 else inputs

    def excess(self, inputs: Any) -> Any:
        """Return how far each input lies outside the empty range. It is nonzero exactly for the hits."""
        return inputs - inputs.clip(self.low, self.high) if self.low or self.high else inputs

    def with_threshold(self, deviations: float) -> "Calibration":
        """Return the calibration whose hits lie over this many times the noise from the pedestal."""
        low, high = (np.float32(self.pedestal + side * deviations * self.noise).item() for side in (-1, 1))
        return replace(self, low=low if self.is_signed else _LOWEST, high=high)


def calibrations_of(summary: DataSummary) -> list[Calibration]:
    """Return the calibration of each coarse layer."""
    columns = [summary.fitted.get(_PREFIX + one.name) for one in fields(Calibration)]
    if not all(columns):
        return [Calibration(log_mean=summary.log_mean, log_std=summary.log_std)] * len(summary.inputs.layers)
    return [Calibration(bool(flag), *rest) for flag, *rest in zip(*filter(None, columns), strict=True)]


def has_estimated_layers(summary: DataSummary) -> bool:
    return any(one.is_estimated for one in calibrations_of(summary))


def as_fitted(calibrations: Sequence[Calibration]) -> dict[str, list[float]]:
    """Return the entries of `DataSummary.fitted`. Inputs that sum to the targets in all layers need none."""
    if not any(one.is_estimated for one in calibrations):
        return {}
    names = [one.name for one in fields(Calibration)]
    return {_PREFIX + name: [float(getattr(one, name)) for one in calibrations] for name in names}


def measure_layers(
    inputs: Sequence[np.ndarray], truths: Sequence[np.ndarray], mismatches: np.ndarray, *, is_signed: bool
) -> list[Calibration]:
    """Calibrate each layer from its (events, cells) of inputs, and of the sums of their true fine cells.

    `mismatches` has the share of each layer's energy by which the two differ. `is_signed` says whether true
    energies can be negative.
    """
    brightest = int(np.argmax([np.abs(truth).sum() for truth in truths]))
    usual_gain = _first_calibration(inputs[brightest], truths[brightest], 1.0).gain
    found = []
    for own, truth, mismatch in zip(inputs, truths, mismatches, strict=True):
        layer = _first_calibration(own, truth, usual_gain) if mismatch > _NEGLIGIBLE_NOISE else Calibration()
        own, truth = own.ravel(), truth.ravel()
        if mismatch > CONSERVED_WITHIN or layer.noise:
            layer = replace(layer, is_estimated=True, low=0.0 if is_signed else _LOWEST)
            layer = _with_errors(layer.with_threshold(_threshold(layer, own, truth)), own, truth)
        else:
            layer = Calibration()
        logs = np.log(np.abs(layer.measured(own[layer.excess(own) != 0]), dtype=np.float64).clip(1e-30))
        if len(logs):
            layer = replace(layer, log_mean=float(logs.mean()), log_std=max(float(logs.std()), 0.1))
        found.append(layer)
    return found


def _brightest_half(sizes: np.ndarray) -> np.ndarray:
    """Flag the largest values, which together hold half of the sum."""
    rising = np.sort(sizes[sizes > 0]).astype(np.float64)
    return sizes >= (rising[np.searchsorted(rising.cumsum(), rising.sum() / 2)] if len(rising) else np.inf)


def _first_calibration(inputs: np.ndarray, truth: np.ndarray, usual_gain: float) -> Calibration:
    """Measure the gain and the noise of a layer's (events, cells).

    If each event's inputs sum to one multiple of its true energy, that multiple sets the gain. Single cells
    would mislead there, since a blur moves their energy without losing any.
    """
    layer = _gain_and_noise(inputs.ravel(), truth.ravel(), usual_gain)
    seen, true = (one.sum(1, dtype=np.float64) for one in (inputs, truth))
    gain = _ratio(true, seen)
    if gain and np.abs(gain * seen - true).sum() <= _NEGLIGIBLE_NOISE * np.abs(true).sum():
        return replace(layer, gain=gain, pedestal=0.0)
    return layer


def _gain_and_noise(inputs: np.ndarray, truth: np.ndarray, usual_gain: float) -> Calibration:
    """Measure the noise in the faint cells, and the gain in the bright ones.

    Both are first chosen by their true energy, which the noise cannot bias. But that takes any blur for a
    loss of energy, so a gain other than 1 is measured again in the cells whose inputs are bright.
    """
    sizes = np.abs(truth)
    is_faint, is_bright = sizes <= np.quantile(sizes, _FAINT), _brightest_half(sizes)
    faint_inputs, faint_truth = inputs[is_faint], truth[is_faint]
    layer = Calibration(gain=usual_gain)
    for _ in range(4 if faint_truth.any() else 1):  # Without empty cells, each depends on the other.
        # The upper tail measures the noise even if zero suppression has removed the rest.
        middle, one, two = np.quantile(faint_inputs - faint_truth / layer.gain, [0.5, 0.841, 0.977]).tolist()
        noise = max(one - middle, (two - middle) / 2)
        chance = _SIGNIFICANT / math.sqrt(len(faint_inputs))
        pedestal = middle if abs(middle) > max(_LEAST_PEDESTAL, chance) * noise else 0.0
        fraction = _ratio(inputs[is_bright] - pedestal, truth[is_bright])
        layer = Calibration(gain=1 / fraction if fraction else usual_gain, pedestal=pedestal, noise=noise)
    if layer.gain == 1:
        return layer
    sizes = np.abs(inputs - pedestal)
    is_bright = _brightest_half(np.where(sizes > _CLEAR * noise, sizes, 0))
    return replace(layer, gain=_ratio(truth[is_bright], inputs[is_bright] - pedestal) or layer.gain)


def _ratio(above: np.ndarray, below: np.ndarray) -> float | None:
    """Return Σ above / Σ below: exactly 1 if the cells cannot tell it from 1, and None if not from 0."""
    if len(below) < _FEWEST_CELLS:
        return None
    above, below = above * np.sign(below), np.abs(below, dtype=np.float64)
    ratio = float(above.sum(dtype=np.float64) / below.sum())
    error = _SIGNIFICANT * np.linalg.norm(above - ratio * below) / below.sum()
    if ratio <= error:
        return None
    return 1.0 if abs(ratio - 1) <= max(error, CONSERVED_WITHIN) else ratio


def _threshold(layer: Calibration, inputs: np.ndarray, truth: np.ndarray) -> float:
    """Return the lowest threshold, in units of the noise, above which real hits are not outnumbered.

    So a network computes few cells of a nearly empty layer, and loses little energy in a crowded one.
    """
    if not layer.noise:
        return 0.0
    is_candidate = layer.with_threshold(0).excess(inputs) != 0
    energies, truth = layer.measured(inputs[is_candidate]), truth[is_candidate]
    step = _THRESHOLDS[1] * layer.noise * layer.gain
    bins = np.minimum(np.abs(energies) / step, len(_THRESHOLDS) - 1).astype(int)
    is_real = truth * np.sign(energies) > np.abs(energies) / 2
    surplus = np.bincount(bins, is_real - _PURITY, len(_THRESHOLDS))[::-1].cumsum()[::-1]
    return float(_THRESHOLDS[np.argmax(surplus > 0) if (surplus > 0).any() else -1])


def _with_errors(layer: Calibration, inputs: np.ndarray, truth: np.ndarray) -> Calibration:
    """Measure how far the hits' energies are off. The energy that no hit holds counts too."""
    is_hit = layer.excess(inputs) != 0
    if not is_hit.any():
        return replace(layer, error=layer.noise * layer.gain)
    energies = layer.measured(inputs[is_hit].astype(np.float64))
    sizes, errors = np.abs(energies), np.abs(energies - truth[is_hit])
    is_bright, lost = _brightest_half(sizes), np.abs(truth[~is_hit]).sum(dtype=np.float64)
    return replace(
        layer,
        error=float(errors[sizes <= np.median(sizes)].mean()),
        relative_error=min(1.0, max(errors[is_bright].sum() / sizes[is_bright].sum(), lost / sizes.sum())),
    )
