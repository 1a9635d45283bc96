"""Train by the user's own step: `training.step`, or the model's `training_step`.

A step decides only how the weights move. Validation, the baseline and the ranking of trials never call it:
they score the model's first output, so their numbers mean the same whatever the step and its arguments.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.attributes import load_attributes, save_attributes
from tune_sr.compression.parts import in_eval_mode, restore_eval_modes, use_branches
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.calling import Arguments, inputs_for, unpack_arguments
from tune_sr.data.loading.datasets import DatasetEvents
from tune_sr.data.splitting.splits import Split
from tune_sr.errors import InputError
from tune_sr.models.losses import BatchLoss, ModelWithLoss, PerEvent
from tune_sr.models.network import BuiltInModel
from tune_sr.models.trained_loss import make_trainable
from tune_sr.spec.functions import name_of
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import training_draws
from tune_sr.spec.training import MODELS_STEP, Training
from tune_sr.spec.usercode import bound
from tune_sr.store.records import Metrics
from tune_sr.support import heartbeat
from tune_sr.support.generators import seeded
from tune_sr.support.nested import map_tensors
from tune_sr.tasks.scorer import Scorer
from tune_sr.training.clock import Clock
from tune_sr.training.lightning import Attachment, defines
from tune_sr.training.parallel import ProcessGroup
from tune_sr.training.terms import TAKEN_IN_TRAINING, TermLog, is_scalar, totals

_MOST_TRIED = 256  # events


class StepBatch:
    """What `training.step` gets. A plain class, so that it can tell whether the step reads the weights."""

    def __init__(self, inputs: Any, targets: Any, weights: Tensor, extras: dict[str, Tensor]) -> None:
        self.inputs, self.targets, self._weights, self.extras = inputs, targets, weights, extras
        self._were_weights_read = False

    @property
    def weights(self) -> Tensor:
        self._were_weights_read = True
        return self._weights


class _Loaded(NamedTuple):
    given: Any  # to the step
    events: int


class _Held(nn.Module):
    """Holds a step that is an object, so that its parameters and attributes go into the checkpoints."""

    def __init__(self, step: Callable[..., Any]) -> None:
        super().__init__()
        self.step = step

    def forward(self, model: nn.Module, batch: StepBatch) -> Any:
        return self.step(model, batch)


class ModelWithStep(ModelWithLoss):
    def __init__(
        self, scorer: Scorer, model: nn.Module, training: Training, loader: Loader, clock: Clock
    ) -> None:
        super().__init__(model, loader, scorer.summary.mean_weight)
        assert training.step
        self._scorer, self._clock, self._name = scorer, clock, name_of(training.step)
        self._load = scorer.thorough_evaluator(model, training, loader).batch_for_step
        self._log = TermLog("train", TAKEN_IN_TRAINING)
        self._attached = Attachment(model, clock, self._log)
        self.is_models = training.step == MODELS_STEP
        if self.is_models:
            return
        with seeded(scorer.settings.seed):
            self.held = _Held(bound(training.step, scorer.code))
        if not (inspect.isroutine(self.held.step) or isinstance(self.held.step, partial)):
            make_trainable(self.held, training.step, model)

    def batch(self, split: Split, positions: np.ndarray, flip: int = 0) -> _Loaded:
        if self.is_models and isinstance(split.events, DatasetEvents):
            items = split.events.own_items(split.indices[positions])
            return _Loaded(map_tensors(items, self.loader.moved), len(positions))
        inputs, targets, weights = self._load(split, positions, flip)
        inputs = inputs_for(self.model, inputs)
        if self.is_models:
            return _Loaded((inputs, targets), len(positions))
        weights = torch.ones(len(positions), device=self.loader.device) if weights is None else weights
        extras = map_tensors(split.extras(positions), self.loader.moved)
        return _Loaded(StepBatch(inputs, targets, weights, extras), len(positions))

    def forward(self, batch: _Loaded) -> BatchLoss:
        self._log.events = batch.events
        with self._attached(), _taking_arguments(self.model, batch.given):
            if self.is_models:
                returned = _called(self.model, "training_step", batch.given, self._clock.batch)
            else:
                returned = self.held(self.model, batch.given)
        named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        loss = named.pop("loss", None)
        if not (isinstance(loss, Tensor) and is_scalar(loss)):
            raise InputError(
                f"training.step: {self._name} returned {_described(returned)}. It must return the loss as a "
                "tensor of one number, or a dict that holds it under 'loss'."
            )
        # Lightning lets a step return anything beside its loss, for hooks that are not run here.
        self._log.log_dict({key: one for key, one in named.items() if is_scalar(one) or not self.is_models})
        terms = self._log.take(loss)
        return BatchLoss(loss.reshape(()), terms=terms)

    def per_event(self, batch: Any) -> PerEvent:
        raise NotImplementedError("a step only trains; the scorer's evaluator scores")

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Let the user's code take its training branches, which a step may need, and undo its changes."""
        with super().measuring():
            buffers = [(buffer, buffer.clone()) for buffer in self.buffers()]
            own = [child for child in self.children() if not isinstance(child, BuiltInModel)]
            attributes = {child: copy.deepcopy(save_attributes(child)) for child in own}
            for child in own:
                restore_eval_modes(use_branches(child, training=True))
            yield
            for buffer, before in buffers:
                buffer.data = before
            for child, saved in attributes.items():
                load_attributes(child, saved, self.loader.device)

    def logged_in_validation(self, model: nn.Module, split: Split, size: int, group: ProcessGroup) -> Metrics:
        """Run the `validation_step` of the deployed model, and return the mean of each term that it logs."""
        if not (self.is_models and defines(model, "validation_step")):
            return {}
        log = TermLog("val", {"seconds", *self._scorer.tracked, *self._scorer.all_metrics()})
        chunks = list(enumerate(split.chunks(most=size)))[group.rank :: group.world_size]
        with in_eval_mode(model), Attachment(model, self._clock, log)():
            for number, positions in chunks:
                heartbeat.beat()
                given, log.events = self.batch(split, positions)
                with _taking_arguments(model, given):
                    _called(model, "validation_step", given, number)
            sums = totals(group.all_gather(totals([log.take()])))
        return {name: total / events for name, (total, events) in sums.items()}


def trainee_of(
    scorer: Scorer, model: nn.Module, training: Training, loader: Loader, clock: Clock | None = None
) -> ModelWithLoss:
    """Wrap a model for training: with the user's step if there is one, and else with the task's loss."""
    if training.step:
        return ModelWithStep(scorer, model, training, loader, clock or Clock())
    steps = (values.get("step") for values in training_draws(scorer.settings))
    if training.step is None and defines(model, MODELS_STEP) and False not in steps:
        raise InputError(  # the launch could not build the model, and so has not found its methods
            "the model has a training_step that this run does not know of. Set training.step: training_step, "
            "or false to ignore it, and search with another --out."
        )
    return scorer.trainee(model, training, loader)


def sample_batch(trainee: ModelWithLoss, train: Split, training: Training) -> Any:
    """Load a batch to try a step on, always the same one."""
    size = training.batch_size if isinstance(training.batch_size, int) else max(training.batch_size.values())
    few = train.sample(min(max(size, 2), _MOST_TRIED))
    with seeded(0):  # a Dataset may draw its events
        return trainee.batch(few, np.arange(len(few)))


def distinct_steps(settings: Settings) -> list[Training]:
    """Return one draw of the training values for each step that the space names."""
    trainings = reversed([Training.model_validate(values) for values in training_draws(settings)])
    return list({name_of(one.step): one for one in trainings if one.step}.values())


def _called(model: nn.Module, name: str, batch: Any, index: int) -> Any:
    """Call one of the model's steps. As in Lightning, it may leave out the argument `batch_idx`."""
    method = getattr(model, name)
    code = getattr(method, "__code__", None)
    takes_index = code is None or code.co_argcount > 2 or code.co_flags & inspect.CO_VARARGS
    return method(batch, index) if takes_index else method(batch)


@contextmanager
def _taking_arguments(model: nn.Module, given: Any) -> Iterator[None]:
    """Let `model(inputs)` work for a model whose `forward` takes several arguments."""
    inputs = given.inputs if isinstance(given, StepBatch) else given[0] if type(given) is tuple else None
    if not isinstance(inputs, Arguments):
        yield
        return
    with model.register_forward_pre_hook(unpack_arguments, with_kwargs=True, prepend=True):
        yield


def _described(returned: Any) -> str:
    if isinstance(returned, Mapping):
        return f"a dict whose 'loss' is {_described(returned['loss'])}" if "loss" in returned else "no 'loss'"
    if isinstance(returned, Tensor):
        return f"a tensor of shape {list(returned.shape)}"
    return "None" if returned is None else f"a {type(returned).__name__}"
