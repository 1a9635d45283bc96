"""Describe where each kind of layer has its input and output channels, in activations and in parameters."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
_RUNNING_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_PER_CHANNEL = {"weight": 0, "bias": 0, "running_mean": 0, "running_var": 0}


@dataclass(frozen=True)
class Side:
    """A layer's input or output channels. Index p is channel p % width, since RNN gates repeat them."""

    width: int
    axis: int  # of the activations
    attribute: str  # the layer's attribute that holds the width
    tensors: tuple[tuple[str, int], ...]  # the layer's tensors, each with its channel axis

    def places(self, channels: Tensor, tensor: Tensor, axis: int) -> Tensor:
        """Expand one flag for each channel to one flag for each index along this axis of the tensor."""
        return channels.repeat(tensor.shape[axis] // self.width)


@dataclass(frozen=True)
class ChannelLayout:
    reads: Side | None
    writes: Side | None
    # Above zero, the layer has this many blocks, and each block of its outputs reads one block of its inputs.
    blocks: int = 0
    blocks_attribute: str | None = None


def layout_of(layer: nn.Module) -> ChannelLayout | None:
    """Return the layer's layout, or None if its kind is unknown or its weight is computed (weight_norm)."""
    own = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
    if isinstance(getattr(layer, "weight", None), Tensor) and "weight" not in own:
        return None

    def side(attribute: str, axis: int, tensors: dict[str, int]) -> Side:
        width = getattr(layer, attribute)
        present = tuple((name, along) for name, along in tensors.items() if name in own)
        return Side(width[0] if isinstance(width, tuple) else width, axis, attribute, present)

    def channelwise(attribute: str, axis: int, blocks: str | None = None) -> ChannelLayout:
        writes = side(attribute, axis, _PER_CHANNEL)
        count = getattr(layer, blocks) if blocks else writes.width
        return ChannelLayout(side(attribute, axis, {}), writes, count, blocks)

    if isinstance(layer, nn.Linear):
        return ChannelLayout(side("in_features", -1, {"weight": 1}), side("out_features", -1, _PER_CHANNEL))
    if isinstance(layer, _CONVOLUTIONS | _TRANSPOSED):
        axis, (read, written) = -1 - len(layer.kernel_size), _kernel_axes(layer)
        reads, writes = side("in_channels", axis, read), side("out_channels", axis, written | {"bias": 0})
        if layer.groups == 1:
            return ChannelLayout(reads, writes)
        return ChannelLayout(reads, writes, layer.groups, "groups")
    if isinstance(layer, _RUNNING_NORMS):
        return channelwise("num_features", 1)
    if isinstance(layer, nn.GroupNorm):
        return channelwise("num_channels", 1, "num_groups")
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return channelwise("normalized_shape", -len(layer.normalized_shape))
    if isinstance(layer, nn.PReLU) and layer.num_parameters > 1:
        return channelwise("num_parameters", 1)
    if isinstance(layer, nn.Embedding):
        return ChannelLayout(None, side("embedding_dim", -1, {"weight": 1}))
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return _recurrent(layer, own)
    return None


def _kernel_axes(layer: Any) -> tuple[dict[str, int], dict[str, int]]:
    """Return the input and output axes. A grouped kernel's second axis spans one group, so is not cut."""
    first, second = {"weight": 0}, {"weight": 1} if layer.groups == 1 else {}
    return (first, second) if layer.transposed else (second, first)


def _recurrent(layer: Any, own: dict[str, Any]) -> ChannelLayout:
    """Return an RNN's layout. Its layers and directions share one width, so all lose the same units."""
    first = [name for name in ("weight_ih", "weight_ih_l0", "weight_ih_l0_reverse") if name in own]
    reads = Side(layer.input_size, -1, "input_size", tuple((name, 1) for name in first))
    if getattr(layer, "proj_size", 0):
        return ChannelLayout(reads, None)
    rows = [(name, 0) for name in own]
    columns = [(name, 1) for name in own if name.startswith("weight") and name not in first]
    return ChannelLayout(reads, Side(layer.hidden_size, -1, "hidden_size", (*rows, *columns)))


def by_channel(values: Tensor, side: Side, axis: int) -> Tensor:
    """Reshape the values to (channels, everything else)."""
    moved = values.movedim(axis, 0)
    return torch.cat(moved.reshape(len(moved), -1).split(side.width), dim=1)
