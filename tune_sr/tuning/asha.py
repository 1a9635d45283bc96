"""Asynchronous successive halving, decided from the recorded epochs."""

import math
from collections.abc import Iterable

import numpy as np

from tune_sr.spec.settings import Settings
from tune_sr.store.records import TrialRecord

_FEWEST_AT_RUNG = 3  # one rival's lucky start must not end a trial


def rungs(settings: Settings, epochs: int) -> list[int]:
    asha = settings.search.early_stopping
    grace = asha.grace or max(2, math.ceil(epochs / 4))
    found = [grace * asha.factor**n for n in range(epochs.bit_length())]
    return [] if asha.name == "none" else [rung for rung in found if rung < epochs]


def falls_behind(record: TrialRecord, everyone: Iterable[TrialRecord], settings: Settings) -> bool:
    """Whether a trial that has just ended an epoch should stop. `everyone` includes it."""
    epoch = len(record.epochs)
    if epoch not in rungs(settings, record.config["training"]["epochs"]):
        return False

    def score(trial: TrialRecord) -> float:
        row = trial.best(settings.metric, settings.sign, until=epoch) or trial.epochs[epoch - 1]
        return settings.sign * row[f"val_{settings.metric}"]

    rivals = [
        score(one)
        for one in everyone
        if len(one.epochs) >= epoch and one.status not in ("diverged", "failed")
    ]
    cutoff = np.quantile(rivals, 1 / settings.search.early_stopping.factor)
    return len(rivals) >= _FEWEST_AT_RUNG and bool(score(record) > cutoff)
