"""From a space to a problem: everything that can be refused before Ray starts."""

import json
from dataclasses import replace

from torch import nn

from tune_sr.compression.criteria import CRITERIA
from tune_sr.compression.weights import matches, prunable, to_prune
from tune_sr.data.pairs import Pair
from tune_sr.data.rare_classes import swaps_for_rare_classes
from tune_sr.data.splits import Splits, SplitSource
from tune_sr.data.summary import DataSummary
from tune_sr.data.survey import survey
from tune_sr.errors import InputError, suggest
from tune_sr.spec import usercode
from tune_sr.spec.base import is_code
from tune_sr.spec.code import mentions
from tune_sr.spec.space import Space, draws
from tune_sr.store.code import UserCode
from tune_sr.study.initial_weights import initial_state
from tune_sr.study.quantizable import check_quantization
from tune_sr.study.rehearsal import safe_draws
from tune_sr.study.space import completed
from tune_sr.study.weight_files import read_weights
from tune_sr.support.generators import seeded
from tune_sr.tasks import task_named
from tune_sr.tasks.base import Task
from tune_sr.training.problem import Problem


def prepare(
    space: Space, pairs: dict[str, Pair], code: UserCode, summary: DataSummary | None = None
) -> tuple[Problem, Splits]:
    """`summary` is that of the run that is being resumed."""
    settings, task = space.settings, task_named(space.settings.task)
    _check_criterion(space)
    _check_arguments(space, code)
    keys = {name: pair.keys for name, pair in pairs.items()}
    fetch = code.run.fetch_staged if code.run else None
    source = SplitSource(settings.data, settings.seed, code.load, keys, fetch)
    splits = source.open(summary)
    if summary is None:
        with seeded(settings.seed):
            has_classes = task.roles.targets == "labels" and splits.train.events.layouts[1].size == 1
            swaps = swaps_for_rare_classes(splits) if has_classes else []
            splits = splits.swapped(swaps)
            summary = task.survey(splits, replace(survey(splits, settings.data), swaps=swaps), settings)
        summary = _as_the_weights_need(summary, space, task)
    problem = Problem(completed(space, task.default_model(summary)), summary, code, source)
    _check_built_in_models(space, problem)
    problem = replace(problem, safe_draws=safe_draws(problem.models, problem.settings))
    _check_initial_weights(space, problem)
    _check_pruning(space, problem)
    check_quantization(space, problem, splits.train)
    return problem, splits


def _as_the_weights_need(summary: DataSummary, space: Space, task: Task) -> DataSummary:
    """Initial weights that we have exported say how their targets were scaled."""
    weights = space.settings.search.initial_weights
    if (
        not (task.weights_need and weights and weights.file)
        or weights.skip
        or space.settings.data.target_scaling != "auto"
    ):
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


def _check_arguments(space: Space, code: UserCode) -> None:
    for mention in mentions(space.settings):
        function = code.load(mention.name)
        is_dataset = mention.key[0] == "data" and hasattr(function, "__getitem__")
        is_callback = mention.key[:2] == ("search", "callbacks") and hasattr(function, "on_trial_result")
        if not (callable(function) or is_dataset or is_callback):
            raise space.document.error(
                mention.key, f"a {type(function).__name__} cannot be called. Give a class or a function."
            )
        if mention.arguments is None:
            continue
        if isinstance(function, nn.Module) or not callable(function):
            if mention.arguments:
                extra = (*mention.key[:-1], next(iter(mention.arguments)))
                raise space.document.error(
                    extra, "an object that is built already takes no arguments. Give its class."
                )
            continue
        if wrong := usercode.unexpected_argument(function, mention.arguments):
            key, message = wrong
            raise space.document.error((*mention.key[:-1], key), message)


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
        try:
            initial_state(settings, model)
        except InputError as error:
            raise space.document.error(("search", "initial_weights"), str(error)) from None


def _check_pruning(space: Space, problem: Problem) -> None:
    pruning = problem.settings.pruning
    models = list(problem.some_models()) if pruning.levels() else []
    if not models:
        return
    names = {name for model in models for name, _ in model.named_parameters(remove_duplicate=False)}
    for pattern in pruning.exclude or []:
        if not any(matches(name, pattern) for name in names):
            layers = dict.fromkeys(
                name.removesuffix(".weight") for model in models for name in prunable(model)
            )
            raise space.document.error(
                ("pruning", "exclude"), f"no layer is named '{pattern}'. {suggest(pattern, layers)}"
            )
    if not all(to_prune(model, pruning) for model in models):
        raise space.document.error(
            ("pruning",), "the model has no Linear, convolution, recurrent or attention weight left to prune."
        )
