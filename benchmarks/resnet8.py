"""The ResNet-8 of MLPerf Tiny, for grey images of 28 × 28 pixels that it pads to 32 × 32."""

from torch import nn


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class ResNet8(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.stem, self.head = convolution(1, 16, 3), nn.Linear(64, classes)
        self.bodies, self.shortcuts = nn.ModuleList(), nn.ModuleList()
        for inputs, outputs, stride in ((16, 16, 1), (16, 32, 2), (32, 64, 2)):
            first, second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
            self.bodies.append(nn.Sequential(first, nn.ReLU(), second))
            self.shortcuts.append(convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity())

    def forward(self, pixels):
        x = self.stem(nn.functional.pad(pixels[:, None] / 255, [2] * 4)).relu()
        for body, shortcut in zip(self.bodies, self.shortcuts, strict=True):
            x = (body(x) + shortcut(x)).relu()
        return self.head(x.mean((2, 3)))
