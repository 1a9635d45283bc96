"""A residual convolutional network on the fine grid."""

import torch
from torch import Tensor, nn

from tune_sr.data.loading.events import Images
from tune_sr.models.conditions import ScaledConditions, cells_and_conditions
from tune_sr.models.even_split import even_split
from tune_sr.models.layers import Pad, Standardise, activation
from tune_sr.models.network import BuiltInModel
from tune_sr.models.residual import ResidualSettings
from tune_sr.models.settings import ModelContext


class ResidualBlock(nn.Module):
    def __init__(self, width: int, kind: str, pad: Pad) -> None:
        super().__init__()
        self.pad, self.activation = pad, activation(kind)
        self.first = nn.Conv2d(width, width, 3, padding=pad.zeros)
        self.second = nn.Conv2d(width, width, 3, padding=pad.zeros)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.second(self.pad(self.activation(self.first(self.pad(images)))))


class Residual(BuiltInModel):
    """A network that corrects the even split by learnt multiples of each cell and of the mean size around it.

    Offsets would not do, since cell energies span five decades and an empty region must stay empty.
    """

    def __init__(self, settings: ResidualSettings, context: ModelContext) -> None:
        super().__init__()
        summary = context.summary
        self.inputs, self.coarse, self.fine = summary.inputs, summary.inputs.image, summary.targets
        self.grid = (len(self.fine.layers), *self.fine.layers[0])
        self.standardise, self.pad = Standardise("log", summary), Pad(context.periodic)
        self.conditions = ScaledConditions(summary)  # Each is one more channel.
        self.stem = nn.Conv2d(self.grid[0] + self.conditions.count, settings.width, 3, padding=self.pad.zeros)
        self.blocks = nn.Sequential(
            *(ResidualBlock(settings.width, settings.activation, self.pad) for _ in range(settings.depth))
        )
        self.head = nn.Conv2d(settings.width, 2 * self.grid[0], 3, padding=self.pad.zeros)
        with torch.no_grad():
            for parameter in self.head.parameters():
                parameter.mul_(0.05)  # The network starts close to the even split.

    def forward(self, images: Images) -> Images:
        cells, conditions = cells_and_conditions(images, self.inputs)
        even = even_split(cells, self.coarse, self.fine).view(-1, *self.grid)
        around = nn.functional.avg_pool2d(self.pad(even.abs()), 3, stride=1, padding=self.pad.zeros)
        channels = self.standardise(even)
        if conditions is not None:
            planes = self.conditions(conditions)[:, :, None, None].expand(-1, -1, *self.grid[1:])
            channels = torch.cat([channels, planes], dim=1)
        factors = self.head(self.pad(self.blocks(self.stem(self.pad(channels))))).float()
        layers = self.grid[0]
        return self.fine.shaped((even * (1 + factors[:, :layers]) + around * factors[:, layers:]).flatten(1))
