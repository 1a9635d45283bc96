"""The pass of a `Stackable` model."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tune_sr.compression.stacked.method import StackedMethod
from tune_sr.compression.stacked.weights import StackedWeights
from tune_sr.data.splitting.splits import Split
from tune_sr.models.losses import PerEvent
from tune_sr.models.stacking import Stackable
from tune_sr.support import heartbeat
from tune_sr.training.job import CannotStack
from tune_sr.training.problem import Problem
from tune_sr.training.stacks.layers import StackedLayers
from tune_sr.training.stacks.passes import StackedPass
from tune_sr.training.stacks.trial import StackedTrial
from tune_sr.training.stacks.vmapped import Computed, VmappedLoss

# The prepared inputs of a split, by the split and the model's class and `preparation`.
PreparedInputs = dict[tuple[Split, type, Hashable], Tensor]

_PREPARED_AT_ONCE = 2**14  # events
_FEWEST_VALIDATED_AT_ONCE = 256


class _Inputs:
    """A split's prepared inputs, once for each way in which the stack's trials prepare them."""

    def __init__(self, members: Sequence[StackedTrial], split: Split, cache: PreparedInputs) -> None:
        keys, loader = [], members[0].trainee.loader
        for member in members:
            model: Any = member.compressed.model
            keys.append((split, type(model), model.preparation))
            if keys[-1] not in cache:
                if not loader.fits(split, 4 * len(set(keys)) * split.events.layouts[0].size):
                    raise CannotStack("the prepared inputs do not fit in memory")
                batches = (
                    member.trainee.batch(split, positions) for positions in split.chunks(_PREPARED_AT_ONCE)
                )
                cache[keys[-1]] = torch.cat([model.prepared(batch.inputs) for batch in batches])
        forms = list(dict.fromkeys(keys))
        self._rows = torch.cat([cache[key] for key in forms]) if len(forms) > 1 else cache[forms[0]]
        self._firsts = torch.tensor(
            [[forms.index(key) * len(split)] for key in keys], device=self._rows.device
        )

    def at(self, positions: Tensor) -> Tensor:
        """Return (trials, events, ...), for positions that are each trial's own or the same for all."""
        rows = positions + self._firsts
        return self._rows.index_select(0, rows.view(-1)).view(*rows.shape, *self._rows.shape[1:])


class BuiltInPass(StackedPass):
    def __init__(
        self,
        members: Sequence[StackedTrial],
        weights: StackedWeights,
        methods: Sequence[StackedMethod[Any]],
        problem: Problem,
        cache: PreparedInputs,
    ) -> None:
        first = self._first = members[0]
        assert isinstance(first.compressed.model, Stackable)
        self._model, self._apply = first.compressed.model, StackedLayers(members, weights, methods)
        train, validation, training = first.splits.train, first.splits.validation, first.job.training
        self._train, self._computed = _Inputs(members, train, cache), Computed()
        if finish := problem.models.finish:
            finish(self._computed)
        trainee = first.scorer.trainee(self._computed, training, first.trainee.loader).to(first.device)
        self._loss = problem.task.stacked_loss(trainee) or VmappedLoss(trainee.train())
        self._truth = torch.cat(
            [self._loss.truth(trainee.batch(train, at)) for at in train.chunks(_PREPARED_AT_ONCE)]
        )
        # A deployed model has roundings that training lacks, and a user's loss may depend on the batches.
        self._validates = not (first.job.widths or training.has_own_loss)
        if self._validates:
            self._validation = _Inputs(members, validation, cache)
            self._evaluator = first.scorer.evaluator(self._computed, training, trainee.loader).for_means()
            self._validation_batch = self._evaluator.batch(validation, np.arange(len(validation)))
            self._known = first.evaluate(self._model, validation)  # for the columns that no model changes
            first.trainee.train()

    def begin_stretch(self, positions: np.ndarray) -> None:
        self._positions = self._first.trainee.loader.moved(torch.from_numpy(positions))
        truth = self._truth.index_select(0, self._positions.view(-1)).view(*positions.shape, -1)
        self._stretch_truth, self._outputs = truth.mT.contiguous(), list[Tensor]()

    def backward(self, batch: slice) -> None:
        with torch.enable_grad():
            outputs = self._model.stacked_forward(self._train.at(self._positions[:, batch]), self._apply)
        self._outputs.append(outputs.detach())
        outputs.backward(self._loss.grad(self._outputs[-1], self._stretch_truth[:, :, batch]))

    def end_stretch(self) -> Tensor:
        return torch.stack(self._loss.sums(torch.cat(self._outputs, 2), self._stretch_truth), 1)

    def validate(self) -> list[PerEvent] | None:
        if not self._validates:
            return None
        self._model.eval()
        positions = torch.arange(len(self._first.splits.validation), device=self._truth.device)
        pieces, events = [], []
        for chunk in positions.split(max(self._first.batch_size, _FEWEST_VALIDATED_AT_ONCE)):
            heartbeat.beat()
            pieces.append(self._model.stacked_forward(self._validation.at(chunk), self._apply))
        for outputs in torch.cat(pieces, 2):
            self._computed.outputs = outputs.t()
            events.append(self._known | self._evaluator.per_event(self._validation_batch))
        return events
