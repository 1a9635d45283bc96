"""The training steps of a stack."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tune_sr.compression.method import Progress
from tune_sr.compression.stacked import STACKED
from tune_sr.compression.stacked.weights import StackedWeights
from tune_sr.models.stacking import Stackable
from tune_sr.models.trained_loss import own_losses
from tune_sr.support import heartbeat
from tune_sr.training.job import CannotStack
from tune_sr.training.problem import Problem
from tune_sr.training.stacks.built_in import BuiltInPass, PreparedInputs
from tune_sr.training.stacks.optimizer import StackedOptimizer
from tune_sr.training.stacks.passes import StackedPass
from tune_sr.training.stacks.trial import StackedTrial
from tune_sr.training.stacks.vmapped import VmappedPass


class StackStepper:
    """Takes over the weights and the optimiser states of trials that are at the same position.

    No operation mixes the rows of two trials, so one that diverges harms no other.
    """

    @torch.no_grad()
    def __init__(self, members: Sequence[StackedTrial], problem: Problem, cache: PreparedInputs) -> None:
        first, own_models = members[0], [member.compressed.model for member in members]
        if any(one.dtype != torch.float32 for one in own_models[0].parameters() if one.requires_grad):
            raise CannotStack("the model has parameters that are not float32")
        if any(loss.state_dict() for loss in own_losses(first.trainee)):
            raise CannotStack("the loss has parameters or buffers of its own")
        self.members, self.weights = members, StackedWeights(own_models)
        by_kind = zip(*(member.methods for member in members), strict=True)
        self._methods = [STACKED[type(methods[0])](methods, self.weights) for methods in by_kind]
        self._optimizer = StackedOptimizer(members, self.weights)
        self.passes: StackedPass
        if isinstance(own_models[0], Stackable):
            self.passes = BuiltInPass(members, self.weights, self._methods, problem, cache)
        else:
            self.passes = VmappedPass(members, self.weights)
        for member in members:
            member.before_acting_alone = self.hand_back

    @torch.no_grad()
    def train(self, steps: int) -> None:
        """Take this many steps, or those that are left of the epoch, and let the trials note their losses."""
        batches, samples = self.begin_stretch(steps)
        rates = np.array([member.learning_rates([*batches.values()]) for member in self.members]).T
        for (start, progress), factors in zip(batches.items(), self._optimizer.factors(rates), strict=True):
            heartbeat.beat()
            self.find_gradients(start, progress)
            self._optimizer.step(*factors)
            for method in self._methods:
                method.after_step(progress)
        for member, sums in zip(self.members, self.passes.end_stretch().tolist(), strict=True):
            member.track(sums, samples)

    def begin_stretch(self, steps: int) -> tuple[dict[int, Progress], int]:
        """Return each step's progress by its first sample in the stretch, and the number of samples."""
        first = self.members[0]
        done, size = first.position.samples, first.batch_size
        samples = min(steps * size, len(first.order) - done)
        self.passes.begin_stretch(np.stack([member.order[done : done + samples] for member in self.members]))
        starts = (step * size for step in range(math.ceil(samples / size)))
        return {start: first.progress(done + start, min(size, samples - start)) for start in starts}, samples

    def find_gradients(self, start: int, progress: Progress) -> None:
        """Leave the gradients penalised, masked and clipped for the optimiser, as `Stepper` does."""
        for method in self._methods:
            method.before_step(progress)
        self.weights.grads.zero_()
        self.passes.backward(slice(start, start + self.members[0].batch_size))
        for method in self._methods:
            method.after_backward()
        self._optimizer.add_penalty()
        if self._optimizer.clips:
            for method in self._methods:
                method.before_clipping()
            self._optimizer.clip()

    def hand_back(self) -> None:
        for method in self._methods:
            method.hand_back()
