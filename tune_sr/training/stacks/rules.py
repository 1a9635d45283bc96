"""Decide which trials may share a stack, and how many of them are quickest together."""

import json
import re
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from tune_sr.compression.stacked import STACKED
from tune_sr.compression.weights import LAYERS, size
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.models.stacking import Stackable
from tune_sr.spec.base import is_code
from tune_sr.spec.settings import AUTO
from tune_sr.spec.training import Optimizer, Training
from tune_sr.support.json_values import Json
from tune_sr.support.nested import tensors_in
from tune_sr.training.job import Job, Start
from tune_sr.training.problem import Problem

# The trials of a stack may differ in the first keys of `training`, and must agree in the second. A trial in
# which any other key is not at its default trains alone, so that a stack never ignores a setting.
_PER_TRIAL = {"lr", "weight_decay", "l1", "schedule", "warmup", "clip_norm"}
_SHARED = {"epochs", "batch_size", "optimizer", "loss", "class_weights", "huber_delta"}
_PER_TRIAL_IN_OPTIMIZER = {"momentum", "beta2"}

# The room for one step's tensors. A larger stack would be no quicker, since it leaves a core's cache.
_CPU_BYTES, _GPU_BYTES = 6 * 2**20, 2**29
_FEWEST_FITTING = 4  # the step of a larger network is mostly arithmetic, which a stack does not save
_MOST_ON_CPU, _MOST_ON_GPU = 32, 128
_COPIES_OF_ACTIVATIONS, _COPIES_OF_WEIGHTS = 2, 5
_FEWEST_VMAPPED = 4  # torch.func adds overhead of its own to a step, which these trials must repay


class StackRules:
    def __init__(self, problem: Problem, train: Split) -> None:
        self._problem, self._settings, self._train = problem, problem.settings, train

    def may_stack(self, start: Start) -> bool:
        """Return whether anything that all trials of an experiment share allows stacks."""
        settings, search = self._settings, self._settings.search
        watched = search.callbacks or settings.checkpoints.every_samples or settings.plots.histograms
        if search.stack == 1 or watched or settings.resources.workers > 1:
            return False
        is_known = all(getattr(method, "func", method) in STACKED for method in start.methods)
        is_resident = Loader().fits(self._train, 4 * self._problem.summary.inputs.size)
        return is_known and is_resident and self._problem.safe_draws is None

    def key(self, job: Job) -> str | None:
        """Return a text that is equal for trials that may share a stack, or None if this one trains alone."""
        training, model = job.training, job.model
        others = (name for name in Training.model_fields if name not in _PER_TRIAL | _SHARED)
        if any(getattr(training, name) != getattr(Training(), name) for name in others):
            return None
        if not (training.epochs and isinstance(training.optimizer, Optimizer)):
            return None
        if is_code(model["name"]):
            if job.widths:  # the hooks that round a model's layers are beyond torch.func
                return None
        elif isinstance(built := self._built(job, None), Stackable):
            model = {name: value for name, value in model.items() if name not in built.varies_in_stack}
        else:
            return None
        widths = json.dumps(job.widths and job.widths.model_dump())
        learned = re.sub(r": \d+", ": fixed", widths)  # fixed widths may differ
        shared: Json = training.model_dump(mode="json", include=_SHARED)
        shared["optimizer"] = training.optimizer.model_dump(exclude=_PER_TRIAL_IN_OPTIMIZER)
        return json.dumps([model, learned, shared, training.clip_norm is None], sort_keys=True)

    def limits(self, job: Job, start: Start) -> tuple[int, int]:
        """Return the fewest and the most trials for a stack of this one's kind."""
        wanted, gpus = self._settings.search.stack, self._settings.resources.gpus
        fewest = _FEWEST_VMAPPED if is_code(job.model["name"]) or job.training.has_own_loss else 1
        if wanted != AUTO:
            return min(fewest, 2), int(wanted)
        model = self._built(job, start)
        # On a CPU, torch.func turns a convolution into a grouped one, which is no quicker than its parts.
        if model is None or (not gpus and any(isinstance(one, LAYERS[1:]) for one in model.modules())):
            return fewest, 0
        room, most = (_GPU_BYTES * min(gpus, 1), _MOST_ON_GPU) if gpus else (_CPU_BYTES, _MOST_ON_CPU)
        fitting = int(room / self._step_bytes(model, job.training.global_batch(1)))
        return fewest, min(most, fitting) if fitting >= _FEWEST_FITTING else 0

    def _built(self, job: Job, start: Start | None) -> nn.Module | None:
        models, state = self._problem.models, start and start.state
        with suppress(Exception):  # the trial will report it, alone
            return models.restore(job.model, state).model if state else models.build(job.model)
        return None

    @torch.no_grad()
    def _step_bytes(self, model: nn.Module, batch_size: int) -> float:
        """Estimate the memory that one trial's step works on. A timing would not repeat after a resume."""
        models = self._problem.models
        counts, events = [size(tensors_in(models.example()))], len(flatten(models.example()))

        def count(module: nn.Module, inputs: Any, outputs: Any) -> None:
            counts.append(size(tensors_in(outputs)))

        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_hook(count)
        try:
            models.try_out(model)
        except Exception:  # the trial will report it, alone
            return torch.inf
        activations = sum(counts) / events * min(batch_size, len(self._train))
        return 4 * (_COPIES_OF_ACTIVATIONS * activations + _COPIES_OF_WEIGHTS * size(model.parameters()))
