"""Draw trials with Optuna, as a function of the recorded trials alone, so that a resume loses no state."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial
from torch.quasirandom import SobolEngine

from tune_sr.spec import distributions as dist
from tune_sr.spec.base import is_code
from tune_sr.spec.for_optuna import draw_point, optuna_distribution, startup_trials
from tune_sr.spec.functions import name_of
from tune_sr.spec.settings import Settings
from tune_sr.store.records import Config, Status, TrialRecord
from tune_sr.study.search.own_sampler import Past
from tune_sr.study.search.plan import Plan, config_at
from tune_sr.study.search.ranking import Ranking
from tune_sr.support.json_values import Json
from tune_sr.support.optuna_notes import quiet_optuna
from tune_sr.support.seeds import derive

# TPE sees the best trials and the latest ones. That keeps a suggestion's cost flat in a long search.
_BEST, _LATEST = 15, 60


class Observation(NamedTuple):
    """An earlier trial, as the sampler sees it."""

    record: TrialRecord
    score: float | None  # to minimise; None for one that runs, or cannot win
    is_final: bool  # if not, the score compares only with those of trials that were stopped at the same epoch


def new_trial(
    settings: Settings, plan: Plan, ranking: Ranking, records: Mapping[int, TrialRecord]
) -> TrialRecord:
    """Draw the next trial. With scout epochs, all are short but the last, which repeats the best in full."""
    number = next(n for n in range(len(records) + 1) if n not in records)
    is_last, earlier = number == plan.trials - 1, list(records.values())
    best = ranking.winner(earlier) if plan.scout_epochs and is_last else None
    point = best.point if best else _next_point(settings, plan, ranking, earlier, number)
    config = config_at(plan.tree, point)
    if plan.scout_epochs and not is_last:
        shorter = config.training | {"epochs": min(plan.scout_epochs, config.epochs)}
        config = config.model_copy(update={"training": shorter})
    running = [one.number for one in earlier if plan.sampler and one.status == Status.RUNNING]
    return TrialRecord(number=number, point=point, config=config, drawn_beside=running)


def _next_point(
    settings: Settings, plan: Plan, ranking: Ranking, records: list[TrialRecord], number: int
) -> dist.Point:
    kind = name_of(settings.search.sampler)
    if plan.sampler:
        past = {
            one.number: Past(
                one.point, one.drawn_beside, one.status != Status.RUNNING, ranking.objectives(one)
            )
            for one in records
        }
        return plan.sampler.next_point(number, past, lambda n: fixed_part(plan.tree, n, plan.first, kind))
    seed = derive(plan.experiment.seed(settings.seed, number), "sampler")
    history = [
        Observation(record, score, is_final=bool(ranking.needed_costs) or record.status == Status.COMPLETE)
        for record, score in zip(records, ranking.for_sampler(records, seed), strict=True)
    ]
    fixed = fixed_part(plan.tree, number, plan.first, kind)
    # TPE avoids running trials, and a whole wave of them would drive it away from all that it has learned.
    # They stay in a space without a continuous range, where it would else draw the same point again.
    if any(isinstance(one, dist.Range) and not one.step for one in dist.walk(plan.tree)):
        history = [
            seen for seen in history if not (seen.record.wave and seen.record.status == Status.RUNNING)
        ]
    if kind == "tpe":
        scrambling = derive(plan.experiment.seed(settings.seed, 0), "first wave")
        fixed = _startup_point(plan.tree, number, history, scrambling) | fixed
    return suggest(plan.tree, fixed, history, kind, seed)


def _frozen(seen: Observation, known: dict[str, BaseDistribution]) -> FrozenTrial:
    """Convert a trial for TPE. It avoids running ones, and ranks pruned ones low and unscored ones last."""
    record, score = seen.record, seen.score
    drawn: Json = {"params": record.point, "distributions": {name: known[name] for name in record.point}}
    if record.status == Status.RUNNING:
        return create_trial(state=TrialState.RUNNING, **drawn)
    if seen.is_final and score is not None:
        return create_trial(value=score, **drawn)
    values = {len(record.epochs): score} if score is not None else {}
    return create_trial(state=TrialState.PRUNED, intermediate_values=values, **drawn)


def _startup_point(tree: Any, number: int, history: Sequence[Observation], seed: int) -> dist.Point:
    """Return a point of a scrambled Sobol sequence, or nothing once enough trials have ended for TPE."""
    found = list(dist.walk(tree))
    if not found or sum(seen.record.status != Status.RUNNING for seen in history) >= startup_trials(tree):
        return {}
    fractions = SobolEngine(len(found), scramble=True, seed=seed).fast_forward(number).draw()[0].tolist()
    return {one.name: drawn_at(one, fraction) for one, fraction in zip(found, fractions, strict=True)}


def drawn_at(found: dist.Distribution, fraction: float) -> float:
    if isinstance(found, dist.Range) and not found.step:
        return found.at(fraction)
    count = len(found.options) if isinstance(found, dist.Choice) else dist.grid_size(found, everything=True)
    place = min(int(fraction * count), count - 1)
    return place if isinstance(found, dist.Choice) else int(found.low) + place * (found.step or 1)


def fixed_part(tree: Any, number: int, first: Config | None, sampler: str) -> dist.Point:
    """Return the values that the sampler does not choose: the grid point, and all of the first trial."""
    everything = sampler == "grid"
    size = dist.grid_size(tree, everything)
    opening = dist.point_near(tree, first.model_dump()) if first else {}
    start = 0
    if first:  # start the grid at the previous winner's point, so that going round it repeats nothing
        agreeing = (n for n in range(size) if _agrees(dist.grid_point(tree, n, everything), opening))
        start = next(agreeing, 0)
    point = dist.grid_point(tree, (start + number) % size, everything)
    if number or ((sampler == "random" or is_code(sampler)) and not first):
        return point
    middle = {found.name: found.at(0.5) for found in dist.walk(tree) if isinstance(found, dist.Range)}
    return middle | point | opening


def _agrees(point: dist.Point, other: dist.Point) -> bool:
    return all(other.get(name, value) == value for name, value in point.items())


def suggest(
    tree: Any, fixed: dist.Point, history: Sequence[Observation], sampler: str, seed: int
) -> dist.Point:
    """Return the next point to try. It holds only the distributions that its choices make active."""
    known = {found.name: optuna_distribution(found) for found in dist.walk(tree)}
    with quiet_optuna():
        if sampler == "tpe":
            tpe = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=startup_trials(tree), constant_liar=True
            )
            study = optuna.create_study(sampler=tpe)
            scored = sorted((seen.score, seen.record.number) for seen in history if seen.score is not None)
            chosen = {number for _, number in scored[:_BEST]}
            chosen |= {seen.record.number for seen in history[-_LATEST:]}
            chosen |= {seen.record.number for seen in history if seen.record.status == Status.RUNNING}
            study.add_trials([_frozen(seen, known) for seen in history if seen.record.number in chosen])
        else:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=seed))
        study.enqueue_trial(fixed)
        return draw_point(study.ask(), tree)
