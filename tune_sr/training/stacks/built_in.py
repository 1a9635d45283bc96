"""The pass of a `Stackable` model with a built-in loss."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.stacked.method import StackedMethod
from tune_sr.compression.stacked.weights import StackedWeights
from tune_sr.data.loading.events import Images
from tune_sr.data.splitting.splits import Split
from tune_sr.models.factory import ModelFactory
from tune_sr.models.losses import PerEvent
from tune_sr.models.stacking import Stackable, StackedLoss
from tune_sr.support import heartbeat
from tune_sr.training.job import CannotStack
from tune_sr.training.stacks.layers import StackedLayers
from tune_sr.training.stacks.passes import StackedPass
from tune_sr.training.stacks.trial import StackedTrial

# The prepared inputs of a split, by the split and the model's class and `preparation`.
PreparedInputs = dict[Hashable, Tensor]

_FEWEST_VALIDATED_AT_ONCE = 256


class _Inputs:
    """A split's prepared inputs, once for each way in which the stack's trials prepare them."""

    def __init__(self, members: Sequence[StackedTrial], split: Split, cache: PreparedInputs) -> None:
        keys = []
        for member in members:
            model: Any = member.compressed.model
            keys.append((split, type(model), model.preparation))
            if keys[-1] not in cache:
                batches = (member.trainee.batch(split, positions) for positions in split.chunks(most=2**14))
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


class _Computed(nn.Module):
    """Stands in for a model whose outputs the stack has computed, so that the task can score them."""

    outputs: Tensor

    def forward(self, images: Images) -> Tensor:
        return self.outputs


class BuiltInPass(StackedPass):
    def __init__(
        self,
        members: Sequence[StackedTrial],
        weights: StackedWeights,
        methods: Sequence[StackedMethod[Any]],
        loss: StackedLoss,
        models: ModelFactory,
        cache: PreparedInputs,
    ) -> None:
        first = self._first = members[0]
        assert isinstance(first.compressed.model, Stackable)
        train, validation, loader = first.splits.train, first.splits.validation, first.trainee.loader
        forms = len({vars(member.compressed.model)["preparation"] for member in members})
        if not all(
            loader.fits(split, 4 * forms * first.scorer.summary.inputs.size) for split in first.splits[:2]
        ):
            raise CannotStack("the prepared inputs do not fit in memory")
        self._model, self._apply = first.compressed.model, StackedLayers(members, weights, methods)
        self._loss, self._train, self._validation = (
            loss,
            *(_Inputs(members, one, cache) for one in (train, validation)),
        )
        batches = (first.trainee.batch(train, positions) for positions in train.chunks(most=2**14))
        self._truth = torch.cat([loss.truth(batch) for batch in batches])
        self._computed = _Computed()
        if models.finish:
            models.finish(self._computed)
        self._evaluator = (
            first.scorer.evaluator(self._computed, first.job.training, loader).for_means().eval()
        )
        self._known = first.evaluate(self._model, validation)  # for the columns that no model changes
        first.trainee.train()
        self._validation_batch = self._evaluator.batch(validation, np.arange(len(validation)))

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
        if self._first.job.widths:  # a deployed model has roundings that training leaves out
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
