"""Refuse, before any training, a user's model, loss or metric with which the results would be wrong."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.state import BUILD_SEED, CompressedModel, ModelState
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import Images
from tune_sr.data.splitting.splits import Split, Splits
from tune_sr.errors import InputError
from tune_sr.models.factory import ModelFactory
from tune_sr.models.losses import ModelWithLoss
from tune_sr.spec.base import is_code
from tune_sr.spec.training import Training
from tune_sr.store.records import Config
from tune_sr.study.checks.repeatable import CHECKED_EVENTS, give_same_outputs, require_repeatable
from tune_sr.support.generators import seeded
from tune_sr.support.nested import map_tensors
from tune_sr.tasks.scorer import Scorer, takes
from tune_sr.training.evaluation import evaluate, sample_inputs
from tune_sr.training.problem import Problem

_EVENTS = 32


def check_own_code(
    problem: Problem, splits: Splits, config: Config, trainings: Iterable[Training], start: ModelState | None
) -> None:
    """Check the middle of the space (`config`), its corners (`trainings`) and the initial weights."""
    models, scorer, weights = problem.models, problem.scorer, problem.settings.search.initial_weights
    inputs = sample_inputs(splits.train, CHECKED_EVENTS)
    for model in problem.some_models():
        if BUILD_SEED in vars(model):
            require_repeatable(model, inputs)
    if start and weights and weights.file and not weights.skip and is_code(config.model["name"]):
        _require_whole_weights(models, config, start, inputs)
    with seeded(problem.settings.seed):
        for name, training in {one.loss_name: one for one in trainings}.items():
            if name and is_code(name) and not name.startswith("torch.nn"):  # torch's own have no parameters
                _require_no_stray_parameters(scorer, models.build(config.model), training, splits.train)
        if scorer.own_metric and problem.summary.mean_weight is not None:
            _require_weighted_metric(scorer, models, config, splits.validation)


def _require_whole_weights(models: ModelFactory, config: Config, start: ModelState, inputs: Images) -> None:
    """Refuse initial weights for a model that also draws random tensors, which the file lacks."""
    try:
        first, second = (CompressedModel.restore(models.build(config.model, seed), start) for seed in (1, 2))
        is_whole = give_same_outputs(first.model, second.model, inputs)
    except Exception:  # its trials will report the error
        return
    if not is_whole:
        raise InputError(
            "search.initial_weights: the model draws random values that are not in its state dict, so the "
            "file lacks those that its weights were trained with. Keep them in a buffer (register_buffer) "
            "and save the weights again, or pass the trained module itself to tune_sr.search."
        )


def _require_no_stray_parameters(scorer: Scorer, model: nn.Module, training: Training, train: Split) -> None:
    """Refuse a loss function with learnable tensors that the optimiser would not be given."""
    model.register_forward_hook(lambda _, inputs, output: map_tensors(output, Tensor.detach))
    try:
        trainee = scorer.trainee(model, training, Loader()).eval()
        few = train.first(_EVENTS)
        stray = stray_parameters(trainee, lambda: trainee.batch(few, np.arange(len(few))))
    except Exception:  # its trials will report the error
        return
    if stray:
        raise InputError(
            f"training.loss: {training.loss_name} uses parameters that would not be trained. Make it an "
            "nn.Module that holds them, or freeze them with requires_grad_(False)."
        )


@torch.enable_grad()
def stray_parameters(trainee: ModelWithLoss, load: Callable[[], Any]) -> list[Tensor]:
    """Return the learnable tensors that the loss depends on, and that the trainee does not hold."""
    # It runs twice, since a tensor that each call makes anew is no parameter.
    first, second = (_leaves(trainee(load()).loss) for _ in range(2))
    known = set(map(id, trainee.parameters()))
    return [leaf for key, leaf in first.items() if key in second and key not in known]


def _leaves(loss: Tensor) -> dict[int, Tensor]:
    """Return the tensors that would get a gradient, by their ids."""
    waiting, seen, leaves = [loss.grad_fn], set(), {}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if (leaf := getattr(node, "variable", None)) is not None:
                leaves[id(leaf)] = leaf
    return leaves


def _require_weighted_metric(scorer: Scorer, models: ModelFactory, config: Config, validation: Split) -> None:
    """Score a few events, so that `Scorer.own_value` refuses now what it would refuse in every trial."""
    if scorer.own_metric is None or takes(scorer.own_metric, "weights"):
        return
    events = None
    with suppress(Exception):  # its trials will report the error
        evaluator = scorer.evaluator(
            models.build(config.model), Training.model_validate(config.training), Loader()
        )
        events = evaluate(evaluator, validation.sample(8 * _EVENTS), _EVENTS)
    try:
        if events:
            scorer.value(scorer.search_metric.name, events)
    except InputError:
        raise
    except Exception:  # the metric may need more events
        return
