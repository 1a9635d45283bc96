"""Train `splits` on the true halvings. They do not depend on the weights, so are cached if they fit."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.loading.batches import Loader, mirrored
from tune_sr.data.loading.events import flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.models.losses import BatchLoss, ModelWithLoss, PerEvent, weight_column

_CHUNK = 64  # events


class TrueHalvings(NamedTuple):
    """The halvings of the true showers, ordered by event."""

    features: Tensor  # as bytes
    intervals: Tensor
    counts: Tensor  # the number of halvings in each event


class _HalvingsBatch(NamedTuple):
    halvings: TrueHalvings
    weights: Tensor | None


class _Resident:
    def __init__(self, halvings: TrueHalvings) -> None:
        self._halvings, self._starts = halvings, [0, *halvings.counts.cumsum(0).tolist()]

    def take(self, positions: np.ndarray) -> TrueHalvings:
        features, intervals, counts = self._halvings
        spans = [slice(self._starts[event], self._starts[event + 1]) for event in positions]
        features, intervals = (torch.cat([table[span] for span in spans]) for table in (features, intervals))
        return TrueHalvings(features, intervals, counts[positions])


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
        whole = None if flip else self.loader.resident(split, self._form, self._whole)
        halvings = whole.take(positions) if whole else self._prepare(split, positions, flip)
        if self.mean_weight is None:
            return _HalvingsBatch(halvings, None)
        weights = torch.from_numpy(split.weights(positions) / self.mean_weight).float()
        return _HalvingsBatch(halvings, self.loader.moved(weights))

    def prepare_for_others(self, split: Split) -> None:
        self._whole(split)

    def _whole(self, split: Split) -> _Resident | None:
        parts = self.loader.shared(split, self._form, lambda: self._all_events(split))
        return _Resident(TrueHalvings(*parts)) if parts else None

    def _all_events(self, split: Split) -> list[Tensor]:
        """Return the halvings of all events, or an empty list once it is clear that they will not fit."""
        pieces, size = [], 0
        for positions in split.chunks(most=_CHUNK):
            pieces.append(self._prepare(split, positions))
            size += sum(part.nbytes for part in pieces[-1])
            if not self.loader.fits(split, size / len(split)):
                return []
        return [torch.cat(parts) for parts in zip(*pieces, strict=True)]

    def _prepare(self, split: Split, positions: np.ndarray, flip: int = 0) -> TrueHalvings:
        targets = flatten(mirrored(split.take(positions)[1], flip, split.events.layouts[1]))
        conditions = torch.from_numpy(split.conditions(positions))
        return self._observe(self.loader.moved(targets), self.loader.moved(conditions))

    def forward(self, batch: _HalvingsBatch) -> BatchLoss:
        losses = self._losses(batch.halvings)
        return BatchLoss((losses if batch.weights is None else losses * batch.weights).mean())

    def per_event(self, batch: _HalvingsBatch) -> PerEvent:
        return {"loss": self._losses(batch.halvings).double().cpu().numpy()} | weight_column(batch.weights)
