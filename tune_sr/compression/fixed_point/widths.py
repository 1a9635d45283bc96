"""The real-valued widths that are learned, with their gradients. They serve one trial, or a stack of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tune_sr.compression.fixed_point.live import LiveLayer
from tune_sr.compression.fixed_point.sites import by_input, sum_by_input
from tune_sr.graph.types import FixedType

MOST_WEIGHT_BITS = 8
MOST_INPUT_BITS = 12


@dataclass(frozen=True)
class GatePrices:
    """What gates cost beyond the bit operations, in units of one bit operation."""

    whole_share: float  # This share of the inputs are whole numbers, which the firmware prepares in tables.
    weight_bit: float = 3.0  # for the carry and the upper bits of its adder
    hidden_bit: float = 3.0  # for its unit's bias, rounding and saturation
    table_bit: float = 8.0


@dataclass(frozen=True)
class LayerSlices:
    """A layer's share of a flat vector. What is not learned is empty."""

    weights: Tensor
    inputs: Tensor  # Its two rows hold the integer bits and the fractional bits of each channel.

    def weight_bits(self, less: float = 0.0) -> Tensor:
        return (self.weights - less).round_().clamp_(0, MOST_WEIGHT_BITS)

    def input_type(self, less: float = 0.0) -> FixedType:
        integer_bits = self.inputs[0].round()
        bits = (self.inputs[1] - less).round_().add_(integer_bits).clamp_(0, MOST_INPUT_BITS)
        return FixedType(bits, integer_bits)


class RealWidths:
    def __init__(self, layers: Sequence[LiveLayer], state: Tensor | None = None) -> None:
        """In a stack, `state` has the trials on an axis between its two, and so has every slice of it."""
        self._layers, self._sizes = layers, [size for layer in layers for size in _sizes(layer)]
        # The rows hold the widths, the loss's gradient since the last update, the cost's gradient, Adam's
        # two moments, and the running mean of the whole widths in use.
        self.state = torch.zeros(6, sum(self._sizes), device=layers[0].device) if state is None else state
        self.values, self.grads, self.costs = (self._parts(row) for row in self.state[:3])

    def _parts(self, flat: Tensor) -> list[LayerSlices]:
        pieces = flat.split(self._sizes, -1)
        return [
            LayerSlices(
                weights.unflatten(-1, layer.layer.weight.shape) if weights.numel() else weights,
                inputs.unflatten(-1, (2, inputs.shape[-1] // 2)).movedim(-2, 0),
            )
            for layer, weights, inputs in zip(self._layers, pieces[::2], pieces[1::2], strict=True)
        ]

    def price_in_gates(self, prices: GatePrices) -> None:
        """Turn the gradient of the bit operations in `costs` into that of the look-up tables.

        Bit operations make a weight on a narrow input nearly free, and also a value that few weights read.
        """
        for layer, costs in zip(self._layers, self.costs, strict=True):
            by_bit = prices.table_bit * prices.whole_share if layer.site.is_first else prices.hidden_bit
            costs.weights.add_(prices.weight_bit * layer.site.positions)
            costs.inputs.add_((costs.inputs > 0) * (by_bit * layer.site.positions))

    def descend(self, grad: Tensor, updates: int, rate: float) -> None:
        """Take a step of Adam, and start a new sum of the loss's gradients."""
        widths, grads, _, mean, square, lately = self.state
        mean.lerp_(grad, max(0.2, 1 / updates))
        square.lerp_(grad.square_(), max(0.02, 1 / updates))
        widths.addcdiv_(mean, square.sqrt().add_(1e-20), value=-rate)
        grads.zero_()
        for part in self.values:
            part.weights.clamp_(0, MOST_WEIGHT_BITS)
            integer_bits, precision = part.inputs
            precision.clamp_(-integer_bits, MOST_INPUT_BITS - integer_bits)
        lately.lerp_(widths.round(), max(0.02, 1 / updates))


def measure_cost(layer: Any, positions: float, weights: Tensor, inputs: Tensor, costs: LayerSlices) -> Tensor:
    """Return the bit operations of each input channel, and fill `costs` with their gradients for the widths.

    `weights` and `inputs` are bits. A stack passes a layer that has a group of channels for each trial.
    """
    read = sum_by_input(layer, weights) * positions
    if costs.weights.numel():
        by_weight = by_input(layer, inputs.clamp(min=1) * positions).expand_as(weights)
        costs.weights.copy_(by_weight.reshape(costs.weights.shape))
    if costs.inputs.numel():
        costs.inputs.copy_((read * (inputs > 0)).view(costs.inputs.shape[1:]))
    return read * inputs


def _sizes(layer: LiveLayer) -> tuple[int, int]:
    weights = layer.layer.weight.numel() if layer.weight_bits is None else 0
    return weights, 2 * len(layer.quantized.inputs.bits) if layer.input_bits is None else 0
