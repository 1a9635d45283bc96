"""The simplest way to upsample a coarse image: divide each cell's energy equally."""

import torch
from torch import Tensor

from tune_sr.data.layout import Layout, blocks, parts_per_cell


def even_split(cells: Tensor, coarse: Layout, fine: Layout) -> Tensor:
    """Return (events, fine cells), with each coarse cell divided equally among its cells and parts."""
    layers, parts = [], parts_per_cell(coarse, fine)
    for image, (depth, down, across) in zip(coarse.images(cells), blocks(coarse, fine) or [], strict=True):
        share = image[:, None, :, None, :, None] / (parts * depth * down * across)
        layers.append(share.expand(-1, depth, -1, down, -1, across).flatten(1))
    return torch.cat(layers * parts, dim=1)
