"""Optuna's suggestions, as a function of the recorded trials alone. So there is no state to lose."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from tune_sr.spec import distributions as dist
from tune_sr.store.records import Config, Status, TrialRecord
from tune_sr.support.json_values import Json
from tune_sr.support.optuna_notes import quiet_optuna

# TPE sees the best trials and the latest ones. That keeps a suggestion's cost flat in a long search.
_BEST, _LATEST = 15, 60


def _optuna(found: dist.Distribution) -> BaseDistribution:
    if isinstance(found, dist.Choice):
        return CategoricalDistribution(range(len(found.options)))
    if found.step:
        return IntDistribution(int(found.low), int(found.high), step=found.step)
    return FloatDistribution(found.low, found.high, log=found.log)


def _frozen(record: TrialRecord, score: float | None, known: dict[str, BaseDistribution]) -> FrozenTrial:
    """TPE ranks pruned trials behind complete ones, and those without a value last."""
    drawn: Json = {
        "params": record.point,
        "distributions": {name: known[name] for name in record.point},
    }
    if record.status == Status.COMPLETE and score is not None:
        return create_trial(value=score, **drawn)
    values = {len(record.epochs): score} if score is not None else {}
    return create_trial(state=TrialState.PRUNED, intermediate_values=values, **drawn)


def fixed_part(tree: Any, number: int, first: Config | None, sampler: str) -> dist.Point:
    """What is settled before the sampler is asked: its grid point, and all of the first trial."""
    everything = sampler == "grid"
    size = dist.grid_size(tree, everything)
    opening = dist.point_near(tree, first.model_dump()) if first else {}
    start = 0
    if first:  # start the grid at the previous winner's point, so that going round it repeats nothing
        agreeing = (n for n in range(size) if _agrees(dist.grid_point(tree, n, everything), opening))
        start = next(agreeing, 0)
    point = dist.grid_point(tree, (start + number) % size, everything)
    if number or (sampler == "random" and not first):
        return point
    middle = {found.name: found.at(0.5) for found in dist.walk(tree) if isinstance(found, dist.Range)}
    return middle | point | opening


def _agrees(point: dist.Point, other: dist.Point) -> bool:
    return all(other.get(name, value) == value for name, value in point.items())


def suggest(
    tree: Any, fixed: dist.Point, history: Sequence[tuple[TrialRecord, float | None]], sampler: str, seed: int
) -> dist.Point:
    """A point with just the active distributions. `history` has ended trials and scores to minimise."""
    known = {found.name: _optuna(found) for found in dist.walk(tree)}
    with quiet_optuna():
        if sampler == "tpe":
            # Optuna's own ten random trials at the start would be the whole of a small round.
            startup = max(3, min(10, 2 * len(known)))
            study = optuna.create_study(
                sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup)
            )
            scored = sorted((score, record.number) for record, score in history if score is not None)
            chosen = {number for _, number in scored[:_BEST]} | {
                record.number for record, _ in history[-_LATEST:]
            }
            study.add_trials([_frozen(*entry, known) for entry in history if entry[0].number in chosen])
        else:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=seed))
        study.enqueue_trial(fixed)
        trial = study.ask()
        dist.resolve(tree, lambda found: _draw(trial, found))
        return trial.params


def _draw(trial: optuna.Trial, found: dist.Distribution) -> Any:
    if isinstance(found, dist.Choice):
        return trial.suggest_categorical(found.name, range(len(found.options)))
    if found.step:
        return trial.suggest_int(found.name, int(found.low), int(found.high), step=found.step)
    return trial.suggest_float(found.name, found.low, found.high, log=found.log)
