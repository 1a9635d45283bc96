"""Decide which classes are the signal, and whether the classes are too imbalanced for accuracy."""

import re
from collections.abc import Sequence

import numpy as np

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.spec.settings import Rejection

_SIGNAL = re.compile(r"signal|(?<![a-z])sig(?!ma)", re.IGNORECASE)
_BACKGROUND = re.compile(r"background|bc?kg|(?<![a-z])(bg(?![a-z])|no[nt]?[\W_]?sig)", re.IGNORECASE)
_RARE = 0.25  # of an even share
_MOST_CLASSES_WITH_A_RARE_ONE = 20  # among more classes, some are always rare


def named_signals(names: Sequence[int | str]) -> list[int]:
    """Return the indices of the classes named as signal, or else of all that are not named as background.

    The list is empty if no name indicates either.
    """
    others = [place for place, name in enumerate(names) if not _BACKGROUND.search(str(name))]
    signals = [place for place in others if _SIGNAL.search(str(names[place]))]
    chosen = signals or others
    return chosen if len(chosen) < len(names) else []


def signal_classes(summary: DataSummary, settings: Rejection) -> list[int]:
    """Return the indices of the classes that `rejection` takes for the signal, each against the rest."""
    names = [str(name) for name in summary.class_names]
    if settings.signal is not None:
        return [names.index(str(settings.signal))]
    if named := summary.fitted.get("signal_classes"):
        return [int(index) for index in named]
    return [1] if len(names) == 2 else list(range(len(names)))


def is_imbalanced(amounts: np.ndarray) -> bool:
    """Say whether a network could ignore a class and lose little accuracy, given each class's amount.

    That is so if one class holds most events and over twice as many as another, or if a class is rare.
    """
    shares = amounts[amounts > 0] / amounts[amounts > 0].sum()
    has_majority = shares.max() > max(0.5, 2 * shares.min())
    has_rare_class = len(shares) <= _MOST_CLASSES_WITH_A_RARE_ONE and shares.min() < _RARE / len(shares)
    return bool(has_majority or has_rare_class)
