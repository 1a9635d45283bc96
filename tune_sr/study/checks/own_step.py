"""Adopt a model's own training code, and refuse a step with which the results would be wrong."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace

import torch
from torch import nn

from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.datasets import DatasetEvents
from tune_sr.data.splitting.splits import Split, Splits
from tune_sr.errors import InputError
from tune_sr.models.losses import BatchLoss
from tune_sr.spec import distributions as dist
from tune_sr.spec.base import is_code
from tune_sr.spec.data import name_shorthand
from tune_sr.spec.functions import name_of
from tune_sr.spec.space import Space, draws, training_draws, without_nulls
from tune_sr.spec.training import MODELS_OPTIMIZER, MODELS_STEP, ModelsOptimizer, Training
from tune_sr.study.checks.own_code import stray_parameters
from tune_sr.study.space import completed
from tune_sr.support.generators import seeded
from tune_sr.support.json_values import Json
from tune_sr.training.clock import Clock
from tune_sr.training.configured import ConfiguredOptimizer
from tune_sr.training.lightning import defines, refuse_skipped_hooks
from tune_sr.training.own_step import ModelWithStep, distinct_steps, sample_batch, trainee_of
from tune_sr.training.parallel import ALONE
from tune_sr.training.problem import Problem
from tune_sr.training.terms import totals

_MOST_EVENTS = 256


def with_own_training(space: Space, problem: Problem, train: Split, *, is_new: bool) -> Problem:
    """Return the problem with the model's own methods named in its settings, and with a scaling that suits.

    A run that has started keeps its settings, unless it would ignore a `training_step`.
    """
    steps = [one.step for one in _drawn(problem)]
    is_wanted = any(step is not False for step in steps)
    models = list(problem.some_models()) if is_wanted and _may_have_methods(problem) else []
    methods = {method for method in (MODELS_STEP, MODELS_OPTIMIZER) if _all_define(models, method)}
    for model in models if methods else ():
        with space.document.blaming(("model",)):
            refuse_skipped_hooks(model)
    if methods and (is_new or (MODELS_STEP in methods and None in steps)):
        training = dist.map_options(
            space.written.get("training", {}), (), lambda own, _: _named(own, methods)
        )
        stated = replace(space, settings=problem.settings.model_copy(update={"training": training}))
        problem = replace(problem, settings=completed(stated, problem.task.default_model(problem.summary)))
    _check_models_step(problem, train)
    return _with_fitting_scaling(problem, train, is_new=is_new)


def _drawn(problem: Problem) -> list[Training]:
    return list(map(Training.model_validate, training_draws(problem.settings)))


def _may_have_methods(problem: Problem) -> bool:
    """Return False if that shows without building a model: for built-in ones, and for plain classes."""
    names = {name_shorthand(draw.values)["name"] for draw in draws(problem.settings.model, ("model",))}
    return any(
        not isinstance(make, type) or hasattr(make, MODELS_STEP) or hasattr(make, MODELS_OPTIMIZER)
        for make in map(problem.code.load, filter(is_code, names))
    )


def _all_define(models: list[nn.Module], method: str) -> bool:
    found = {defines(model, method) for model in models}
    if len(found) > 1:
        raise InputError(
            f"model: some of the models have a {method} and others have none. Search them separately, or "
            "set training.step: false to train them all without it."
        )
    return True in found


def _named(section: Json, methods: set[str]) -> Json:
    if section.get("step") is False:
        return section
    own = {"step": MODELS_STEP, "optimizer": MODELS_OPTIMIZER}
    return {key: method for key, method in own.items() if method in methods} | without_nulls(section)


def _with_fitting_scaling(problem: Problem, train: Split, *, is_new: bool) -> Problem:
    """Leave the targets unscaled for a step that would not see the scaling, which `model(...)` applies."""
    summary, scaling = problem.summary, set(problem.task.weights_need) & problem.summary.fitted.keys()
    weights = problem.settings.search.initial_weights
    is_free = is_new and problem.settings.data.target_scaling == "auto" and not (weights and not weights.skip)
    for training in distinct_steps(problem.settings) if scaling else ():
        is_bypassed = any(
            _bypasses_forward(problem, model, training, train) for model in problem.some_models()
        )
        if is_free and (is_bypassed or training.step == MODELS_STEP):
            fitted = {key: values for key, values in summary.fitted.items() if key not in scaling}
            return replace(problem, summary=replace(summary, fitted=fitted))
        if is_bypassed:
            raise InputError(
                "training.step: the targets are scaled, but the step calls only parts of the model, whose "
                "outputs are not in physical units. Call the model itself, or set data.target_scaling: none."
            )
    return problem


def _bypasses_forward(problem: Problem, model: nn.Module, training: Training, train: Split) -> bool:
    calls: list[bool] = []
    model.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    with _leaving_errors_to_the_trials(), seeded(problem.settings.seed):
        trainee = trainee_of(problem.scorer, model, training, Loader()).train()
        trainee(sample_batch(trainee, train, training))
        return not any(calls)
    return False


def check_own_step(problem: Problem, splits: Splits, model_values: Json) -> list[str]:
    """Run each step and the model's own optimiser once. Raise InputError, or return warnings."""
    found, columns = [], {f"val_{name}": 0.0 for name in ("loss", *problem.scorer.all_metrics())}
    steps = distinct_steps(problem.settings)
    with seeded(problem.settings.seed):
        for training in steps:
            found += _try_step(problem, problem.models.build(model_values), training, splits, columns)
        for training in [one for one in _drawn(problem) if isinstance(one.optimizer, ModelsOptimizer)][:1]:
            _try_optimizer(problem.models.build(model_values), training, columns)
    if steps and problem.scorer.search_metric.name == "loss":
        found.append(
            f"search.metric is the loss, which is {steps[-1].loss_name} of the model's first "
            "output, and not what the step returns. training.loss can name another."
        )
    return list(dict.fromkeys(found))


def _check_models_step(problem: Problem, train: Split) -> None:
    """Refuse settings that the batch of a `training_step` has no room for."""
    trainings = [one for one in _drawn(problem) if one.step == MODELS_STEP]
    if not trainings:
        return
    if not all(defines(model, MODELS_STEP) for model in problem.some_models()):
        raise InputError("training.step: the model has no training_step. Add one, or name file.py:callable.")
    gets_items = isinstance(train.events, DatasetEvents)
    lost = {
        "data.weight": train.is_weighted and not gets_items,
        "training.class_weights": any(one.class_weights for one in trainings),
        "training.flips": gets_items and any(one.flips for one in trainings),
    }
    for key in (key for key, is_lost in lost.items() if is_lost):
        given = "the Dataset's own items" if gets_items else "(inputs, targets)"
        raise InputError(
            f"{key}: the model's training_step gets {given}, so this would not apply in training. Remove "
            "it, or write a training.step, whose batch has the weights and is mirrored."
        )


@contextmanager
def _leaving_errors_to_the_trials() -> Iterator[None]:
    """Let only refusals through. A trial records any other error of the user's code, with its traceback."""
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            warnings.filterwarnings("error", "Using a target size", UserWarning)
            yield
    except UserWarning as broadcast:
        raise InputError(f"training.step: torch warns: {broadcast} Give both the same shape.") from None
    except InputError:
        raise
    except Exception:
        return


def _try_step(
    problem: Problem, model: nn.Module, training: Training, splits: Splits, columns: dict[str, float]
) -> list[str]:
    """Check one step, and add the names of the terms that it logs to `columns`."""
    name, found = name_of(training.step or ""), []
    with _leaving_errors_to_the_trials(), torch.enable_grad():
        trainee = trainee_of(problem.scorer, model, training, Loader()).train()
        assert isinstance(trainee, ModelWithStep)
        batch = sample_batch(trainee, splits.train, training)
        returned: BatchLoss = trainee(batch)
        if training.epochs and not returned.loss.requires_grad:
            raise InputError(
                f"training.step: the loss that {name} returns has no gradient, so nothing would be trained. "
                "Look for a detach(), an item() or a no_grad()."
            )
        if stray_parameters(trainee, lambda: sample_batch(trainee, splits.train, training)):
            raise InputError(
                f"training.step: {name} uses parameters that would not be trained. Make it an nn.Module that "
                "holds them, or freeze them with requires_grad_(False)."
            )
        is_weighted = splits.train.is_weighted or training.class_weights is not None
        if is_weighted and not (trainee.is_models or batch.given._were_weights_read):
            found.append(f"{name} does not read batch.weights, so only the scores are weighted.")
        logged = trainee.logged_in_validation(
            model, splits.validation.sample(_MOST_EVENTS), batch.events, ALONE
        )
        columns |= {f"train_{term}": 0.0 for term in ("loss", *totals([returned.terms or {}]))}
        columns |= {f"val_{term}": 0.0 for term in logged}
    return found


def _try_optimizer(model: nn.Module, training: Training, columns: dict[str, float]) -> None:
    if not defines(model, MODELS_OPTIMIZER):
        raise InputError("training.optimizer: the model has no configure_optimizers. Name another optimiser.")
    with _leaving_errors_to_the_trials():
        optimizer = ConfiguredOptimizer(model, training, (), Clock(max(training.epochs, 1), _MOST_EVENTS))
        if "train_loss" in columns:  # the step ran, so all that is logged is known
            optimizer.after_epoch(columns)
