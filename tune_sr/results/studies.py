"""Convert a round's trials to an Optuna study, and a winner's settings to a space."""

import json
import math
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from tune_sr.errors import InputError, listing
from tune_sr.results.stored import StoredRun
from tune_sr.spec import distributions as dist
from tune_sr.spec.for_optuna import optuna_distribution
from tune_sr.spec.space import search_tree
from tune_sr.spec.usercode import Bundle
from tune_sr.store.records import Status, TrialRecord
from tune_sr.store.run import Winner, lineage
from tune_sr.support.json_values import Json
from tune_sr.support.optuna_notes import quiet_optuna

_STATES = {
    Status.COMPLETE: TrialState.COMPLETE,
    Status.STOPPED: TrialState.PRUNED,
    Status.RUNNING: TrialState.RUNNING,
}


def study_of(stored: StoredRun, round_: int) -> optuna.Study:
    records = [
        record for experiment, record in stored.trials if experiment.is_main and experiment.round == round_
    ]
    if not records:
        begun = sorted({experiment.round for experiment, _ in stored.trials})
        raise InputError(
            f"{stored.run.location} has no trial in round {round_}. Its rounds are: {listing(begun)}."
        )
    metric, costs = stored.metric, stored.settings.search.costs
    known = {found.name: found for found in dist.walk(search_tree(stored.settings, round_))}
    name = f"val_{metric.name}" if metric.ideal is None else f"|val_{metric.name} − {metric.ideal:g}|"
    with quiet_optuna():
        directions: Any = ["maximize" if metric.mode == "max" else "minimize", *["minimize"] * len(costs)]
        study = optuna.create_study(study_name=f"round_{round_}", directions=directions)
        study.set_metric_names([name, *costs])
        study.add_trials([_trial(stored, record, known) for record in records])
    return study


def _trial(stored: StoredRun, record: TrialRecord, known: dict[str, dist.Distribution]) -> FrozenTrial:
    metric, costs = stored.metric, stored.settings.search.costs
    params: Json = {}
    distributions: dict[str, BaseDistribution] = {}
    for name, drawn in record.point.items():
        found = known[name]
        if isinstance(found, dist.Choice):
            labels = _labels(found)
            params[name], distributions[name] = labels[int(drawn)], CategoricalDistribution(labels)
        else:
            params[name], distributions[name] = drawn, optuna_distribution(found)
    curve = {row.epoch: metric.sign * metric.score(row.val[metric.name]) for row in record.epochs}
    best, state = metric.best_epoch(record.epochs), _STATES.get(record.status, TrialState.FAIL)
    spent = [record.costs.get(name, math.nan) for name in costs]
    values = [curve[best.epoch], *spent] if best else [math.nan]
    has_values = record.status.succeeded and not any(map(math.isnan, values))
    # Optuna leaves stopped ("pruned") trials out of a Pareto front, so with costs they count as complete.
    if record.status.succeeded and (costs or not has_values):
        state = TrialState.COMPLETE if has_values else TrialState.PRUNED
    return create_trial(
        state=state,
        values=values if has_values else None,
        params=params,
        distributions=distributions,
        intermediate_values=curve,
        user_attrs={"status": record.status.value},
    )


def _labels(choice: dist.Choice) -> list[Any]:
    """Return a choice's options as unique labels that Optuna accepts: scalars, or else JSON text."""
    plain = [dist.values_at(option, {}) for option in choice.options]
    labels = [json.dumps(one) if isinstance(one, dict | list) else one for one in plain]
    return labels if len(set(labels)) == len(labels) else [f"{n}: {label}" for n, label in enumerate(labels)]


def space_of(stored: StoredRun, winner: Winner) -> Json:
    """Return a space with one trial in each round that led to this winner, from the dense winner's values."""
    rounds = lineage(stored.chain(), winner.experiment.round)
    space = stored.settings.model_dump(mode="json", exclude_defaults=True)
    kept_keys = ("metric", "mode", "rejection", "rate", "budget", "initial_weights")
    search = {key: value for key, value in space.pop("search", {}).items() if key in kept_keys}
    pruning = space.pop("pruning", {})
    for key in ("controls", "replicates", "quantization"):
        space.pop(key, None)
    dense = rounds[0].result.config
    space |= {"model": dense.model, "training": dense.training, "search": search | {"trials": 1}}
    if stored.settings.quantization:
        space["quantization"] = _quantization(stored, rounds)
    if len(rounds) > 1:
        for key in ("sparsity", "rounds", "amount", "scout_epochs", "stop_outside_tolerance"):
            pruning.pop(key, None)
        levels = sorted({one.result.goal.sparsity for one in rounds} - {0.0})
        later = {"trials": 1, "training": winner.result.config.training}
        space["pruning"] = pruning | ({"sparsity": levels} if levels else {}) | later
    return _with_code_located(space, stored.header.code)


def _with_code_located(values: Any, code: dict[str, Bundle]) -> Any:
    """Make the paths in code names absolute, so that the space can be saved anywhere."""
    if isinstance(values, dict):
        return {key: _with_code_located(item, code) for key, item in values.items()}
    bundle = code.get(values) if isinstance(values, str) else None
    if bundle is None or bundle.fingerprint or bundle.root is None:
        return values
    stem = bundle.module.replace(".", "/")
    file = f"{stem}.py" if f"{stem}.py" in bundle.files else f"{stem}/__init__.py"
    return f"{Path(bundle.root, file)}:{values.rpartition(':')[2]}"


def _quantization(stored: StoredRun, rounds: list[Winner]) -> Json:
    settings, results = stored.settings, [winner.result for winner in rounds]
    assert settings.quantization is not None
    section = _by_round([result.config.quantization for result in results])
    limits = [
        one.goal.bops if one.config.widths and one.config.widths.is_learned else None for one in results[1:]
    ]
    while len(limits) > 1 and limits[-1] == limits[-2]:  # the last one holds for the rounds after it
        limits.pop()
    if any(limits):
        section["bops"] = limits
    return section | settings.quantization.model_dump(
        include={"target", "clock_period"}, exclude_defaults=True
    )


def _by_round(values: list[Any]) -> Any:
    if all(isinstance(one, dict) for one in values):
        return {key: _by_round([one.get(key) for one in values]) for key in values[-1]}
    return values[0] if all(one == values[0] for one in values) else values
