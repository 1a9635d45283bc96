"""Decide which classes the efficiency is of, and whether there is enough background for `search.rate`."""

import math
from collections.abc import Mapping

import numpy as np

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import InputError, listing
from tune_sr.spec.settings import Rejection
from tune_sr.tasks.classification.classes import signal_classes
from tune_sr.tasks.classification.details import WorkingPoint

# Background events that must be able to pass. With fewer, the true cut has a chance of over 2.5% to lie
# beyond all of them, where no resample reaches, so a 95% interval would be too narrow.
FEWEST_PASSING = 4
_FEW_PASSING = 10


def signal_sets(summary: DataSummary, settings: Rejection) -> list[list[int]]:
    """Return the sets of classes that pass one cut as the signal. The other classes are its background.

    There is one set, unless no class is known to be background: each class is then the signal in turn.
    """
    signals = signal_classes(summary, settings)
    return [signals] if len(signals) < len(summary.classes) else [[index] for index in signals]


def lowest_rate(background: np.ndarray) -> float:
    """Return the lowest rate at which enough background events, of these weights, could pass a cut."""
    sizes = np.abs(background[background != 0])
    if len(sizes) < FEWEST_PASSING or not background.sum() > 0:
        return math.inf
    return float(np.partition(sizes, FEWEST_PASSING - 1)[:FEWEST_PASSING].sum() / background.sum())


def can_resolve(rate: float, background: np.ndarray) -> bool:
    return lowest_rate(background) <= rate * (1 + 1e-9)


def require_enough_events(
    rate: float, sets: list[list[int]], splits: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> None:
    """Refuse a rate that these splits cannot measure. Each has its events' class indices and weights."""
    for name, (labels, weights) in splits.items():
        members = [np.isin(labels, signals) for signals in sets]
        if not any(weights[is_signal].sum() > 0 for is_signal in members):
            raise InputError(
                f"search.rate: the {name} split has no signal to measure an efficiency on. "
                f"Add events, or raise data.split.{name}."
            )
        background = max((weights[~is_signal] for is_signal in members), key=lowest_rate)
        if not can_resolve(rate, background):
            lowest = lowest_rate(background)
            raising = f"raise the rate to {lowest * 1.05:.2g} or more, " if lowest < 0.9 else ""
            raise InputError(
                f"search.rate: at {rate:g}, fewer than {FEWEST_PASSING} of the {len(background):,} "
                f"background events in the {name} split could pass, which is too few to place the cut. "
                f"To mend that, {raising}add background events, or raise data.split.{name}."
            )


def remarks_on(point: WorkingPoint, summary: DataSummary) -> list[str]:
    """Say what the efficiency is of, and whether its cut rests on few events."""
    names = [summary.class_names[index] for signals in point.signals for index in signals]
    signal = f"class {listing(names, 5)}" if len(point.signals) == 1 else "each class, on average,"
    found = [f"The efficiency is the share of {signal} that passes where {point.rate:g} of the rest does."]
    if point.background_events < _FEW_PASSING:
        found.append(
            f"Its cut rests on {point.background_events:.2g} background events"
            f"{' (counted by their weights)' * bool(summary.mean_weight)}, so it is uncertain and tends to "
            "be too high. Add background events, or raise search.rate."
        )
    return found
