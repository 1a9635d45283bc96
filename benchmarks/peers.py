"""The `shares` network as a capable user would write it: on every cell of dense tensors."""

import numpy as np
import torch
import uproot
from torch import Tensor, nn
from torch.nn import functional

LAYERS = [f"cell_Energy_L{n}" for n in range(1, 7)]
SHAPES = [(32, 64), (64, 64), (32, 32), (16, 16), (16, 16), (8, 8)]
COARSE = (0, 2, 3, 4, 5)


def read_all(files: dict[str, str], events: int | None = None) -> tuple[list[Tensor], Tensor]:
    coarse = uproot.open(files["inputs"])["EventTree"].arrays(LAYERS, entry_stop=events, library="np")
    fine = uproot.open(files["targets"])["EventTree/cell_Energy"].array(entry_stop=events, library="np")
    return [torch.from_numpy(coarse[name]) for name in LAYERS], torch.from_numpy(fine)


class EventByEvent(torch.utils.data.Dataset):
    def __init__(self, files: dict[str, str]) -> None:
        self.coarse, self.fine = (uproot.open(files[side])["EventTree"] for side in ("inputs", "targets"))

    def __len__(self) -> int:
        return self.fine.num_entries

    def __getitem__(self, index: int) -> tuple[list[np.ndarray], np.ndarray]:
        span = {"entry_start": index, "entry_stop": index + 1, "library": "np"}
        return [self.coarse[name].array(**span)[0] for name in LAYERS], self.fine["cell_Energy"].array(
            **span
        )[0]


def _windows(layer: int) -> Tensor:
    """For each cell, the flat positions of its neighbours, its own last. The position after all is a zero."""
    starts, (rows, columns), found = np.cumsum([0] + [h * w for h, w in SHAPES]), SHAPES[layer], []
    for other in range(max(0, layer - 2), min(6, layer + 3)):
        height, width = SHAPES[other]
        down, across = max(1, height // rows), max(1, width // columns)
        numbers = torch.arange(starts[other], starts[other + 1]).view(height, width)
        padded = functional.pad(numbers, (across, across, down, down), value=int(starts[-1]))
        windows = padded.unfold(0, 3 * down, down).unfold(1, 3 * across, across).flatten(2)
        windows = windows.repeat_interleave(rows // len(windows), 0).repeat_interleave(
            columns // windows.shape[1], 1
        )
        found.append(windows[..., [0, 1, 2, 3, 5, 6, 7, 8]] if other == layer else windows)
    return torch.cat(
        [*found, torch.arange(starts[layer], starts[layer + 1]).view(rows, columns, 1)], 2
    ).flatten(0, 1)


class EveryCell(nn.Module):
    """The neighbours are gathered: their features are ratios to the cell, which no convolution can form.

    With `convolve`, the perceptrons are 1×1 convolutions on channels-last images in place of Linear layers.
    """

    def __init__(
        self, width: int, log_mean: float = 0.8, log_std: float = 2.2, convolve: bool = False
    ) -> None:
        super().__init__()
        self.tables, self.moments, self.convolve = (
            [_windows(n) for n in COARSE],
            (log_mean, log_std),
            convolve,
        )

        def layer(inputs: int, outputs: int) -> nn.Module:
            return nn.Conv2d(inputs, outputs, 1) if convolve else nn.Linear(inputs, outputs)

        self.nets = nn.ModuleList(
            nn.Sequential(
                layer(t.shape[1], width),
                nn.ReLU(True),
                layer(width, width),
                nn.ReLU(True),
                layer(width, 4096 // len(t)),
            )
            for t in self.tables
        )

    def forward(self, layers: list[Tensor]) -> Tensor:
        flat = functional.pad(torch.cat([layer.flatten(1) for layer in layers], 1), (0, 1))
        output = list(layers)
        for n, table, net in zip(COARSE, self.tables, self.nets, strict=True):
            rows, columns = SHAPES[n]
            near = flat.gather(1, table.view(1, -1).expand(len(flat), -1)).view(len(flat), rows, columns, -1)
            own = layers[n][..., None].clamp(min=1e-3)
            features = near.div_(near + own).add_(1e-12).sqrt_().mul_(2)
            features[..., -1:] = (own.log() - self.moments[0]) / self.moments[1] - 1
            logits = net(features.permute(0, 3, 1, 2)) if self.convolve else net(features).permute(0, 3, 1, 2)
            cells = logits.contiguous().softmax(1) * layers[n][:, None]
            output[n] = (
                cells.unflatten(1, (64 // rows, 64 // columns)).permute(0, 3, 1, 4, 2).reshape(-1, 64, 64)
            )
        return torch.stack(output, 1)


def step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    inputs: object,
    truth: Tensor,
    loss: object = functional.l1_loss,
) -> None:
    optimizer.zero_grad()
    loss(model(inputs), truth).backward()
    optimizer.step()
