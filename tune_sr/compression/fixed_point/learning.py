"""Train each weight's and each activation's width, under a penalty that is steered to a limit on `bops`.

Each width is a real number, of which the layer uses the nearest whole one. Its gradient follows HGQ
(Sun et al., 2024): one more bit halves the rounding error. A weight's width counts its significant bits, at
any exponent. An activation's width is its integer bits plus its fractional bits.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tune_sr.compression.fixed_point.freezing import SETTLED_FROM
from tune_sr.compression.fixed_point.grids import significant_bits
from tune_sr.compression.fixed_point.live import LiveLayer
from tune_sr.compression.fixed_point.quantized import folded_weight
from tune_sr.compression.fixed_point.widths import MOST_INPUT_BITS, GatePrices, RealWidths, measure_cost
from tune_sr.compression.method import Loop, Progress

_GENEROUS_BITS = (4, 5)  # Without a limit, a weight and an input get this many bits on average.
GENEROUS_BOPS = math.prod(_GENEROUS_BITS)
_RAMP_UNTIL = 0.5  # The limit is reached after this share of the training.
_BUDGET_MEASURED_AT = 0.55  # A budget is measured after this share of the training, and as the widths settle.
_BUDGET_AIM = 0.97  # The last steps move the cost by a few percent, mostly downwards.
_NEAR_ENOUGH = 0.015
_CORRECTIONS = 3
_LARGEST_CORRECTION = 2.0
_MOST_STEPS_PER_UPDATE = 12
_UPDATES = 600  # A trial updates the widths this often, if it has enough steps.
_TRAVEL = 45  # A width could move this many bits in one trial.
_LARGEST_RATE = 0.3
_FADING = 0.006  # A weight without bits shrinks by this share in each step.
# The logarithm of the penalty follows that of bops / target: at once, and summed over the bits travelled.
_GAIN = 3
_DRIFT = 3
_FIRST_PENALTY = 0.05  # The penalty's gradient starts at this share of the loss's.


class Learner:
    def __init__(
        self,
        layers: Sequence[LiveLayer],
        loop: Loop,
        limit: float | None,
        *,
        prices: GatePrices | None,
        budget_used: Callable[[], float] | None,
    ) -> None:
        self._layers, self._workers, self.prices = layers, loop.workers, prices
        self._budget_used = budget_used if loop.steps else None
        self._every = max(1, min(_MOST_STEPS_PER_UPDATE, loop.steps // _UPDATES))
        self.rate = min(_LARGEST_RATE, _TRAVEL * self._every / max(1, loop.steps))
        self.widths, self.is_settled = RealWidths(layers), False
        self.keep_state_in(self.widths.state)
        for layer, widths in zip(layers, self.widths.values, strict=True):
            grid, weights = layer.quantized.inputs, layer.quantized.weights
            if isinstance(weights, Tensor):
                widths.weights.copy_(weights)
            if layer.input_bits is None:
                widths.inputs.copy_(torch.stack([grid.integer_bits, grid.bits - grid.integer_bits]))
        # A layer of zeros alone was initialised so, and is meant to grow.
        empty = [layer for layer in layers if not layer.layer.weight.any()]
        self._start = self._bops() + sum(map(_generous_bops, empty))
        self._limit = limit or sum(map(_generous_bops, layers))
        self._steps, self.updates, self._log_penalty = 0, 0, 0.0
        if not loop.steps:
            self._settle()

    def keep_state_in(self, state: Tensor) -> None:
        """Go on with this copy of the state, such as a stack's view of it."""
        self.widths = RealWidths(self._layers, state)
        for layer, grads in zip(self._layers, self.widths.grads, strict=True):
            if layer.input_bits is None and not self.is_settled:
                layer.input_grads = grads.inputs.unbind()

    @torch.no_grad()
    def after_step(self, progress: Progress) -> None:
        if self.is_settled:
            return
        for layer, grads in zip(self._layers, self.widths.grads, strict=True):
            if layer.weight_bits is None and layer.layer.weight.grad is not None:
                grads.weights.addcmul_(layer.layer.weight.grad, layer.weight_error, value=-1)
        if target := self.count_step(progress):
            self._update(target)

    def count_step(self, progress: Progress) -> float:
        """Count a step, and settle the widths in time. Return the target of a due update, or else 0."""
        self._steps += 1
        if self._budget_used and progress.start <= _BUDGET_MEASURED_AT < progress.end:
            self.use_widths()  # A stack may have moved them.
            self._correct_limit()
        if progress.end > SETTLED_FROM:
            self._settle()
        elif self._steps % self._every == 0:
            ramp = 1 - max(0.0, 1 - progress.end / _RAMP_UNTIL) ** 2
            return max(self._start, 1) ** (1 - ramp) * self._limit**ramp
        return 0.0

    @torch.no_grad()
    def _correct_limit(self) -> bool:
        """Set the limit to the bit operations that would just meet the budget. Return whether it moved."""
        used = self._workers.first(self._budget_used()) if self._budget_used else math.nan
        if not used > 0 or abs(used - _BUDGET_AIM) < _NEAR_ENOUGH:
            return False
        self._limit = self._bops() * max(
            1 / _LARGEST_CORRECTION, min(_LARGEST_CORRECTION, _BUDGET_AIM / used)
        )
        return True

    def _update(self, target: float) -> None:
        bops = self._workers.first(self._measure_costs())
        if self.prices:
            self.widths.price_in_gates(self.prices)
        both = self._workers.mean(self.widths.state[1:3])
        loss, cost = both[0].nan_to_num(0, 0, 0), both[1]
        grad = loss.add(cost, alpha=self.next_penalty(bops, target, loss, cost))
        self.widths.descend(grad, self.updates, self.rate)
        self.use_widths()
        for layer in self._layers:
            if isinstance(bits := layer.quantized.weights, Tensor):
                self.fade(layer.layer.weight, bits)

    def next_penalty(self, bops: float, target: float, loss: Tensor, cost: Tensor) -> float:
        """Count an update, and return its factor on the cost. `loss` and `cost` are gradients."""
        excess = max(-1.0, min(1.0, math.log(max(bops, 1e-9) / target)))
        if not self.updates:
            balance = float(loss.abs().sum() / cost.sum().clamp(min=1e-9))
            self._log_penalty = math.log(max(_FIRST_PENALTY * balance, 1e-30))
        self.updates += 1
        self._log_penalty = max(-60.0, min(30.0, self._log_penalty + _DRIFT * self.rate * excess))
        return math.exp(self._log_penalty + _GAIN * excess)

    def fade(self, weight: Tensor, bits: Tensor) -> None:
        """Shrink the weights without bits, which would otherwise drift, and come back with a shock."""
        weight.mul_(1 - _FADING * self._every * (bits == 0))

    def use_widths(self, less: float = 0.0) -> None:
        for layer, widths in zip(self._layers, self.widths.values, strict=True):
            if layer.weight_bits is None:
                layer.set_weights(widths.weight_bits(less))
            if layer.input_bits is None:
                layer.set_inputs(widths.input_type(less))

    def _measure_costs(self) -> float:
        """Return the bit operations, and note their gradient with respect to each width."""
        total = 0.0
        for layer, costs in zip(self._layers, self.widths.costs, strict=True):
            quantized, positions = layer.quantized, layer.site.positions
            weight_bits = quantized.weight_bits(layer.round_weights(folded_weight(layer.model, layer.site)))
            total += float(
                measure_cost(layer.layer, positions, weight_bits, quantized.inputs.bits, costs).sum()
            )
        return total

    def _bops(self) -> float:
        return self._workers.first(sum(layer.quantized.bops(layer.model) for layer in self._layers))

    @torch.no_grad()
    def _settle(self) -> None:
        """Shift all widths alike to just within the limit, and keep each weight to the bits that it uses."""
        if self.updates:  # Many widths go back and forth. They get the value that they have had most often.
            self.widths.state[0].lerp_(self.widths.state[5], 0.95)
        self._shift_to_limit()
        for _ in range(_CORRECTIONS):
            if not self._correct_limit():
                break
            self._shift_to_limit()
        for layer in self._layers:
            layer.input_grads = None
            if layer.weight_bits is None:
                used = significant_bits(layer.quantized.rounded_weight(layer.model))
                layer.set_weights(self._workers.first(used.cpu()).to(layer.device))
        self.is_settled = True

    def _shift_to_limit(self) -> None:
        too_little, enough = -0.25, float(MOST_INPUT_BITS + 1)
        for _ in range(24):
            less = (too_little + enough) / 2
            self.use_widths(less)
            too_little, enough = (less, enough) if self._bops() > self._limit else (too_little, less)
        self.use_widths(enough)

    @torch.no_grad()
    def end(self) -> None:
        self.widths.state[1] = self._workers.mean(
            self.widths.state[1]
        )  # A checkpoint holds only one worker's.
        for layer in self._layers if self.is_settled else []:
            weights = layer.quantized.weights
            if isinstance(weights, Tensor):
                layer.layer.weight.masked_fill_(weights == 0, 0)

    def is_complete(self) -> bool:
        return self.is_settled and self._bops() <= self._limit

    def state_dict(self) -> dict[str, Tensor | float]:
        return {
            "state": self.widths.state.cpu(),
            "start": self._start,
            "limit": self._limit,
            "steps": self._steps,
            "updates": self.updates,
            "log_penalty": self._log_penalty,
            "is_settled": self.is_settled,
        }

    def load_state_dict(self, state: dict[str, Tensor | float]) -> None:
        self.widths.state.copy_(torch.as_tensor(state["state"]))
        self._start, self._limit = float(state["start"]), float(state["limit"])
        self._steps, self.updates = int(state["steps"]), int(state["updates"])
        self._log_penalty, self.is_settled = float(state["log_penalty"]), bool(state["is_settled"])


def _generous_bops(layer: LiveLayer) -> float:
    bits = (layer.weight_bits or _GENEROUS_BITS[0]) * (layer.input_bits or _GENEROUS_BITS[1])
    weight = layer.layer.weight
    return bits * (int(weight.count_nonzero()) or weight.numel()) * layer.site.positions
