"""The stored summary of a model's showers, for the tables and the report."""

import re

from tune_sr.data.layout import Layout
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.store.records import Metrics
from tune_sr.support.json_values import Measured, Record

HISTOGRAMS = (
    "energy",
    "centroid_row",
    "centroid_column",
    "width_row",
    "width_column",
    "occupancy",
    "spectrum",
)
PHYSICS_METRICS = (
    "response_error",
    "energy_resolution",
    "layer_energy_error",
    "centroid_error",
    "width_error",
    "occupancy_error",
    *(f"{name}_separation" for name in HISTOGRAMS),
)
OVER_INCIDENT = "energy_over_incident"  # a further histogram, if the incident energy is a condition
ENERGY_RESPONSE = "energy_response"
RESOLVED = "misplaced_energy_resolved"
PEAKS_FOUND = "peaks_found"
CLASSIFIER_AUC = "classifier_auc"
FEWEST_TO_CLASSIFY = 50  # events: a classifier that has learnt from fewer would flatter any model
PEAK_DISTANCES = (2, 3, 4, 5, 7, 10)  # in cells: where each bin starts. The last has no end
QUANTILES = (0.025, 0.16, 0.5, 0.84, 0.975)
ROUNDING = 1e-4  # the share of the energy by which two images may differ and count as the same
_INCIDENT_ENERGY = re.compile(r"incident_?energ(y|ies)|e(nergy)?_?inc(ident)?", re.IGNORECASE)

# Keys of `DataSummary.fitted`.
COPIED = "copied"
LAYER_ENERGIES = "layer_energies"  # present if the classifier sees each layer's energy
NOISE_ABOVE, NOISE_BELOW = "noise_above", "noise_below"  # the baseline's thresholds, if the inputs are noisy


class ModelAndTruth(Record):
    model: list[Measured]
    truth: list[Measured]


class Histogram(ModelAndTruth):
    """A histogram of the model and of the truth. The outer bins include the overflows."""

    edges: list[Measured]
    outside: tuple[Measured, Measured] | None = None  # the model's under- and overflow, if they were counted
    truth_outside: tuple[Measured, Measured] = (0, 0)
    variances: ModelAndTruth | None = None  # of each bin, without the overflows


class PeakBins(Record):
    """The fraction of events whose peaks are found, in the bins of PEAK_DISTANCES."""

    found: list[Measured]  # the share of the events
    events: list[Measured]  # the effective number of events


class ShowerDetails(Record):
    physics: Metrics
    histograms: dict[str, Histogram]
    residuals: dict[str, list[Measured]]  # their QUANTILES
    layer_energy: ModelAndTruth
    peaks: PeakBins | None = None
    ring_energy: ModelAndTruth | None = None  # on a cylinder: the rings of one `RingSet` after another


def incident_energy_place(inputs: Layout) -> int | None:
    """Return where an event's flat inputs hold the condition that is named as the incident energy, if any."""
    conditions = inputs.of_conditions
    for number, (name, size) in enumerate(zip(conditions.names, conditions.sizes, strict=True)):
        if size == 1 and _INCIDENT_ENERGY.fullmatch(name):
            return inputs.image.size + sum(conditions.sizes[:number])
    return None


def copied_layers(summary: DataSummary) -> list[int]:
    """Return the fine layers, counted from 0, that the inputs already hold. If all are, return none."""
    copied = [int(layer) for layer in summary.fitted[COPIED]]
    return copied if len(copied) < len(summary.targets.total.layers) else []


def copied_names(summary: DataSummary) -> str:
    return " ".join(f"L{layer + 1}" for layer in copied_layers(summary))
