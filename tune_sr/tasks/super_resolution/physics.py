"""Shower observables. Each batch of images is reduced at once to a few numbers for each event.

docs/comparing.md defines them. An event without energy has no centroid, width or response, and is left out
of those.
"""

from dataclasses import dataclass

import numpy as np

from tune_sr.data.layout import Layout
from tune_sr.models.losses import PerEvent, mean_of, spread_of, weights_of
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


def _quantiles(values: np.ndarray, weights: np.ndarray | None) -> list[float]:
    defined = np.isfinite(values)
    if not defined.any():
        return [np.nan] * len(QUANTILES)
    if weights is None:
        return np.quantile(values[defined], QUANTILES).tolist()
    order = np.argsort(values[defined])
    reached = np.maximum.accumulate(np.cumsum(weights[defined][order]))  # negative weights make it dip
    places = np.searchsorted(reached, np.array(QUANTILES) * weights[defined].sum())
    return values[defined][order][places.clip(max=len(order) - 1)].tolist()


def _histogram(values: np.ndarray, edges: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The outer bins hold the overflows. A bin whose weights sum to less than zero is empty."""
    defined = np.isfinite(values)
    own = None if weights is None else weights[defined]
    return np.histogram(values[defined].clip(edges[0], edges[-1]), edges, weights=own)[0].clip(0)


def _summed(rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    return rows.sum(0) if weights is None else weights @ rows


@dataclass(frozen=True)
class Physics:
    layout: Layout
    threshold: float
    brightest: float
    periodic: tuple[str, ...] = ()
    # The columns' edges on a cylinder, whose rows are angles. Then "column" stands for x, and "row" for y.
    radii: tuple[float, ...] = ()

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
        moments = self._moments_on_cylinder if self.radii else self._moments
        for name in _AXES:
            found[f"centroid_{name}"], found[f"width_{name}"] = moments(positive, name)
        return found

    def _length(self, axis: str) -> int:
        return max(layer[_AXES[axis]] for layer in self.layout.layers)

    def _wrapped(self, distance: np.ndarray, axis: str) -> np.ndarray:
        if self.radii or f"{axis}s" not in self.periodic:
            return distance
        length = self._length(axis)
        return (distance + length / 2) % length - length / 2

    def _moments_on_cylinder(self, images: list[np.ndarray], axis: str) -> tuple[np.ndarray, np.ndarray]:
        """As CaloChallenge places its cells: at their middle radius, and at middle angles from −π to π."""
        weights = np.sum(images, axis=0, dtype=np.float64)
        rows, edges = weights.shape[1], np.array(self.radii)
        angles = (np.arange(rows) + 0.5) * 2 * np.pi / rows - np.pi
        places = np.outer(np.sin(angles) if axis == "row" else np.cos(angles), (edges[1:] + edges[:-1]) / 2)
        with np.errstate(invalid="ignore"):
            weights /= weights.sum((1, 2), keepdims=True)
        mean = (weights * places).sum((1, 2))
        return mean, np.sqrt((weights * (places - mean[:, None, None]) ** 2).sum((1, 2)))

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
        weights = weights_of(events)
        if name == "spectrum":
            return self.spectrum_edges, _summed(model, weights).clip(0), _summed(truth, weights).clip(0)
        edges = np.histogram_bin_edges(truth[np.isfinite(truth)], BINS)
        return edges, _histogram(model, edges, weights), _histogram(truth, edges, weights)

    def metric(self, name: str, events: PerEvent) -> float:
        weights = weights_of(events)
        if name.endswith("_separation"):
            return separation_power(*self.histograms(name.removesuffix("_separation"), events)[1:])
        if name in ("layer_energy_error", "occupancy_error"):
            observable = "layers" if name == "layer_energy_error" else "occupancy"
            model, truth = events[f"model_{observable}"], events[f"truth_{observable}"]
            error, total = (_summed(np.abs(rows), weights).sum() for rows in (model - truth, truth))
            return float(error / total) if total > 0 else np.nan
        residuals = self.residuals(events)
        if name in ("centroid_error", "width_error"):
            squares = sum(residuals[f"{name.removesuffix('_error')}_{axis}"] ** 2 for axis in _AXES)
            return float(np.sqrt(np.maximum(mean_of(np.asarray(squares), weights, np.isfinite(squares)), 0)))
        response = (residuals["response"], weights, np.isfinite(residuals["response"]))
        return abs(mean_of(*response) - 1) if name == "response_error" else spread_of(*response)

    def details(self, events: PerEvent) -> ShowerDetails:
        histograms = {}
        for name in HISTOGRAMS:
            edges, model, truth = self.histograms(name, events)
            histograms[name] = Histogram(edges=edges.tolist(), model=model.tolist(), truth=truth.tolist())
        residuals, weights = self.residuals(events), weights_of(events)
        model, truth = (np.average(events[f"{side}_layers"], 0, weights) for side in ("model", "truth"))
        return ShowerDetails(
            physics={name: self.metric(name, events) for name in PHYSICS_METRICS},
            histograms=histograms,
            residuals={name: _quantiles(values, weights) for name, values in residuals.items()},
            layer_energy=Profile(model=model.tolist(), truth=truth.tolist()),
        )
