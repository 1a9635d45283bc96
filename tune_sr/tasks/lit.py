"""Train and evaluate `shares` without ever making a fine image.

An empty coarse cell predicts zeros, and a layer that is already fine is copied. Whatever error is made there
does not depend on the weights, and is carried along as a list of residuals. So the loss and the misplaced
energy are exactly those of the whole image.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tune_sr.data.cache import runs
from tune_sr.data.events import Part
from tune_sr.data.layout import parents
from tune_sr.models.shares import Head, Shares, padded_sizes
from tune_sr.tasks.base import Objective, Rows
from tune_sr.tasks.fused import SummedLoss
from tune_sr.tasks.losses import cell_loss


@dataclass(frozen=True)
class LitCells:
    """For each head a table with a row for each lit cell: features, energy, true fine cells.

    A last table holds the fixed residuals. Rows are in the order of their events.
    """

    tables: list[Tensor]
    counts: list[np.ndarray]  # each event's rows in each table
    totals: np.ndarray  # Σ|truth| of each event
    flip: int = 0

    @cached_property
    def _offsets(self) -> list[np.ndarray]:
        return [np.concatenate([[0], np.cumsum(counts)]) for counts in self.counts]

    def take(self, positions: np.ndarray, flip: int) -> "LitCells":
        chosen = [runs(offsets, positions) for offsets in self._offsets]
        tables = [
            table.index_select(0, torch.from_numpy(rows).to(table.device))
            for table, (rows, _) in zip(self.tables, chosen, strict=True)
        ]
        return LitCells(tables, [counts for _, counts in chosen], self.totals[positions], flip)


class LitObjective(Objective):
    model: Shares

    @cached_property
    def _parents(self) -> tuple[np.ndarray, np.ndarray]:
        return parents(self.model.coarse, self.model.fine)

    def batch(self, part: Part, positions: np.ndarray, flip: int = 0) -> LitCells:
        if (key := ("lit", self.device, self.model.geometry)) not in part.resident:
            part.resident.clear()
            part.resident[key] = self._whole(part)
        whole = part.resident[key]
        return whole.take(positions, flip) if whole else self._prepare(part, positions, flip)

    def _whole(self, part: Part) -> LitCells | None:
        """Features do not depend on the weights, so they are worked out once where they fit."""
        heads, chunks = self.model.all_heads(), list(part.chunks(most=32))
        widths = [head.feature_flips.shape[1] + 1 + head.share_flips.shape[1] for head in heads]
        lit = np.zeros(self.model.coarse.size, np.int64)
        for positions in chunks:
            lit += np.bincount(part.hits(positions)[0].cell, minlength=len(lit))
            rows = [int(lit[head.start : head.stop].sum()) for head in heads]
            if not self.fits(part, 4 * np.dot(rows, widths) / len(part)):
                return None
        # NumPy asks the kernel for huge pages, which makes filling these tables twice as quick.
        tables = [
            torch.from_numpy(np.empty(shape, np.float32)).to(self.device)
            for shape in zip(rows, widths, strict=True)
        ]
        filled, rest = [0] * len(heads), []
        for positions in chunks:
            piece = self._prepare(part, positions)
            for n, table in enumerate(tables):
                table[filled[n] : filled[n] + len(piece.tables[n])] = piece.tables[n]
                filled[n] += len(piece.tables[n])
            rest.append((piece.tables[-1], piece.totals, *piece.counts))
        fixed, totals, *counts = zip(*rest, strict=True)
        return LitCells(
            [*tables, torch.cat(fixed)], list(map(np.concatenate, counts)), np.concatenate(totals)
        )

    def _prepare(self, part: Part, positions: np.ndarray, flip: int = 0) -> LitCells:
        coarse, fine = part.hits(positions)
        events, size = len(positions), self.model.coarse.size
        parent, place = (table[fine.cell] for table in self._parents)
        cells = np.zeros((events, size), np.float32)
        cells[coarse.event, coarse.cell] = coarse.value
        sizes = padded_sizes(torch.from_numpy(cells).to(self.device))
        lit_at, parent_at = coarse.event * size + coarse.cell, fine.event * size + parent
        row_at = np.full(events * size, -1, np.int32)
        tables, counts, missed = [], [], []
        copied, copied_truth = np.ones(len(lit_at), bool), np.ones(len(parent_at), bool)
        for head in self.model.all_heads():
            lit = (coarse.cell >= head.start) & (coarse.cell < head.stop)
            inside = (parent >= head.start) & (parent < head.stop)
            copied &= ~lit
            copied_truth &= ~inside
            row_at[lit_at[lit]] = np.arange(lit.sum())
            rows, values = row_at[parent_at[inside]], fine.value[inside]
            known = np.zeros((lit.sum(), 1 + head.share_flips.shape[1]), np.float32)
            known[:, 0] = coarse.value[lit]
            known[rows[rows >= 0], 1 + place[inside][rows >= 0]] = values[rows >= 0]
            missed.append((fine.event[inside][rows < 0], -values[rows < 0]))
            event, cell, rest = (
                torch.from_numpy(array).to(self.device)
                for array in (coarse.event[lit], coarse.cell[lit] - head.start, known)
            )
            tables.append(torch.cat([head.features(sizes, event, cell), rest], dim=1))
            counts.append(np.bincount(coarse.event[lit], minlength=events))
        residuals = cells.reshape(-1)
        residuals[parent_at[copied_truth]] -= fine.value[copied_truth]
        touched = np.concatenate([lit_at[copied], parent_at[copied_truth]])
        wrong = np.unique(touched[residuals[touched] != 0])
        owners, errors = (
            np.concatenate(column) for column in zip(*missed, (wrong // size, residuals[wrong]), strict=True)
        )
        tables.append(torch.from_numpy(errors[np.argsort(owners, kind="stable")][:, None]).to(self.device))
        counts.append(np.bincount(owners, minlength=events))
        return LitCells(tables, counts, np.bincount(fine.event, np.abs(fine.value), events), flip)

    def _residuals(self, batch: LitCells) -> list[Tensor]:
        """(fine cells, rows) for each table."""

        def of_head(head: Head, table: Tensor) -> Tensor:
            features = head.feature_flips.shape[1]
            known = table[:, features:].t().contiguous()
            return head.shares(table[:, :features], batch.flip) * known[:1] - known[1:]

        heads = self.model.all_heads()
        return [*map(of_head, heads, batch.tables), batch.tables[-1].t()]

    def forward(self, batch: LitCells) -> tuple[Tensor, None]:
        heads, training = self.model.all_heads(), self.settings
        if isinstance(heads[0].net[1], torch.nn.ReLU) and training.precision == "float32":
            parameters = [part for head in heads for part in head.flipped(batch.flip)]
            total = SummedLoss.apply(batch.tables[:-1], training, *parameters)
            total = total + cell_loss(batch.tables[-1], training).sum()
        else:
            total = cell_loss(torch.cat([part.flatten() for part in self._residuals(batch)]), training).sum()
        return total / (len(batch.totals) * self.model.fine.size), None

    def rows(self, batch: LitCells) -> Rows:
        events = len(batch.totals)
        loss, error = np.zeros(events), np.zeros(events)
        for residual, counts in zip(self._residuals(batch), batch.counts, strict=True):
            owners = np.repeat(np.arange(events), counts)
            loss += np.bincount(owners, cell_loss(residual, self.settings).sum(0).cpu().numpy(), events)
            error += np.bincount(owners, residual.abs().sum(0).cpu().numpy(), events)
        return {"loss": loss / self.model.fine.size, "error": error, "total": batch.totals}
