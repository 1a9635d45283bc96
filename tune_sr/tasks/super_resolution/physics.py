"""Shower observables. Each batch of images is reduced at once to a few numbers for each event.

docs/comparing.md defines them. An event without energy has no centroid, width or response, and is left out of
those. If the targets have parts, the misplaced energy counts each part, each part has a misplaced energy
and a response of its own, and the other observables use their sum.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tune_sr.data.layout import Layout
from tune_sr.data.parts import part_names
from tune_sr.models.losses import PerEvent, weights_of
from tune_sr.tasks.super_resolution.classifier import Contest
from tune_sr.tasks.super_resolution.cylinder import Radii, cartesian_moments, ring_energies
from tune_sr.tasks.super_resolution.details import (
    CLASSIFIER_AUC,
    ENERGY_RESPONSE,
    HISTOGRAMS,
    OVER_INCIDENT,
    PEAK_DISTANCES,
    PEAKS_FOUND,
    PHYSICS_METRICS,
    QUANTILES,
    RESOLVED,
    Histogram,
    ModelAndTruth,
    PeakBins,
    ShowerDetails,
)
from tune_sr.tasks.super_resolution.peaks import compare_peaks, projected
from tune_sr.tasks.super_resolution.texture import texture

BINS = 30
_SIDES = ("model", "truth")
_AXES = {"row": 0, "column": 1}
_SEPARATIONS = {f"{name}_separation" for name in HISTOGRAMS}
_SAME = 1e-5  # values that differ by a smaller share differ by the rounding of float32 alone
_NARROW_BIN = 1e-3  # as a share of the value, for an observable that is the same in all true events
_COUNTS_AT_ONCE = 2**23


def separation_power(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return ½ Σ (a − b)² / (a + b) of the normalised histograms: 0 if equal, and 1 if disjoint.

    Two empty histograms, as of an observable that no event has, give NaN.
    """
    totals = first.sum(-1, keepdims=True), second.sum(-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        a, b = first / totals[0], second / totals[1]
        power = 0.5 * np.nansum(np.square(a - b) / (a + b), axis=-1, keepdims=True)
    if_empty = np.where(totals[0] != totals[1], 1.0, np.nan)
    return np.where((totals[0] != 0) & (totals[1] != 0), power, if_empty)[..., 0]


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 0)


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


def _edges(name: str, truth: np.ndarray) -> np.ndarray:
    """Return equal bins over the truth's range.

    If all true events have one value, that lies in the middle of a narrow bin, so that no rounding counts.
    """
    defined = truth[np.isfinite(truth)]
    low, high = (defined.min(), defined.max()) if len(defined) else (0.0, 0.0)
    size = max(abs(low), abs(high), 0 if name == "energy" else 1) or 1
    if high - low > _SAME * size:
        return np.linspace(low, high, BINS + 1)
    return low + (np.arange(BINS + 1) - BINS // 2 - 0.5) * _NARROW_BIN * size


def _bins(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return each value's bin. The outer bins hold the overflows."""
    return np.searchsorted(edges[1:-1], values, side="right")


def _histogram(values: np.ndarray, edges: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Sum the weights in each bin. np.histogram would subtract running sums, which loses steep weights."""
    defined = np.isfinite(values)
    return np.bincount(_bins(values[defined], edges), None if weights is None else weights[defined], BINS)


def _summed(rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    return rows.sum(0) if weights is None else weights @ rows


def over_incident_energy(events: PerEvent, incident: np.ndarray) -> PerEvent:
    """Return the predicted and the true energy of each event over its incident energy."""
    return {f"{side}_{OVER_INCIDENT}": _ratio(events[f"{side}_energy"], incident) for side in _SIDES}


@dataclass(frozen=True)
class Physics:
    layout: Layout
    threshold: float
    brightest: float
    periodic: tuple[str, ...] = ()
    radii: Radii = ()  # On a cylinder, whose rows are angles, "column" stands for x, and "row" for y.
    copied: tuple[int, ...] = ()  # the layers whose values the inputs hold already
    classifies_layers: bool = True  # whether the classifier sees each layer's energy
    incident_energy: int | None = None  # its place among an event's inputs

    @property
    def _resolved(self) -> list[int]:
        return [layer for layer in range(len(self.layout.total.layers)) if layer not in self.copied]

    @property
    def _overlaid(self) -> list[int]:
        """The resolved layers that lie over each other: on a cylinder, those with the finest one's radii."""
        if not self.radii:
            return self._resolved
        finest = max(self._resolved, key=np.diff(self.layout.layer_starts).__getitem__)
        return [layer for layer in self._resolved if self.radii[layer] == self.radii[finest]]

    @property
    def spectrum_edges(self) -> np.ndarray:
        return np.geomspace(self.threshold, max(self.brightest, 10 * self.threshold), BINS + 1)

    def per_event(self, predicted: np.ndarray, truth: np.ndarray) -> PerEvent:
        sides = {"model": self.observe(predicted), "truth": self.observe(truth)}
        events = {f"{side}_{name}": values for side, found in sides.items() for name, values in found.items()}
        layout = self.layout
        for name, cells in (("error", predicted - truth), ("total", truth)):
            sums = self._by_layer(np.abs(cells))
            events[f"layer_{name}"], events[f"part_{name}"] = layout.summed(sums), self._by_part(sums)
        model, true = (
            projected([images[n] for n in self._overlaid])
            for images in (layout.total.images(layout.summed(cells)) for cells in (predicted, truth))
        )
        events["peak_distance"], events["has_peaks"] = compare_peaks(model, true, self.periodic)
        return events

    def _by_layer(self, cells: np.ndarray) -> np.ndarray:
        """Return the sum of each layer of each part, as (events, layers)."""
        return np.stack([image.sum((1, 2), np.float64) for image in self.layout.images(cells)], axis=1)

    def _by_part(self, by_layer: np.ndarray) -> np.ndarray:
        return by_layer.reshape(len(by_layer), self.layout.parts, -1).sum(2)

    @property
    def _of_parts(self) -> dict[str, tuple[str, int]]:
        """The parts' own metrics, each with the metric that it stands for and the number of its part."""
        names = list(enumerate(part_names(self.layout)))
        return {f"{of}_{name}": (of, n) for of in ("misplaced_energy", ENERGY_RESPONSE) for n, name in names}

    def observe(self, cells: np.ndarray) -> PerEvent:
        """Return the observables of (events, cells)."""
        energies, layout = self._by_layer(cells), self.layout.total
        layers, cells = self.layout.summed(energies), self.layout.summed(cells)
        occupied = np.flatnonzero(cells >= np.float32(self.threshold))
        event, values = occupied // cells.shape[1], cells.reshape(-1)[occupied]
        bins = event * BINS + _bins(values, self.spectrum_edges)
        spectrum = np.bincount(bins, minlength=len(cells) * BINS).reshape(-1, BINS)
        found = {
            "energy": layers.sum(1),
            "layers": layers,
            "parts": self._by_part(energies),
            "occupancy": spectrum.sum(1).astype(float),
            "spectrum": spectrum.astype(np.int32),
            "too_bright": np.bincount(event[values > self.spectrum_edges[-1]], minlength=len(cells)),
        }
        found["texture"] = texture(layout, cells, occupied, self.spectrum_edges, self._resolved)
        if self.classifies_layers:
            logarithms = np.arcsinh(energies / self.threshold)
            found["texture"] = np.hstack([found["texture"], logarithms], dtype=np.float32)
        positive = layout.images(np.maximum(cells, 0))
        for name in _AXES:
            found[f"centroid_{name}"], found[f"width_{name}"] = (
                cartesian_moments(positive, self.radii, is_y=name == "row")
                if self.radii
                else self._moments(positive, name)
            )
        if self.radii:
            found["rings"] = ring_energies(layout.images(cells), self.radii)
        return found

    def _length(self, axis: str) -> int:
        return max(layer[_AXES[axis]] for layer in self.layout.layers)

    def _wrapped(self, distance: np.ndarray, axis: str) -> np.ndarray:
        if self.radii or f"{axis}s" not in self.periodic:
            return distance
        length = self._length(axis)
        return (distance + length / 2) % length - length / 2

    def _moments(self, images: list[np.ndarray], axis: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the energy-weighted mean and spread along an axis, in cells of the finest layer."""
        length = self._length(axis)
        profiles = [image.sum(2 - _AXES[axis], np.float64) for image in images]
        centres = np.concatenate([(np.arange(p.shape[1]) + 0.5) * length / p.shape[1] for p in profiles])
        weights = np.concatenate(profiles, axis=1)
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
        """Return the edges, and the model's and the true counts. A count below zero is taken as zero."""
        model, truth = events[f"model_{name}"], events[f"truth_{name}"]
        weights = weights_of(events)
        if name == "spectrum":
            return self.spectrum_edges, _summed(model, weights).clip(0), _summed(truth, weights).clip(0)
        edges = _edges(name, truth)
        return edges, _histogram(model, edges, weights).clip(0), _histogram(truth, edges, weights).clip(0)

    @property
    def metrics(self) -> list[str]:
        layers = [f"misplaced_energy_L{layer + 1}" for layer in range(len(self.layout.total.layers))]
        return [
            RESOLVED,
            *layers,
            *self._of_parts,
            PEAKS_FOUND,
            ENERGY_RESPONSE,
            *PHYSICS_METRICS,
            CLASSIFIER_AUC,
        ]

    def contest(self, events: PerEvent) -> Contest:
        groups = events["group"] if "group" in events else None  # noqa: SIM401 - `get` fills no column
        energies, weights = len(self.layout.layers) * self.classifies_layers, weights_of(events)
        return Contest.between(events["model_texture"], events["truth_texture"], weights, groups, energies)

    def metric(self, name: str, events: PerEvent) -> float:
        if name == CLASSIFIER_AUC:
            return self.contest(events).auc()
        if name in _SEPARATIONS:
            return float(separation_power(*self.histograms(name.removesuffix("_separation"), events)[1:]))
        return float(self._from_sums(name, _summed(self._terms(name, events), weights_of(events))))

    def resampled(
        self, names: Sequence[str], events: PerEvent, draws: Iterable[np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Compute these metrics on each resample. `draws` gives the indices of each one's events."""
        count, weights, draws = len(events["truth_energy"]), weights_of(events), iter(draws)
        contest = self.contest(events) if CLASSIFIER_AUC in names else None
        terms = {name: self._terms(name, events).astype(float) for name in names if name != CLASSIFIER_AUC}
        pieces: dict[str, list[np.ndarray]] = {name: [] for name in names}
        while some := list(islice(draws, max(1, _COUNTS_AT_ONCE // count))):
            counts = np.array([np.bincount(indices, minlength=count) for indices in some], float)
            counts *= 1 if weights is None else weights
            for name, own in terms.items():
                pieces[name].append(self._from_sums(name, counts @ own))
            if contest:
                pieces[CLASSIFIER_AUC].append(contest.resampled(some))
        found = {name: np.concatenate(own) for name, own in pieces.items()}
        for name, values in found.items():
            if name in _SEPARATIONS:  # a resample's noise can only add to a separation
                found[name] = (values - np.median(values) + self.metric(name, events)).clip(0, 1)
        return found

    def _terms(self, name: str, events: PerEvent) -> np.ndarray:
        """Return a metric's terms as (events, terms). `_from_sums` computes the metric from their sums."""
        if name in self._of_parts:
            of, part = self._of_parts[name]
            if of == ENERGY_RESPONSE:
                return np.column_stack([events[f"{side}_parts"][:, part] for side in _SIDES])
            return np.column_stack([events["part_error"][:, part], 2 * events["part_total"][:, part]])
        if name == ENERGY_RESPONSE:
            return np.column_stack([events[f"{side}_energy"] for side in _SIDES])
        if name in _SEPARATIONS:
            observable = name.removesuffix("_separation")
            return np.hstack([self._binned(observable, side, events) for side in _SIDES])
        if name.startswith("misplaced_energy"):
            layers = self._resolved if name == RESOLVED else [int(name.rpartition("L")[2]) - 1]
            error, total = (events[key][:, layers].sum(1) for key in ("layer_error", "layer_total"))
            return np.column_stack([error, 2 * total])
        if name == PEAKS_FOUND:
            return np.column_stack([events["has_peaks"], np.isfinite(events["peak_distance"])]).astype(float)
        if name in ("layer_energy_error", "occupancy_error"):
            observable = "layers" if name == "layer_energy_error" else "occupancy"
            model, truth = (
                events[f"{side}_{observable}"].reshape(len(events["truth_energy"]), -1) for side in _SIDES
            )
            return np.column_stack([np.abs(model - truth).sum(1), np.abs(truth).sum(1)])
        residuals = self.residuals(events)
        if name in ("centroid_error", "width_error"):
            values = np.hypot(*(residuals[f"{name.removesuffix('_error')}_{axis}"] for axis in _AXES))
        else:
            values = residuals["response"] - 1
        defined = np.isfinite(values)
        if name == "energy_resolution" and defined.any():  # a large mean would cost the spread precision
            values = values - np.median(values[defined])
        values = np.where(defined, values, 0)
        return np.column_stack([values, values**2, defined])

    def _from_sums(self, name: str, sums: np.ndarray) -> np.ndarray:
        if name in _SEPARATIONS:
            return separation_power(*np.split(sums.clip(0), 2, axis=-1))
        if sums.shape[-1] == 2:
            return _ratio(sums[..., 0], sums[..., 1])
        mean, square = (_ratio(sums[..., place], sums[..., 2]) for place in (0, 1))
        if name == "response_error":
            return np.abs(mean)
        return np.sqrt((square - mean**2 if name == "energy_resolution" else square).clip(0))

    def _binned(self, name: str, side: str, events: PerEvent) -> np.ndarray:
        """Return each event's contribution to a histogram, as (events, bins)."""
        values = events[f"{side}_{name}"]
        if name == "spectrum":
            return values
        bins = _bins(values, _edges(name, events[f"truth_{name}"]))
        return (bins[:, None] == np.arange(BINS)) & np.isfinite(values)[:, None]

    def _histogram_details(self, name: str, events: PerEvent) -> Histogram:
        edges, model, truth = self.histograms(name, events)
        weights = weights_of(events)
        squares = np.ones(len(events["truth_energy"])) if weights is None else weights**2
        outside, variances = {}, {}
        for side in _SIDES:
            values = events[f"{side}_{name}"]
            if name == "spectrum":
                beyond = np.column_stack([np.zeros(len(values)), events[f"{side}_too_bright"]])
                variances[side] = (squares @ np.square(values, dtype=float)).tolist()
            else:
                below, above = _SAME * np.abs(edges[[0, -1]])  # rounding alone makes no overflow
                beyond = np.column_stack([values < edges[0] - below, values > edges[-1] + above])
                variances[side] = _histogram(values, edges, squares * ~beyond.any(1)).tolist()
            outside[side] = tuple(_summed(beyond.astype(float), weights).tolist())
        return Histogram(
            edges=edges.tolist(),
            model=model.tolist(),
            truth=truth.tolist(),
            outside=outside["model"],
            truth_outside=outside["truth"],
            variances=ModelAndTruth(**variances),
        )

    def _peak_bins(self, events: PerEvent) -> PeakBins:
        distance, weights = events["peak_distance"], weights_of(events)
        has_two = np.isfinite(distance)
        own = np.ones(has_two.sum()) if weights is None else weights[has_two]
        bins = np.searchsorted(PEAK_DISTANCES[1:], distance[has_two], side="right")
        found, total, squares = (
            np.bincount(bins, part, len(PEAK_DISTANCES))
            for part in (own * events["has_peaks"][has_two], own, own**2)
        )
        return PeakBins(found=_ratio(found, total).tolist(), events=_ratio(total**2, squares).tolist())

    def details(self, events: PerEvent) -> ShowerDetails:
        names = HISTOGRAMS if self.incident_energy is None else (*HISTOGRAMS, OVER_INCIDENT)
        histograms = {name: self._histogram_details(name, events) for name in names}
        residuals, weights = self.residuals(events), weights_of(events)

        def profile(name: str) -> ModelAndTruth:
            means = {side: np.average(events[f"{side}_{name}"], 0, weights).tolist() for side in _SIDES}
            return ModelAndTruth(**means)

        return ShowerDetails(
            physics={name: self.metric(name, events) for name in self.metrics},
            histograms=histograms,
            residuals={name: _quantiles(values, weights) for name, values in residuals.items()},
            layer_energy=profile("layers"),
            peaks=self._peak_bins(events),
            ring_energy=profile("rings") if self.radii else None,
        )
