"""Shower observables. Each batch of images is reduced at once to a few numbers for each event.

docs/comparing.md defines them. An event without energy has no centroid, width or response, and is left out
of those.
"""

from dataclasses import dataclass

import numpy as np

from tune_sr.data.layout import Layout
from tune_sr.models.losses import PerEvent
from tune_sr.tasks.super_resolution.details import (
    HISTOGRAMS,
    PHYSICS_METRICS,
    QUANTILES,
    Histogram,
    Profile,
    ShowerDetails,
)

BINS = 30
_AXES = {"row": 0, "column": 1}


def separation_power(first: np.ndarray, second: np.ndarray) -> float:
    """½ Σ (a − b)² / (a + b) of the normalised histograms: 0 if they are equal, 1 if they do not overlap."""
    if not first.sum() or not second.sum():
        return float(first.sum() != second.sum())
    a, b = first / first.sum(), second / second.sum()
    return float(0.5 * (np.square(a - b)[a + b > 0] / (a + b)[a + b > 0]).sum())


def _defined(values: np.ndarray) -> np.ndarray:
    values = values[np.isfinite(values)]
    return values if len(values) else np.array([np.nan])


def _histogram(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The outer bins hold the overflows."""
    return np.histogram(values[np.isfinite(values)].clip(edges[0], edges[-1]), edges)[0]


@dataclass(frozen=True)
class Physics:
    layout: Layout
    threshold: float
    brightest: float
    periodic: tuple[str, ...] = ()

    @property
    def spectrum_edges(self) -> np.ndarray:
        return np.geomspace(self.threshold, max(self.brightest, 10 * self.threshold), BINS + 1)

    def per_event(self, predicted: np.ndarray, truth: np.ndarray) -> PerEvent:
        sides = {"model": self.observe(predicted), "truth": self.observe(truth)}
        return {f"{side}_{name}": values for side, found in sides.items() for name, values in found.items()}

    def observe(self, cells: np.ndarray) -> PerEvent:
        """The observables of (events, cells)."""
        layers = np.stack([image.sum(axis=(1, 2)) for image in self.layout.images(cells)], axis=1).astype(
            np.float64
        )
        occupied = np.flatnonzero(cells >= np.float32(self.threshold))
        bins = np.searchsorted(self.spectrum_edges[1:-1], cells.reshape(-1)[occupied], side="right")
        spectrum = np.bincount(occupied // cells.shape[1] * BINS + bins, minlength=len(cells) * BINS).reshape(
            -1, BINS
        )
        found = {
            "energy": layers.sum(1),
            "layers": layers,
            "occupancy": spectrum.sum(1).astype(float),
            "spectrum": spectrum,
        }
        positive = self.layout.images(np.maximum(cells, 0))
        for name in _AXES:
            found[f"centroid_{name}"], found[f"width_{name}"] = self._moments(positive, name)
        return found

    def _length(self, axis: str) -> int:
        return max(layer[_AXES[axis]] for layer in self.layout.layers)

    def _wrapped(self, distance: np.ndarray, axis: str) -> np.ndarray:
        length = self._length(axis)
        return (distance + length / 2) % length - length / 2 if f"{axis}s" in self.periodic else distance

    def _moments(self, images: list[np.ndarray], axis: str) -> tuple[np.ndarray, np.ndarray]:
        """The energy-weighted mean and spread along an axis, in cells of the finest layer."""
        length = self._length(axis)
        profiles = [image.sum(axis=2 - _AXES[axis]) for image in images]
        centres = np.concatenate([(np.arange(p.shape[1]) + 0.5) * length / p.shape[1] for p in profiles])
        weights = np.concatenate(profiles, axis=1).astype(np.float64)
        with np.errstate(invalid="ignore"):
            weights /= weights.sum(1, keepdims=True)
            if f"{axis}s" in self.periodic:
                direction = np.angle((weights * np.exp(2j * np.pi * centres / length)).sum(1))
                mean = direction * length / (2 * np.pi) % length
            else:
                mean = (weights * centres).sum(1)
            return mean, np.sqrt((weights * self._wrapped(centres - mean[:, None], axis) ** 2).sum(1))

    def residuals(self, events: PerEvent) -> PerEvent:
        with np.errstate(invalid="ignore", divide="ignore"):
            found = {"response": events["model_energy"] / events["truth_energy"]}
            for axis in _AXES:
                shift = events[f"model_centroid_{axis}"] - events[f"truth_centroid_{axis}"]
                found[f"centroid_{axis}"] = self._wrapped(shift, axis)
                found[f"width_{axis}"] = events[f"model_width_{axis}"] - events[f"truth_width_{axis}"]
        return found

    def histograms(self, name: str, events: PerEvent) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Edges, and the model's and the true counts. The truth alone sets the edges."""
        model, truth = events[f"model_{name}"], events[f"truth_{name}"]
        if name == "spectrum":
            return self.spectrum_edges, model.sum(0), truth.sum(0)
        edges = np.histogram_bin_edges(truth[np.isfinite(truth)], BINS)
        return edges, _histogram(model, edges), _histogram(truth, edges)

    def metric(self, name: str, events: PerEvent) -> float:
        if name.endswith("_separation"):
            return separation_power(*self.histograms(name.removesuffix("_separation"), events)[1:])
        if name in ("layer_energy_error", "occupancy_error"):
            observable = "layers" if name == "layer_energy_error" else "occupancy"
            model, truth = events[f"model_{observable}"], events[f"truth_{observable}"]
            return float(np.abs(model - truth).sum() / np.abs(truth).sum()) if truth.any() else np.nan
        residuals = self.residuals(events)
        if name in ("centroid_error", "width_error"):
            squares = sum(residuals[f"{name.removesuffix('_error')}_{axis}"] ** 2 for axis in _AXES)
            return float(np.sqrt(_defined(np.asarray(squares)).mean()))
        response = _defined(residuals["response"])
        return float(abs(response.mean() - 1) if name == "response_error" else response.std())

    def details(self, events: PerEvent) -> ShowerDetails:
        histograms = {}
        for name in HISTOGRAMS:
            edges, model, truth = self.histograms(name, events)
            histograms[name] = Histogram(edges=edges.tolist(), model=model.tolist(), truth=truth.tolist())
        residuals = self.residuals(events)
        return ShowerDetails(
            physics={name: self.metric(name, events) for name in PHYSICS_METRICS},
            histograms=histograms,
            residuals={
                name: np.quantile(_defined(residuals[name]), QUANTILES).tolist() for name in residuals
            },
            layer_energy=Profile(
                model=events["model_layers"].mean(0).tolist(), truth=events["truth_layers"].mean(0).tolist()
            ),
        )
