"""A residual convolutional network on the fine grid."""

from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.data.loading.events import Images, flatten
from tune_sr.models.compaction import drop_between, keep_units, read_inputs, until_stable
from tune_sr.models.even_split import even_split
from tune_sr.models.layers import Pad, Standardise, activation
from tune_sr.models.network import BuiltInModel
from tune_sr.models.residual import ResidualSettings
from tune_sr.models.settings import ModelContext


class Block(nn.Module):
    def __init__(self, width: int, kind: str, pad: Pad) -> None:
        super().__init__()
        self.pad, self.activation = pad, activation(kind)
        self.first = nn.Conv2d(width, width, 3, padding=pad.zeros)
        self.second = nn.Conv2d(width, width, 3, padding=pad.zeros)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.second(self.pad(self.activation(self.first(self.pad(images)))))


class Residual(BuiltInModel):
    """Corrects the even split by learnt multiples of each cell and of the mean size around it.

    Multiples, not offsets: cell energies span five decades, and an empty region must stay empty.
    """

    def __init__(self, settings: ResidualSettings, context: ModelContext) -> None:
        super().__init__()
        summary = context.summary
        self.coarse, self.fine = summary.inputs, summary.targets
        self.grid = (len(self.fine.layers), *self.fine.layers[0])
        self.standardise, self.pad = Standardise("log", summary), Pad(context.periodic)
        self.stem = nn.Conv2d(self.grid[0], settings.width, 3, padding=self.pad.zeros)
        self.blocks = nn.Sequential(
            *(Block(settings.width, settings.activation, self.pad) for _ in range(settings.depth))
        )
        self.head = nn.Conv2d(settings.width, 2 * self.grid[0], 3, padding=self.pad.zeros)
        with torch.no_grad():
            for parameter in self.head.parameters():
                parameter.mul_(0.05)  # start close to the even split

    def forward(self, images: Images) -> Images:
        even = even_split(flatten(images).float(), self.coarse, self.fine).view(-1, *self.grid)
        around = nn.functional.avg_pool2d(self.pad(even.abs()), 3, stride=1, padding=self.pad.zeros)
        factors = self.head(self.pad(self.blocks(self.stem(self.pad(self.standardise(even)))))).float()
        layers = self.grid[0]
        return self.fine.shaped((even * (1 + factors[:, :layers]) + around * factors[:, layers:]).flatten(1))

    def compact(self) -> None:
        until_stable(self, self._drop_channels)

    def _drop_channels(self) -> None:
        blocks: list[Any] = list(self.blocks)
        for block in blocks:
            drop_between(block.first, block.activation, block.second)
        writers = [self.stem, *(block.second for block in blocks)]
        readers = [self.head, *(block.first for block in blocks)]
        keep_units(torch.stack([read_inputs(layer) for layer in readers]).any(0), writers, readers)
