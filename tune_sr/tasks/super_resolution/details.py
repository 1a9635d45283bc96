"""What is kept of a model's showers, for the tables and the report."""

import math

from tune_sr.data.layout import blocks
from tune_sr.data.summary import DataSummary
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
RESOLVED = "misplaced_energy_resolved"
PEAKS_FOUND = "peaks_found"
CLASSIFIER_AUC = "classifier_auc"
FEWEST_TO_CLASSIFY = 50  # events: a classifier that has learnt from fewer would flatter any model
PEAK_DISTANCES = (2, 3, 4, 5, 7, 10)  # in cells: where each bin starts. The last has no end
QUANTILES = (0.025, 0.16, 0.5, 0.84, 0.975)


class Profile(Record):
    model: list[Measured]
    truth: list[Measured]


class Histogram(Profile):
    """The outer bins hold the overflows."""

    edges: list[Measured]
    outside: tuple[Measured, Measured] | None = (
        None  # the model's, below and above; format 1 did not keep them
    )
    truth_outside: tuple[Measured, Measured] = (0, 0)
    variances: Profile | None = None  # of each bin, without the overflows


class PeakBins(Record):
    """By the PEAK_DISTANCES."""

    found: list[Measured]  # the share of the events
    events: list[Measured]  # as many unweighted ones would give the same uncertainty


class ShowerDetails(Record):
    physics: Metrics
    histograms: dict[str, Histogram]
    residuals: dict[str, list[Measured]]  # their QUANTILES
    layer_energy: Profile
    peaks: PeakBins | None = None


def copied_layers(summary: DataSummary) -> list[int]:
    """The fine layers, counted from 0, that are as fine in the inputs already. None, if all of them are."""
    copied, layer = [], 0
    for block in blocks(summary.inputs, summary.targets) or []:
        copied += [layer] if math.prod(block) == 1 else []
        layer += block[0]
    return copied if len(copied) < layer else []
