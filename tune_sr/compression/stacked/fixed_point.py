"""Quantisation-aware training in a stack, for Linear layers and a batch normalisation that follows one.

Rounding and the learning of widths are done here for all trials. Each trial's own `FixedPoint` still finds
its scales, steers its penalty, settles its widths and chooses the weights to freeze.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from tune_sr.compression.fixed_point.freezing import freezing_stage
from tune_sr.compression.fixed_point.grids import Significant, significant_bits
from tune_sr.compression.fixed_point.learning import Learner
from tune_sr.compression.fixed_point.live import LiveLayer
from tune_sr.compression.fixed_point.sites import Summands
from tune_sr.compression.fixed_point.training import FixedPoint
from tune_sr.compression.fixed_point.widths import LayerSlices, RealWidths, measure_cost
from tune_sr.compression.method import Progress
from tune_sr.compression.stacked.method import StackedMethod, StackedOperation
from tune_sr.compression.stacked.weights import StackedWeights
from tune_sr.graph.passes.normalisation import scale_and_shift
from tune_sr.graph.types import FixedType


class _StackedLive(StackedOperation):
    """One layer of all trials, as `LiveLayer` computes it. As an operation, it rounds the layer's input."""

    _low: Tensor
    _high: Tensor

    def __init__(self, layers: Sequence[LiveLayer], weights: StackedWeights) -> None:
        self._layers, self.first, name = layers, layers[0], f"{layers[0].site.layer}.weight"
        if isinstance(self.first.layer, Summands):  # Its weights are ones that never change.
            self.weight = torch.stack([one.layer.weight for one in layers])
        else:
            self.weight, self.grad = (weights.parts(rows)[name] for rows in (weights.values, weights.grads))
        self.rounded = torch.empty_like(self.weight)
        self._norm, self._weights = layers[0].site.norm_after, weights
        if self._norm is not None:
            self._gain = weights.parts(weights.values)[f"{self._norm}.weight"]
        self.input_grads: tuple[Tensor, ...] = ()
        self._as_groups = SimpleNamespace(weight=self.rounded.flatten(0, 1), groups=len(layers))

    def take_grids(self) -> None:
        """Gather the grids that the trials' own layers have."""
        inputs, weights = (
            [getattr(one.quantized, name) for one in self._layers] for name in ("inputs", "weights")
        )
        self.set_inputs(_joined(inputs, self.weight.shape[2:]))
        # With one grid for all channels, the bounds lie half a step out, as in `LiveLayer`.
        is_wider = self.weight.new_tensor([not one.step.ndim for one in self._layers])[:, None, None]
        self._low, self._high = (
            bound + 0.49 * sign * self._step * is_wider for bound, sign in ((self._low, -1), (self._high, 1))
        )
        if self.first.weight_bits is None:
            self.set_weights(torch.stack(weights))
        else:
            grid = _joined(weights, self.weight.shape[1:])
            self.weight_bits, step, high, low = grid.bits, grid.step, grid.high, -grid.high
            self._round = lambda values: values.clamp(low, high).div_(step).round_().mul_(step)

    def set_inputs(self, grid: FixedType) -> None:
        self._input_bits = grid.bits
        self._step, self._low, self._high = (part[:, :, None] for part in (grid.step, grid.low, grid.high))
        self._inverse_step = 1 / self._step  # exact, since a step is a power of two

    def set_weights(self, bits: Tensor) -> None:
        self.weight_bits, self._round = bits, Significant(bits)

    def _folding_factor(self, kind: torch.dtype) -> Tensor:
        mean, variance = (self._weights.constants[f"{self._norm}.running_{name}"] for name in ("mean", "var"))
        eps = vars(self.first.model.get_submodule(str(self._norm)))["eps"]
        return scale_and_shift(mean, variance, self._gain, None, eps, kind)[0][:, :, None]

    def _spread(self) -> Tensor:
        eps = vars(self.first.model.get_submodule(str(self._norm)))["eps"]
        return (self._weights.constants[f"{self._norm}.running_var"] + eps).sqrt()

    def note_factor(self) -> None:
        if self._norm is not None:
            self._factor = self._gain / self._spread()

    def restore_factor(self) -> None:
        """Let the gain follow the running variance, as `Freezer` does."""
        if self._norm is not None:
            self._gain.copy_(self._factor * self._spread())

    def round_weights(self) -> None:
        if self._norm is None:
            self.rounded.copy_(self._round(self.weight))
            return
        factor = self._folding_factor(torch.float32)
        folded = self.weight * factor
        error = self._round(folded).sub_(folded).div_(factor).nan_to_num_(0, 0, 0)
        torch.add(self.weight, error, out=self.rounded)

    def measure_cost(self, costs: LayerSlices) -> Tensor:
        """Return each trial's bit operations, and fill `costs` with their gradients."""
        folded = self.weight if self._norm is None else self.weight * self._folding_factor(torch.float64)
        rounded = self._round(folded.float())
        bits = (
            significant_bits(rounded) if self.first.weight_bits is None else (rounded != 0) * self.weight_bits
        )
        weights, inputs = bits.flatten(0, 1), self._input_bits.flatten()
        return (
            measure_cost(self._as_groups, self.first.site.positions, weights, inputs, costs)
            .view(len(bits), -1)
            .sum(1)
        )

    def forward(self, values: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        values = values.contiguous()
        kept = torch.maximum(values, self._low).clamp_max_(self._high)  # quicker than both bounds at once
        rounded = (kept * self._inverse_step).round_().mul_(self._step)
        return rounded, (values, kept, rounded)

    def backward(self, grad: Tensor, saved: tuple[Tensor, ...], *, passes_on: bool) -> Tensor:
        values, kept, spare = saved  # the product has no more use for the rounded values
        if not self.learns:
            return grad.mul_(torch.eq(values, kept, out=spare))
        by_range, by_precision = self.input_grads
        by_precision.sub_(spare.sub_(kept).mul_(grad).sum(2))
        clipped = torch.ne(values, kept, out=spare).mul_(grad)
        by_range.add_(kept.mul_(clipped).sum(2))
        return grad.sub_(clipped) if passes_on else grad


def _joined(grids: Sequence[FixedType], shape: torch.Size) -> FixedType:
    """Stack the trials' grids, with widths for each element of this shape."""
    bits = torch.stack([grid.bits.expand(shape) for grid in grids])
    return FixedType(bits, torch.stack([grid.integer_bits.expand(shape) for grid in grids]))


class StackedFixedPoint(StackedMethod[FixedPoint]):
    def __init__(self, methods: Sequence[FixedPoint], weights: StackedWeights) -> None:
        super().__init__(methods, weights)
        by_layer = zip(*(method.layers for method in methods), strict=True)
        self._layers = {same[0].site.layer: _StackedLive(same, weights) for same in by_layer}
        self._learners: list[Learner] = [method.learner for method in methods if method.learner]
        if self._learners:
            state = torch.stack([learner.widths.state for learner in self._learners], 1)
            self._widths = RealWidths(methods[0].layers, state)
            for row, learner in enumerate(self._learners):
                learner.keep_state_in(state[:, row])
            for layer, grads in zip(self._layers.values(), self._widths.grads, strict=True):
                layer.input_grads = grads.inputs.unbind()
        self._is_ahead = False  # whether the widths have moved since the trials' own layers last got them
        self._before: Tensor | None = None
        self._take_grids()
        self._take_frozen()

    @property
    def _is_learning(self) -> bool:
        return bool(self._learners) and not self._learners[0].is_settled

    def _take_grids(self) -> None:
        for layer in self._layers.values():
            layer.take_grids()
            layer.learns = self._is_learning and layer.first.input_bits is None

    def _take_frozen(self) -> None:
        names = [f"{name}.weight" for name in self._layers]
        frozen = (dict(zip(names, method.freezer.frozen, strict=True)) for method in self.methods)
        self._frozen = torch.stack([self.weights.row(own, 0) for own in frozen]).bool()

    def layer_weight(self, layer: str) -> Tensor | None:
        return self._layers[layer].rounded if layer in self._layers else None

    def layer_input(self, layer: str) -> StackedOperation | None:
        return self._layers.get(layer)

    def before_step(self, progress: Progress) -> None:
        if self.methods[0].are_scales_due(progress):
            self.hand_back()
            for method in self.methods:
                method.find_scales()
            self._take_grids()
        if freezing_stage(progress.start):
            self._before = self.weights.values.clone()
            for layer in self._layers.values():
                layer.note_factor()
        for layer in self._layers.values():
            layer.round_weights()

    def after_backward(self) -> None:
        """Note the rounding errors now, since the optimiser is about to change the weights."""
        learned = [
            layer for layer in self._layers.values() if self._is_learning and layer.first.weight_bits is None
        ]
        for layer in learned:
            layer.rounded.sub_(layer.weight)

    def after_step(self, progress: Progress) -> None:
        if self._is_learning:
            self._learn(progress)
        if self._before is not None:
            torch.where(self._frozen, self._before, self.weights.values, out=self.weights.values)
            for layer in self._layers.values():
                layer.restore_factor()
        if freezing_stage(progress.start) != freezing_stage(progress.end):
            for method in self.methods:
                method.freezer.freeze_more(progress)
            self._take_frozen()

    def _learn(self, progress: Progress) -> None:
        for layer, grads in zip(self._layers.values(), self._widths.grads, strict=True):
            if layer.first.weight_bits is None:
                grads.weights.addcmul_(layer.grad, layer.rounded, value=-1)
        targets = [learner.count_step(progress) for learner in self._learners]
        if not self._is_learning:  # each trial has just settled its widths
            self._is_ahead = False
            self._take_grids()
        elif targets[0]:
            self._update(targets)

    def _update(self, targets: list[float]) -> None:
        widths, layers, first = self._widths, self._layers.values(), self._learners[0]
        bops = torch.stack([one.measure_cost(costs) for one, costs in zip(layers, widths.costs, strict=True)])
        if first.prices:
            widths.price_in_gates(first.prices)
        loss, cost = widths.state[1].nan_to_num(0, 0, 0), widths.state[2]
        own = zip(self._learners, bops.double().sum(0).tolist(), targets, loss, cost, strict=True)
        penalties = loss.new_tensor([Learner.next_penalty(*arguments) for arguments in own])
        widths.descend(loss.addcmul_(cost, penalties[:, None]), first.updates, first.rate)
        for layer, values in zip(layers, widths.values, strict=True):
            if layer.first.weight_bits is None:
                layer.set_weights(values.weight_bits())
                first.fade(layer.weight, layer.weight_bits)
            if layer.first.input_bits is None:
                layer.set_inputs(values.input_type())
        self._is_ahead = True

    def hand_back(self) -> None:
        for learner in self._learners if self._is_ahead else ():
            learner.use_widths()
        self._is_ahead = False
