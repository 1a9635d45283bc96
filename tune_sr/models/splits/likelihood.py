"""Train `splits` on the true halvings. No weight changes them, so they are kept in the cache on disk."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.loading.batches import Loader, mirrored
from tune_sr.data.loading.events import flatten
from tune_sr.data.loading.prepared import PreparedEvents
from tune_sr.data.splitting.splits import Split
from tune_sr.data.storage.event_rows import EventRows
from tune_sr.models.losses import BatchLoss, ModelWithLoss, PerEvent, weight_column


class TrueHalvings(NamedTuple):
    """The halvings of the true showers, ordered by event."""

    features: Tensor  # as bytes
    intervals: Tensor
    counts: Tensor  # the number of halvings in each event


class _HalvingsBatch(NamedTuple):
    halvings: TrueHalvings
    weights: Tensor | None


class Likelihood(ModelWithLoss):
    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        mean_weight: float | None,
        form: Hashable,
        observe: Callable[[Tensor, Tensor], TrueHalvings],
        losses: Callable[[TrueHalvings], Tensor],
    ) -> None:
        """`form` is the cache key of what `observe` returns. `losses` returns each event's loss."""
        super().__init__(model, loader, mean_weight)
        self._form, self._observe, self._losses = form, observe, losses

    def batch(self, split: Split, positions: np.ndarray, flip: int = 0) -> _HalvingsBatch:
        prepared = self.loader.resident(split, self._form, lambda own: PreparedEvents(own, self._form))
        tables, counts = prepared.take(positions, flip, self._prepare)
        halvings = TrueHalvings(*(self.loader.moved(torch.from_numpy(part)) for part in (*tables, counts)))
        if self.mean_weight is None:
            return _HalvingsBatch(halvings, None)
        weights = torch.from_numpy(split.weights(positions) / self.mean_weight).float()
        return _HalvingsBatch(halvings, self.loader.moved(weights))

    def prepare_for_others(self, split: Split) -> None:
        self.batch(split, np.arange(1))  # only the first shard, since a stopping search waits for this

    def _prepare(self, split: Split, positions: np.ndarray, flip: int) -> EventRows:
        targets = flatten(mirrored(split.take(positions)[1], flip, split.events.layouts[1]))
        conditions = torch.from_numpy(split.conditions(positions))
        halvings = self._observe(self.loader.moved(targets), self.loader.moved(conditions))
        *tables, counts = (part.cpu().numpy() for part in halvings)
        return EventRows(tables, counts)

    def forward(self, batch: _HalvingsBatch) -> BatchLoss:
        losses = self._losses(batch.halvings)
        return BatchLoss((losses if batch.weights is None else losses * batch.weights).mean())

    def per_event(self, batch: _HalvingsBatch) -> PerEvent:
        return {"loss": self._losses(batch.halvings).double().cpu().numpy()} | weight_column(batch.weights)
