"""A convolutional network that ends in one Linear layer."""

import torch
from torch import Tensor, nn

from tune_sr.data.loading.events import Images, flatten
from tune_sr.models.conv import ConvNetSettings
from tune_sr.models.layers import Pad, activation, standardiser
from tune_sr.models.network import BuiltInModel
from tune_sr.models.settings import ModelContext


def _nearest(length: int, stretched: int) -> list[int]:
    """Return the cell that each place of a stretched axis repeats, or nothing if the axis stays as it is.

    Indexing with these equals `interpolate`, which onnxruntime lacks for a quantised model's float64 inputs.
    """
    places = nn.functional.interpolate(torch.arange(float(length))[None, None], stretched)
    return places.flatten().long().tolist() if length != stretched else []


class ConvNet(BuiltInModel):
    """The layers are its channels, each stretched to the finest grid among them."""

    def __init__(self, settings: ConvNetSettings, context: ModelContext) -> None:
        super().__init__()
        self.layout = context.summary.inputs
        self.standardise = standardiser(settings.transform, context.summary)
        rows, columns = self.grid = tuple(max(axis) for axis in zip(*self.layout.layers, strict=True))
        self._stretches = [tuple(map(_nearest, shape, self.grid)) for shape in self.layout.layers]
        layers: list[nn.Module] = []
        channels, pad = len(self.layout.layers), Pad(context.periodic)
        for depth in range(settings.depth):
            width = settings.width * 2**depth
            layers += [pad, nn.Conv2d(channels, width, 3, 2, pad.zeros), activation(settings.activation)]
            channels, rows, columns = width, (rows + 1) // 2, (columns + 1) // 2
        last = nn.Linear(channels * rows * columns, context.outputs)
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(settings.dropout), last)

    def forward(self, images: Images) -> Tensor:
        layers = self.layout.images(self.standardise(flatten(images)))
        channels = []
        for layer, (rows, columns) in zip(layers, self._stretches, strict=True):
            stretched = layer[:, rows] if rows else layer
            channels.append((stretched[:, :, columns] if columns else stretched)[:, None])
        return self.net(torch.cat(channels, dim=1))
