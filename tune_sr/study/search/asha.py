"""Early stopping by asynchronous successive halving (ASHA), decided from the recorded epochs."""

import math
from collections.abc import Iterable

import numpy as np

from tune_sr.spec.settings import Asha
from tune_sr.store.records import TrialRecord
from tune_sr.study.search.ranking import Ranking

FEWEST_AT_RUNG = 3  # one rival's lucky start must not end a trial


def rungs(asha: Asha, epochs: int) -> list[int]:
    """Return the epochs after which trials are compared."""
    if asha.name == "none":
        return []
    grace = asha.grace or max(2, math.ceil(epochs / 4))
    found = [grace * asha.factor**n for n in range(epochs.bit_length())]
    return [rung for rung in found if rung < epochs]


def falls_behind(record: TrialRecord, everyone: Iterable[TrialRecord], asha: Asha, ranking: Ranking) -> bool:
    """Return whether a trial that has just ended an epoch should stop. `everyone` includes it."""
    epoch = len(record.epochs)
    if epoch not in rungs(asha, record.config.epochs):
        return False
    rivals = [one for one in everyone if len(one.epochs) >= epoch and not one.status.broken]
    if len(rivals) < FEWEST_AT_RUNG:
        return False
    standings = ranking.standings(rivals, epoch)
    own = standings[[one.number for one in rivals].index(record.number)]
    return bool(own > np.quantile(standings, 1 / asha.factor))
