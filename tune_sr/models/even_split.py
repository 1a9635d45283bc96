"""The simplest way to upsample a coarse image: divide each cell's energy equally."""

import torch
from torch import Tensor

from tune_sr.data.layout import Layout, blocks, fine_widths, parts_per_cell


def even_split(cells: Tensor, coarse: Layout, fine: Layout) -> Tensor:
    """Return (events, fine cells), with each coarse cell divided equally among its cells and parts."""
    layers, parts = [], parts_per_cell(coarse, fine)
    with_blocks = zip(
        coarse.images(cells), blocks(coarse, fine) or [], fine_widths(coarse, fine), strict=True
    )
    for image, (depth, down, across), width in with_blocks:
        if rest := width % across:  # The last column has fewer fine cells to fill.
            image = torch.cat([image[:, :, :-1], image[:, :, -1:] * (across / rest)], dim=2)
        share = image[:, None, :, None, :, None] / (parts * depth * down * across)
        filled = share.expand(-1, depth, -1, down, -1, across)
        layers.append((filled.flatten(4)[..., :width] if rest else filled).flatten(1))
    return torch.cat(layers * parts, dim=1)
