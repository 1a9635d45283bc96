"""Turn a space into a `Problem`, and refuse all that can be refused before Ray starts."""

import json
from dataclasses import replace

import numpy as np

from tune_sr.compression.criteria import CRITERIA
from tune_sr.compression.weights import matches, prunable, to_prune
from tune_sr.data.opening import OpenData
from tune_sr.data.splitting.draw import swaps_for_rare_classes
from tune_sr.data.splitting.groups import LEFT_OUT
from tune_sr.data.splitting.splits import GROUPS, Split, Splits, SplitSource, deal, draw_splits
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.data.statistics.survey import survey
from tune_sr.errors import InputError, suggest
from tune_sr.spec.base import is_code
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import Space, draws
from tune_sr.store.code import UserCode
from tune_sr.study.chain.initial_weights import initial_state
from tune_sr.study.chain.weight_files import read_weights
from tune_sr.study.checks.arguments import check_arguments
from tune_sr.study.checks.dry_run import safe_draws
from tune_sr.study.checks.flips import check_flips, with_mirrors
from tune_sr.study.checks.own_step import with_own_training
from tune_sr.study.checks.quantizable import check_quantization
from tune_sr.study.space import completed
from tune_sr.support.generators import seeded
from tune_sr.support.seeds import derive
from tune_sr.tasks import task_named
from tune_sr.tasks.base import Task
from tune_sr.training.problem import Problem


def prepare(
    space: Space, data: OpenData, code: UserCode, summary: DataSummary | None = None
) -> tuple[Problem, Splits]:
    """Split the data and check the space against it. A resumed run passes its stored `summary`."""
    settings, task = space.settings, task_named(space.settings.task)
    _check_criterion(space)
    check_arguments(space, code)
    keys = {name: pair.keys for name, pair in data.pairs.items()}
    if (summary is None or summary.grouped) and data.groups is not None:
        keys[GROUPS] = {GROUPS: data.groups.key}
    fetch = code.run.fetch_staged if code.run else None
    source = SplitSource(settings.data, settings.seed, code.load, keys, fetch)
    is_new = summary is None
    if summary is None:
        data.refuse_random_datasets()
        with seeded(settings.seed):
            splits, summary = _first_splits(source, settings, task)
        summary = _with_scaling_of_weights(summary, space, task)
    else:
        splits = source.open(summary)
    check_flips(space, summary)
    problem = Problem(completed(space, task.default_model(summary)), summary, code, source)
    _check_built_in_models(space, problem)
    problem = replace(problem, safe_draws=safe_draws(problem.models, problem.settings))
    problem = with_own_training(space, problem, splits.train, is_new=is_new)
    _check_initial_weights(space, problem)
    _check_pruning(space, problem)
    check_quantization(space, problem, splits.train)
    return problem, splits


def _first_splits(source: SplitSource, settings: Settings, task: Task) -> tuple[Splits, DataSummary]:
    """Draw a new run's splits, and measure what the run must know about its data."""
    samples, swaps = source.samples(), []
    main = samples["main"]
    # Users shuffle their files with small seeds too. A draw from the same stream would depend on the class.
    seed, sample_seed = derive(settings.seed, "split"), derive(settings.seed, "sample")
    if task.roles.targets == "labels" and main.layouts[1].size == 1:
        groups, of_groups = deal(main, settings.data, seed)
        used = np.flatnonzero(groups != LEFT_OUT)
        swaps = swaps_for_rare_classes(of_groups, groups[used], Split(main, used).all_labels())
    splits = draw_splits(samples, settings.data, seed, swaps, sample_seed)
    summary = survey(splits, settings.data)
    summary = replace(summary, swaps=swaps, grouped=True, split_seed=seed, sample_seed=sample_seed)
    summary = task.survey(splits, summary, settings)
    return splits, with_mirrors(summary, splits.train, settings.data, task.roles)


def _with_scaling_of_weights(summary: DataSummary, space: Space, task: Task) -> DataSummary:
    """Take the targets' scaling from the initial weights, if tune_sr exported them with it."""
    weights, is_auto = space.settings.search.initial_weights, space.settings.data.target_scaling == "auto"
    if not (task.weights_need and is_auto and weights and weights.file) or weights.skip:
        return summary
    try:
        carried = json.loads(read_weights(weights.file).metadata["fitted"])
    except (InputError, AttributeError, KeyError):  # a file that cannot be read is refused further on
        return summary
    others = {key: values for key, values in summary.fitted.items() if key not in task.weights_need}
    return replace(summary, fitted=others | carried)


def _check_criterion(space: Space) -> None:
    name = space.settings.pruning.criterion
    if name not in CRITERIA and not is_code(name):
        message = f"unknown name {name!r}. {suggest(name, CRITERIA)} Or name your own: file.py:callable."
        raise space.document.error(("pruning", "criterion"), message)


def _check_built_in_models(space: Space, problem: Problem) -> None:
    for draw in draws(problem.settings.model, ("model",)):
        built_in = problem.task.models.get(draw.values["name"])
        if built_in and (objection := built_in.objection(problem.summary)):
            raise space.document.error(draw.locate(("name",)), objection)


def _check_initial_weights(space: Space, problem: Problem) -> None:
    settings = problem.settings.search.initial_weights
    if settings is None:
        return
    for model in problem.some_models():
        with space.document.blaming(("search", "initial_weights")):
            initial_state(settings, model)


def _check_pruning(space: Space, problem: Problem) -> None:
    pruning = problem.settings.pruning
    models = list(problem.some_models()) if pruning.levels() else []
    if not models:
        return
    names = {name for model in models for name, _ in model.named_parameters(remove_duplicate=False)}
    for pattern in pruning.exclude or []:
        if not any(matches(name, pattern) for name in names):
            layers = dict.fromkeys(name.removesuffix(".weight") for one in models for name in prunable(one))
            message = f"no layer is named '{pattern}'. {suggest(pattern, layers)}"
            raise space.document.error(("pruning", "exclude"), message)
    if not all(to_prune(model, pruning) for model in models):
        raise space.document.error(
            ("pruning",), "the model has no Linear, convolution, recurrent or attention weight left to prune."
        )
