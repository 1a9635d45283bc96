"""What the verdict says about a round's showers, and what a search says about its inputs' calibration."""

import math
from collections.abc import Iterable, Iterator

from tune_sr.data.parts import part_names
from tune_sr.data.statistics.calibration import calibrations_of
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.tasks.super_resolution.details import (
    CLASSIFIER_AUC,
    ENERGY_RESPONSE,
    NOISE_ABOVE,
    RESOLVED,
    ROUNDING,
    ShowerDetails,
    copied_names,
)


def describe_calibration(summary: DataSummary) -> str:
    """Return a sentence to follow the targets' description, if the inputs do not sum to them."""
    layers = [one for one in calibrations_of(summary) if one.is_estimated]
    if not layers or summary.inputs.image.size == summary.targets.size:  # Upsampling would look like noise.
        return ""
    found = []
    if any(one.noise for one in layers):
        found.append(f"a noise of {_range(one.noise for one in layers)}")
    if any(one.pedestal for one in layers):
        found.append(f"a pedestal of {_range(one.pedestal for one in layers)}")
    if any(one.gain != 1 for one in layers):
        found.append(f"a sampling fraction of {_range(1 / one.gain for one in layers)}")
    measured = f", with {' and '.join(found)}" if found else ""
    count = f"{len(layers)} of {len(summary.inputs.layers)} layers"
    return f". The inputs differ from their sums in {count}{measured}"


def _range(values: Iterable[float]) -> str:
    low, *_, high = sorted([*values] * 2)
    return " to ".join(dict.fromkeys(f"{float(f'{value:.2g}'):g}" for value in (low, high)))


def remarks_on(summary: DataSummary, details: ShowerDetails) -> list[str]:
    metrics, found = details.physics, [*_on_energy(summary, details), *_on_baseline(summary)]
    if (copied := copied_names(summary)) and RESOLVED in metrics:
        found.append(
            f"The inputs hold {copied} at full resolution already. In the other layers, "
            f"it misplaces {metrics[RESOLVED]:.3g} of the energy."
        )
    if math.isfinite(auc := metrics.get(CLASSIFIER_AUC, math.nan)):
        found.append(
            f"A classifier tells its showers from true ones with an AUC of {auc:.2f}; 0.5 is chance."
        )
    return found


def _on_energy(summary: DataSummary, details: ShowerDetails) -> Iterator[str]:
    """Give the energy response unless it is 1 in every event, and each part's scores."""
    metrics, truth = details.physics, sum(details.layer_energy.truth)
    response = sum(details.layer_energy.model) / truth if truth else math.nan
    if abs(response - 1) > ROUNDING or metrics["energy_resolution"] > ROUNDING:
        yield (
            f"Its energy response is {response:.3f}: that is the predicted energy of all events over the "
            f"true one. From event to event, the ratio has a spread of {metrics['energy_resolution']:.2g}."
        )
    for name in part_names(summary.targets):
        if f"misplaced_energy_{name}" in metrics:
            yield (
                f"Of the part {name} it misplaces {metrics[f'misplaced_energy_{name}']:.3g}, with an energy "
                f"response of {metrics[f'{ENERGY_RESPONSE}_{name}']:.3f}."
            )


def _on_baseline(summary: DataSummary) -> Iterator[str]:
    if any(one.gain != 1 or one.pedestal for one in calibrations_of(summary)):
        yield "The even split first calibrates each layer, by the gain that the training events show."
    if NOISE_ABOVE in summary.fitted:
        yield (
            "The inputs are noisy, so the even split first drops the cells below a threshold, "
            "which was fitted on the training events."
        )
