"""Score rounds on new events."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import nn

from tune_sr.data.loading.batches import Loader
from tune_sr.models.losses import PerEvent
from tune_sr.models.trained_loss import share_trained_loss
from tune_sr.predict.new_files import NewEvents
from tune_sr.results.intervals import interval_columns
from tune_sr.results.stored import StoredRun
from tune_sr.spec.training import Training
from tune_sr.store.run import Winner
from tune_sr.support.generators import seeded
from tune_sr.tasks.bootstrap import Chosen
from tune_sr.tasks.scorer import Scorer
from tune_sr.training.checkpoint import load_winner
from tune_sr.training.evaluation import evaluate

_BATCH = 256

Bounds = Sequence[tuple[float, float]]  # each bin's lower and upper edge


class _Streaming(Loader):
    def fits(self, split: object, bytes_per_event: float) -> bool:
        return False


@dataclass(frozen=True)
class _Bin:
    columns: dict[str, object]  # the table's columns that describe the bin
    indices: np.ndarray


@dataclass(frozen=True)
class _Scored:
    values: dict[str, float]
    resamples: dict[str, np.ndarray]


def evaluation_table(
    stored: StoredRun, winners: Sequence[Winner], new: NewEvents, bounds: Bounds | None
) -> pd.DataFrame:
    """Return a row of scores for each round and each bin that holds events.

    Each difference is from the dense round, and its interval is computed on the same resamples of both.
    """
    scorer, dense, bins = stored.scorer, stored.winner(0), _bins(new, bounds)

    def scored(model: nn.Module, winner: Winner, *, with_intervals: bool = True) -> list[_Scored]:
        training = Training.model_validate(winner.result.config.training)
        with seeded(stored.settings.seed):
            events = evaluate(scorer.thorough_evaluator(model, training, _Streaming()), new.split, _BATCH)
        return [_score(scorer, Chosen(events, one.indices), with_intervals) for one in bins]

    dense_model = load_winner(stored.models, dense).deployed()
    of_dense, baseline = scored(dense_model, dense), scorer.baseline_beside(dense_model, new.split)
    if baseline is not None:
        share_trained_loss(dense_model, baseline)
    of_baseline = None if baseline is None else scored(baseline, dense, with_intervals=False)
    rows = []
    for winner in winners:
        own = of_dense if winner is dense else scored(load_winner(stored.models, winner).deployed(), winner)
        for place, one in enumerate(bins):
            row = {"round": winner.experiment.round, "nonzero_weights": winner.result.nonzero_weights}
            scores = _columns(own[place], of_dense[place], of_baseline[place] if of_baseline else None)
            rows.append(row | one.columns | scores)
    return pd.DataFrame(rows)


def _bins(new: NewEvents, bounds: Bounds | None) -> list[_Bin]:
    """Return the bins that hold events. The last bin, and a bin of one value, include their upper edge."""
    if bounds is None or new.binned is None:
        return [_Bin({"events": len(new.split)}, np.arange(len(new.split)))]
    found = []
    for low, high in bounds:
        below = new.binned <= high if high in (low, bounds[-1][1]) else new.binned < high
        indices = np.flatnonzero((new.binned >= low) & below)
        if len(indices):
            found.append(_Bin({"bin_low": low, "bin_high": high, "events": len(indices)}, indices))
    return found


def _score(scorer: Scorer, events: PerEvent, with_intervals: bool) -> _Scored:
    names = scorer.all_metrics()
    return _Scored(
        {name: scorer.value(name, events) for name in names},
        scorer.bootstrap(events, names) if with_intervals else {},
    )


def _columns(own: _Scored, dense: _Scored, baseline: _Scored | None) -> dict[str, object]:
    row: dict[str, object] = {}
    for name, value in own.values.items():
        row |= {name: value} | interval_columns(name, own.resamples[name])
        row[f"{name}_diff"] = value - dense.values[name]
        row |= interval_columns(f"{name}_diff", own.resamples[name] - dense.resamples[name])
        row[f"baseline_{name}"] = baseline.values[name] if baseline else np.nan
    return row
