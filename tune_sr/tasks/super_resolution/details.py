"""What is kept of a model's showers, for the tables and the report."""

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
QUANTILES = (0.025, 0.16, 0.5, 0.84, 0.975)


class Profile(Record):
    model: list[Measured]
    truth: list[Measured]


class Histogram(Profile):
    edges: list[Measured]


class ShowerDetails(Record):
    physics: Metrics
    histograms: dict[str, Histogram]
    residuals: dict[str, list[Measured]]  # their QUANTILES
    layer_energy: Profile
