"""Turn a head's outputs into each hit cell's shares and its energy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tune_sr.data.layout import Layout
from tune_sr.data.statistics.calibration import Calibration


def padded_sizes(cells: Tensor, coarse: Layout, calibrations: Sequence[Calibration]) -> Tensor:
    """Return the cells' sizes as neighbours see them, and after each event a zero that stands for outside.

    A size is the absolute value of the measured energy. Where a negative one can only be noise, it is zero.
    """
    if not any(one.is_estimated for one in calibrations):
        return nn.functional.pad(cells.abs(), (0, 1))
    starts, sizes = coarse.layer_starts, []
    for start, stop, one in zip(starts, starts[1:], calibrations, strict=False):
        energies = one.measured(cells[:, start:stop])
        sizes.append(energies.abs() if one.is_signed else energies.relu())
    return torch.cat([*sizes, torch.zeros_like(cells[:, :1])], dim=1)


def correction_step(sizes: Tensor, calibration: Calibration) -> Tensor:
    """Return the energy that one unit of a head's last output adds to cells of these sizes.

    It is the typical error of such a cell, so bright cells stay as precise as they were measured.
    """
    return calibration.error + calibration.relative_error * sizes


def divided(
    outputs: Tensor, measured: Tensor, calibration: Calibration, dim: int
) -> tuple[Tensor | None, Tensor]:
    """Return the hit cells' shares and their energies. A cell's outputs lie along the axis `dim`.

    In an estimated layer the last output corrects the energy, down to zero at most. If that is the only
    output, the layer is fine already and has no shares.
    """
    if not calibration.is_estimated:
        return outputs.softmax(dim), measured
    count, sizes = outputs.shape[dim] - 1, measured.abs()
    logits, correction = (outputs[:, :count], outputs[:, count:]) if dim else outputs.split([count, 1])
    energies = (sizes + correction_step(sizes, calibration) * correction).relu()
    return logits.softmax(dim) if count else None, energies * measured.sign()
