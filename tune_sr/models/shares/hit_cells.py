"""Train and evaluate `shares` without ever making a fine image.

A coarse cell that is no hit predicts zeros, and a layer that is already fine may be copied. Whatever error is
made there does not depend on the weights, and is carried along as a list of residuals. So the loss and the
misplaced energy are exactly those of the whole image.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.layers import can_bypass
from tune_sr.data.layout import Layout, parents
from tune_sr.data.loading.batches import Loader
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.calibration import Calibration
from tune_sr.data.storage.cache import runs
from tune_sr.models.losses import BatchLoss, CellLoss, ModelWithLoss, PerEvent
from tune_sr.models.shares.energies import divided, padded_sizes
from tune_sr.models.shares.fused import SummedLoss
from tune_sr.models.shares.head import SharesHead
from tune_sr.models.shares.penalty import EnergyPenalty


@dataclass(frozen=True)
class SharesGeometry:
    """All that the features depend on. Trials with the same geometry share their prepared batches."""

    coarse: Layout
    fine: Layout
    radius: int
    reach: int
    calibrations: tuple[Calibration, ...]


@dataclass(frozen=True)
class HitCells:
    """Each head has a table whose rows hold a hit cell's features, its measured energy and its fine cells.

    A last table holds the fixed residuals. Rows are in the order of their events.
    """

    tables: list[Tensor]
    counts: list[np.ndarray]  # They hold each event's number of rows in each table.
    totals: np.ndarray  # Each event has the sum of its absolute true cells.
    flip: int = 0

    @cached_property
    def _offsets(self) -> list[np.ndarray]:
        return [np.concatenate([[0], np.cumsum(counts)]) for counts in self.counts]

    def take(self, positions: np.ndarray, flip: int, loader: Loader) -> "HitCells":
        chosen = [runs(offsets, positions) for offsets in self._offsets]
        tables = [
            table.index_select(0, loader.moved(torch.from_numpy(rows)))
            for table, (rows, _) in zip(self.tables, chosen, strict=True)
        ]
        return HitCells(tables, [counts for _, counts in chosen], self.totals[positions], flip)


class HitCellLoss(ModelWithLoss):
    def __init__(
        self,
        model: nn.Module,
        heads: list[SharesHead],
        geometry: SharesGeometry,
        loss: CellLoss,
        energy_weight: float,
        loader: Loader,
    ) -> None:
        super().__init__(model, loader)
        self._heads, self._geometry, self._loss = heads, geometry, loss
        self._energy_weight = energy_weight

    @cached_property
    def _parents(self) -> tuple[np.ndarray, np.ndarray]:
        return parents(self._geometry.coarse, self._geometry.fine)

    def batch(self, split: Split, positions: np.ndarray, flip: int = 0) -> HitCells:
        whole = self.loader.resident(split, self._geometry, self._whole)
        return whole.take(positions, flip, self.loader) if whole else self._prepare(split, positions, flip)

    def prepare_for_others(self, split: Split) -> None:
        self._whole(split)

    def _whole(self, split: Split) -> HitCells | None:
        """Return all events' tables if they fit in memory. No weight changes them, so they are made once."""
        parts = self.loader.shared(split, self._geometry, lambda: self._all_events(split))
        return HitCells(parts[:-2], list(parts[-2].numpy()), parts[-1].numpy()) if parts else None

    def _all_events(self, split: Split) -> list[Tensor]:
        """Return the tables, the counts and the totals, or nothing if they do not fit."""
        heads, chunks = self._heads, list(split.chunks(most=32))
        widths = [head.feature_flips.shape[1] + 1 + head.block for head in heads]
        rows = np.zeros(len(heads), np.int64)
        for positions in chunks:
            cells = split.cells_and_hits(positions)[0]
            rows += [(head.calibration.excess(cells[:, head.start : head.stop]) != 0).sum() for head in heads]
            if not self.loader.fits(split, 4 * np.dot(rows, widths) / len(split)):
                return []
        tables = [self.loader.empty(*shape) for shape in zip(rows.tolist(), widths, strict=True)]
        filled, rest = [0] * len(heads), []
        for positions in chunks:
            piece = self._prepare(split, positions)
            for n, table in enumerate(tables):
                table[filled[n] : filled[n] + len(piece.tables[n])] = piece.tables[n]
                filled[n] += len(piece.tables[n])
            rest.append((piece.tables[-1], piece.totals, *piece.counts))
        fixed, totals, *counts = zip(*rest, strict=True)
        counted = np.array([np.concatenate(own) for own in counts])
        return [*tables, torch.cat(fixed), *map(torch.from_numpy, (counted, np.concatenate(totals)))]

    def _prepare(self, split: Split, positions: np.ndarray, flip: int = 0) -> HitCells:
        cells, fine = split.cells_and_hits(positions)
        geometry, (events, size) = self._geometry, cells.shape
        parent, place = (table[fine.cell] for table in self._parents)
        sizes = padded_sizes(self._moved(cells), geometry.coarse, geometry.calibrations)
        numbers = split.conditions(positions)
        conditions = self._moved(numbers) if numbers.size else None
        parent_at, row_at = fine.event * size + parent, np.full(events * size, -1, np.int32)
        tables, counts, missed = [], [], []
        residuals, is_copied = cells.copy(), np.ones(len(parent), bool)
        for head in self._heads:
            inputs, inside = cells[:, head.start : head.stop], (parent >= head.start) & (parent < head.stop)
            event, cell = np.divmod(np.flatnonzero(head.calibration.excess(inputs) != 0), inputs.shape[1])
            residuals[:, head.start : head.stop] = 0
            is_copied &= ~inside
            row_at[event * size + head.start + cell] = np.arange(len(event))
            rows, values = row_at[parent_at[inside]], fine.value[inside]
            known = np.zeros((len(event), 1 + head.block), np.float32)
            known[:, 0] = head.calibration.measured(inputs[event, cell])
            known[rows[rows >= 0], 1 + place[inside][rows >= 0]] = values[rows >= 0]
            missed.append((fine.event[inside][rows < 0], -values[rows < 0]))
            features = head.features(sizes, conditions, self._moved(event), self._moved(cell))
            tables.append(torch.cat([features, self._moved(known)], dim=1))
            counts.append(np.bincount(event, minlength=events))
        residuals = residuals.reshape(-1)
        residuals[parent_at[is_copied]] -= fine.value[is_copied]
        wrong = np.flatnonzero(residuals != 0)
        owners, errors = (
            np.concatenate(column) for column in zip(*missed, (wrong // size, residuals[wrong]), strict=True)
        )
        tables.append(self._moved(errors[np.argsort(owners, kind="stable")][:, None]))
        counts.append(np.bincount(owners, minlength=events))
        return HitCells(tables, counts, np.bincount(fine.event, np.abs(fine.value), events), flip)

    def _moved(self, array: np.ndarray) -> Tensor:
        return self.loader.moved(torch.from_numpy(array))

    def _residuals(self, batch: HitCells) -> list[Tensor]:
        """Return the errors as (fine cells, rows), for each table."""

        def of_head(head: SharesHead, table: Tensor) -> Tensor:
            features = head.feature_flips.shape[1]
            known, outputs = (
                table[:, features:].t().contiguous(),
                head.outputs(table[:, :features], batch.flip),
            )
            outputs = head.without_absent(outputs, table[:, :features], dim=0)
            shares, energies = divided(outputs, known[:1], head.calibration, dim=0)
            return (energies if shares is None else shares * energies) - known[1:]

        return [*map(of_head, self._heads, batch.tables), batch.tables[-1].t()]

    def _penalty(self, batch: HitCells) -> EnergyPenalty | None:
        if not self._energy_weight:
            return None
        events = np.arange(len(batch.totals))
        owners = [self._moved(events.repeat(counts)) for counts in batch.counts]
        return EnergyPenalty(self._energy_weight, self._loss, owners, len(events))

    def forward(self, batch: HitCells) -> BatchLoss:
        is_relu, penalty = isinstance(self._heads[0].net[1], nn.ReLU), self._penalty(batch)
        if is_relu and can_bypass(self.model) and not torch.is_autocast_enabled(self.loader.device.type):
            parameters = [part for head in self._heads for part in head.flipped(batch.flip)]
            total = SummedLoss.apply(batch.tables, self._heads, self._loss, penalty, *parameters)
            total = total + self._loss.of(batch.tables[-1]).sum()
        else:
            residuals = self._residuals(batch)
            total = self._loss.of(torch.cat([part.flatten() for part in residuals])).sum()
            if penalty:
                total = total + penalty.of(*penalty.errors(residuals))
        return BatchLoss(total / (len(batch.totals) * self._geometry.fine.size))

    def per_event(self, batch: HitCells) -> PerEvent:
        events = len(batch.totals)
        loss, error = np.zeros(events), np.zeros(events)
        for residual, counts in zip(self._residuals(batch), batch.counts, strict=True):
            owners = np.repeat(np.arange(events), counts)
            loss += np.bincount(owners, self._loss.of(residual).sum(0).cpu().numpy(), events)
            error += np.bincount(owners, residual.abs().sum(0).cpu().numpy(), events)
        return {"loss": loss / self._geometry.fine.size, "error": error, "total": batch.totals}
