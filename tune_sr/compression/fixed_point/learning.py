"""Train each weight's and each activation's width, under a penalty that is steered to a limit on `bops`.

Each width is a real number, of which the layer uses the nearest whole one. Its gradient follows HGQ
(Sun et al., 2024): one more bit halves the rounding error. A weight's width counts its significant bits, at
any exponent. An activation's width is its integer bits plus its fractional bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tune_sr.compression.fixed_point.freezing import SETTLED_FROM
from tune_sr.compression.fixed_point.grids import significant_bits
from tune_sr.compression.fixed_point.live import LiveLayer
from tune_sr.compression.fixed_point.quantized import folded_weight
from tune_sr.compression.fixed_point.sites import by_input, sum_by_input
from tune_sr.compression.method import Loop, Progress
from tune_sr.graph.types import FixedType

_GENEROUS_BITS = (4, 5)  # Without a limit, a weight and an input get this many bits on average.
GENEROUS_BOPS = math.prod(_GENEROUS_BITS)
_RAMP_UNTIL = 0.5  # The limit is reached after this share of the training.
_MOST_WEIGHT_BITS = 8
_MOST_INPUT_BITS = 12
_MOST_STEPS_PER_UPDATE = 12
_UPDATES = 600  # A trial updates the widths this often, if it has enough steps.
_TRAVEL = 45  # A width could move this many bits in one trial.
_LARGEST_RATE = 0.3
_FADING = 0.006  # A weight without bits shrinks by this share in each step.
# The logarithm of the penalty follows that of bops / target: at once, and summed over the bits travelled.
_GAIN = 3
_DRIFT = 3
_FIRST_PENALTY = 0.05  # The penalty's gradient starts at this share of the loss's.


@dataclass(frozen=True)
class _LayerSlices:
    """A layer's share of a flat vector. What is not learned is empty."""

    weights: Tensor
    inputs: Tensor  # Its two rows hold the integer bits and the fractional bits of each channel.


class Learner:
    def __init__(self, layers: Sequence[LiveLayer], loop: Loop, limit: float | None) -> None:
        self._layers, self._workers = layers, loop.workers
        self._every = max(1, min(_MOST_STEPS_PER_UPDATE, loop.steps // _UPDATES))
        self._rate = min(_LARGEST_RATE, _TRAVEL * self._every / max(1, loop.steps))
        self._sizes = [size for layer in layers for size in _sizes(layer)]
        # The rows hold the widths, the loss's gradient since the last update, the cost's gradient, Adam's
        # two moments, and the running mean of the whole widths in use.
        self._state = torch.zeros(6, sum(self._sizes), device=layers[0].device)
        self._widths, self._grads, self._costs = (self._parts(row) for row in self._state[:3])
        for layer, widths, grads in zip(layers, self._widths, self._grads, strict=True):
            grid, weights = layer.quantized.inputs, layer.quantized.weights
            if isinstance(weights, Tensor):
                widths.weights.copy_(weights)
            if layer.input_bits is None:
                widths.inputs.copy_(torch.stack([grid.integer_bits, grid.bits - grid.integer_bits]))
                layer.input_grads = grads.inputs.unbind()
        # A layer of zeros alone was initialised so, and is meant to grow.
        empty = [layer for layer in layers if not layer.layer.weight.any()]
        self._start = self._bops() + sum(map(_generous_bops, empty))
        self._limit = limit or sum(map(_generous_bops, layers))
        self._steps, self._updates, self._log_penalty = 0, 0, 0.0
        self._is_settled = False
        if not loop.steps:
            self._settle()

    def _parts(self, flat: Tensor) -> list[_LayerSlices]:
        pieces = flat.split(self._sizes)
        return [
            _LayerSlices(
                weights.view(layer.layer.weight.shape) if len(weights) else weights, inputs.view(2, -1)
            )
            for layer, weights, inputs in zip(self._layers, pieces[::2], pieces[1::2], strict=True)
        ]

    @torch.no_grad()
    def after_step(self, progress: Progress) -> None:
        if self._is_settled:
            return
        for layer, grads in zip(self._layers, self._grads, strict=True):
            if layer.weight_bits is None and layer.layer.weight.grad is not None:
                grads.weights.addcmul_(layer.layer.weight.grad, layer.weight_error, value=-1)
        self._steps += 1
        if progress.end > SETTLED_FROM:
            self._settle()
        elif self._steps % self._every == 0:
            ramp = 1 - max(0.0, 1 - progress.end / _RAMP_UNTIL) ** 2
            self._update(max(self._start, 1) ** (1 - ramp) * self._limit**ramp)

    def _update(self, target: float) -> None:
        widths, grads, _, mean, square, lately = self._state
        excess = math.log(max(self._workers.first(self._measure_costs()), 1e-9) / target)
        excess = max(-1.0, min(1.0, excess))
        both = self._workers.mean(self._state[1:3])
        loss, cost = both[0].nan_to_num(0, 0, 0), both[1]
        if not self._updates:
            balance = float(loss.abs().sum() / cost.sum().clamp(min=1e-9))
            self._log_penalty = math.log(max(_FIRST_PENALTY * balance, 1e-30))
        self._updates += 1
        self._log_penalty = max(-60.0, min(30.0, self._log_penalty + _DRIFT * self._rate * excess))
        grad = loss.add(cost, alpha=math.exp(self._log_penalty + _GAIN * excess))
        mean.lerp_(grad, max(0.2, 1 / self._updates))
        square.lerp_(grad.square_(), max(0.02, 1 / self._updates))
        widths.addcdiv_(mean, square.sqrt().add_(1e-20), value=-self._rate)
        grads.zero_()
        for part in self._widths:
            part.weights.clamp_(0, _MOST_WEIGHT_BITS)
            integer_bits, precision = part.inputs
            precision.clamp_(-integer_bits, _MOST_INPUT_BITS - integer_bits)
        lately.lerp_(widths.round(), max(0.02, 1 / self._updates))
        self._use_widths()
        for layer in self._layers:  # A pruned weight would otherwise drift, and come back with a shock.
            if isinstance(weights := layer.quantized.weights, Tensor):
                layer.layer.weight.mul_(1 - _FADING * self._every * (weights == 0))

    def _use_widths(self, less: float = 0.0) -> None:
        for layer, widths in zip(self._layers, self._widths, strict=True):
            if layer.weight_bits is None:
                layer.set_weights((widths.weights - less).round_().clamp_(0, _MOST_WEIGHT_BITS))
            if layer.input_bits is None:
                integer_bits = widths.inputs[0].round()
                bits = (widths.inputs[1] - less).round_().add_(integer_bits).clamp_(0, _MOST_INPUT_BITS)
                layer.set_inputs(FixedType(bits, integer_bits))

    def _measure_costs(self) -> float:
        """Return the bit operations, and note their gradient with respect to each width."""
        total = 0.0
        for layer, costs in zip(self._layers, self._costs, strict=True):
            quantized, positions = layer.quantized, layer.site.positions
            weight_bits = quantized.weight_bits(layer.round_weights(folded_weight(layer.model, layer.site)))
            read = sum_by_input(layer.layer, weight_bits) * positions
            total += float((read * quantized.inputs.bits).sum())
            if layer.weight_bits is None:
                costs.weights.copy_(by_input(layer.layer, quantized.inputs.bits.clamp(min=1) * positions))
            if layer.input_bits is None:
                costs.inputs.copy_(read * (quantized.inputs.bits > 0))
        return total

    def _bops(self) -> float:
        return self._workers.first(sum(layer.quantized.bops(layer.model) for layer in self._layers))

    @torch.no_grad()
    def _settle(self) -> None:
        """Shift all widths alike to just within the limit, and keep each weight to the bits that it uses."""
        if self._updates:  # Many widths go back and forth. They get the value that they have had most often.
            self._state[0].lerp_(self._state[5], 0.95)
        too_little, enough = -0.25, float(_MOST_INPUT_BITS + 1)
        for _ in range(24):
            less = (too_little + enough) / 2
            self._use_widths(less)
            too_little, enough = (less, enough) if self._bops() > self._limit else (too_little, less)
        self._use_widths(enough)
        for layer in self._layers:
            layer.input_grads = None
            if layer.weight_bits is None:
                used = significant_bits(layer.quantized.rounded_weight(layer.model))
                layer.set_weights(self._workers.first(used.cpu()).to(layer.device))
        self._is_settled = True

    @torch.no_grad()
    def end(self) -> None:
        self._state[1] = self._workers.mean(self._state[1])  # A checkpoint holds only one worker's.
        for layer in self._layers if self._is_settled else []:
            weights = layer.quantized.weights
            if isinstance(weights, Tensor):
                layer.layer.weight.masked_fill_(weights == 0, 0)

    def is_complete(self) -> bool:
        return self._is_settled and self._bops() <= self._limit

    def state_dict(self) -> dict[str, Tensor | float]:
        return {
            "state": self._state.cpu(),
            "start": self._start,
            "limit": self._limit,
            "steps": self._steps,
            "updates": self._updates,
            "log_penalty": self._log_penalty,
            "is_settled": self._is_settled,
        }

    def load_state_dict(self, state: dict[str, Tensor | float]) -> None:
        self._state.copy_(torch.as_tensor(state["state"]))
        self._start, self._limit = float(state["start"]), float(state["limit"])
        self._steps, self._updates = int(state["steps"]), int(state["updates"])
        self._log_penalty, self._is_settled = float(state["log_penalty"]), bool(state["is_settled"])


def _generous_bops(layer: LiveLayer) -> float:
    bits = (layer.weight_bits or _GENEROUS_BITS[0]) * (layer.input_bits or _GENEROUS_BITS[1])
    weight = layer.layer.weight
    return bits * (int(weight.count_nonzero()) or weight.numel()) * layer.site.positions


def _sizes(layer: LiveLayer) -> tuple[int, int]:
    weights = layer.layer.weight.numel() if layer.weight_bits is None else 0
    return weights, 2 * len(layer.quantized.inputs.bits) if layer.input_bits is None else 0
