"""The heads of all layers, as one network."""

import math
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn

from tune_sr.data.layout import blocks, covered_layers, parents, parts_per_cell
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import Images
from tune_sr.data.statistics.calibration import calibrations_of
from tune_sr.models.conditions import cells_and_conditions
from tune_sr.models.losses import CellLoss, ModelWithLoss
from tune_sr.models.network import BuiltInModel
from tune_sr.models.program import CellProgram
from tune_sr.models.settings import ModelContext
from tune_sr.models.shares import SharesSettings
from tune_sr.models.shares.energies import padded_sizes
from tune_sr.models.shares.head import SharesHead
from tune_sr.models.shares.hit_cells import HitCellLoss, SharesGeometry


class Shares(BuiltInModel):
    """A network with a head for each coarse layer. A layer that is already fine and exact is copied."""

    def __init__(self, settings: SharesSettings, context: ModelContext) -> None:
        super().__init__()
        self.settings = settings
        self.inputs, self.fine = context.summary.inputs, context.summary.targets
        self.coarse = self.inputs.image
        self.heads, self._parts = nn.ModuleDict(), parts_per_cell(self.coarse, self.fine)
        self.calibrations = tuple(
            one if settings.threshold is None else one.with_threshold(settings.threshold)
            for one in calibrations_of(context.summary)
        )
        for layer, block in enumerate(blocks(self.coarse, self.fine) or []):
            if self._parts * math.prod(block) > 1 or self.calibrations[layer].is_estimated:
                head = SharesHead(
                    layer, settings, context.summary, context.periodic, self.calibrations[layer]
                )
                self.heads[f"L{layer + 1}"] = head

    def all_heads(self) -> list[SharesHead]:
        return [head for head in self.heads.values() if isinstance(head, SharesHead)]

    def forward(self, images: Images) -> Images:
        cells, conditions = cells_and_conditions(images, self.inputs)
        sizes, fine = padded_sizes(cells, self.coarse, self.calibrations), []
        for n, (start, stop) in enumerate(pairwise(self.coarse.layer_starts)):
            name = f"L{n + 1}"
            is_copied = name not in self.heads
            fine.append(cells[:, start:stop] if is_copied else self.heads[name](cells, sizes, conditions))
        if self._parts > 1:
            by_part = [layer.reshape(cells.shape[0], self._parts, -1) for layer in fine]
            return self.fine.shaped(torch.cat(by_part, dim=2).flatten(1))
        if len(self.fine.shapes) == 1 and len(self.fine.shapes[0]) == 3:  # spares a runtime one large copy
            depth, rows, columns = len(self.fine.layers) // len(fine), *self.fine.layers[0]
            return torch.cat([part.reshape(-1, depth, rows, columns) for part in fine], dim=1)
        return self.fine.shaped(torch.cat(fine, dim=1))

    def _energy_weight(self, loss: CellLoss) -> float:
        is_biased = loss.name != "mse" and any(one.is_estimated for one in self.calibrations)
        return self.settings.energy_weight if is_biased else 0.0

    def penalty(self, inputs: Images, residuals: Tensor, loss: CellLoss) -> Tensor | None:
        """Compute the penalty of `shares.penalty` on whole images."""
        if not (weight := self._energy_weight(loss)):
            return None
        cells = cells_and_conditions(inputs, self.inputs)[0]
        by_cell = torch.zeros_like(cells).index_add(1, self._parents.to(cells.device), residuals)
        total = loss.of(residuals.sum(1))
        for head in self.all_heads():
            is_hit = head.calibration.excess(cells[:, head.start : head.stop]) != 0
            total = total + (loss.of(by_cell[:, head.start : head.stop]) * is_hit).sum(1)
        return weight * total / self.fine.size

    @cached_property
    def _parents(self) -> Tensor:
        return torch.from_numpy(parents(self.coarse, self.fine)[0])

    def fast_path(self, loss: CellLoss, loader: Loader) -> ModelWithLoss:
        window = self.settings.radius, self.settings.reach
        geometry = SharesGeometry(self.coarse, self.fine, *window, self.calibrations)
        return HitCellLoss(self, self.all_heads(), geometry, loss, self._energy_weight(loss), loader)

    def traceable(self) -> nn.Module:
        return _Perceptrons(self)

    def cell_program(self) -> CellProgram:
        heads = {head.start: head for head in self.all_heads()}
        by_layer = tuple(
            heads[start].splitter(self.inputs, layer, self.calibrations) if start in heads else None
            for layer, start in enumerate(self.coarse.layer_starts[:-1])
        )
        return CellProgram(by_layer, covered_layers(self.coarse, self.fine).tolist(), self.fine)


class _Perceptrons(nn.Module):
    """The perceptrons alone, for structured pruning, which cannot follow the search for hit cells."""

    def __init__(self, model: Shares) -> None:
        super().__init__()
        self.heads = model.heads
        self._nets = [head.net for head in model.all_heads()]

    def forward(self, _: Images) -> list[Tensor]:
        return [net(torch.ones(1, net.get_parameter("0.weight").shape[1])) for net in self._nets]
