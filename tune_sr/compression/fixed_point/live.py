"""One layer in training: it computes with rounded values, and its gradients pass straight through."""

from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.fixed_point.grids import Grid, Significant, best_grid, top_above
from tune_sr.compression.fixed_point.quantized import Quantized, folded_weight, folding_factor
from tune_sr.compression.fixed_point.sites import Site, input_channels, over_channels
from tune_sr.compression.layers import transform_input, transform_weight

FIRST_WEIGHT_BITS = 4  # where learned widths start
FIRST_INPUT_BITS = 6


class LiveLayer:
    def __init__(self, model: nn.Module, site: Site, weight_bits: int | None, input_bits: int | None) -> None:
        """A width of None is learned."""
        self.model, self.site = model, site
        layer: Any = model.get_submodule(site.layer)
        self.layer = layer
        self.device: torch.device = layer.weight.device
        self.weight_bits, self.input_bits = weight_bits, input_bits
        self.is_observing = False  # the next inputs set their scale
        self.weight_error = torch.zeros_like(self.layer.weight)  # that the latest rounding made
        # Where the backward pass adds the loss's slopes by each channel's range and step, if they are wanted.
        self.input_slopes: tuple[Tensor, ...] | None = None
        self._inputs: Grid | None = None
        self._weights: Grid | Tensor | None = None
        transform_weight(self.layer, self._rounded_weight)
        transform_input(model.get_submodule(site.reader), self._rounded_input)

    @property
    def is_learned(self) -> bool:
        return self.weight_bits is None or self.input_bits is None

    @property
    def is_all_learned(self) -> bool:
        return self.weight_bits is None and self.input_bits is None

    @property
    def quantized(self) -> Quantized:
        assert self._inputs is not None and self._weights is not None
        return Quantized(self.site, self._inputs, self._weights)

    def set_inputs(self, grid: Grid) -> None:
        self._inputs = grid
        self.step, self.low, self.high = (
            over_channels(self.layer, x) for x in (grid.step, grid.low, grid.high)
        )

    def set_weights(self, weights: Grid | Tensor) -> None:
        self._weights = weights
        if isinstance(weights, Grid):
            step, high = float(weights.step), float(weights.high)
            self.round_weights = lambda values: values.clamp(-high, high).div_(step).round_().mul_(step)
        else:
            self.round_weights = Significant(weights)

    def take_up(self, earlier: Quantized) -> None:
        """Whatever of another trial's grids still fits."""
        inputs, weights = earlier.inputs, earlier.weights
        if self.input_bits is None:
            if inputs.bits.shape == (input_channels(self.layer),):
                self.set_inputs(inputs)
        elif not inputs.bits.ndim and inputs.bits == self.input_bits:
            self.set_inputs(inputs)
        if isinstance(weights, Grid):
            if self.weight_bits is not None and weights.bits == self.weight_bits:
                self.set_weights(weights)
        elif self.weight_bits is None and weights.shape == self.layer.weight.shape:
            self.set_weights(weights)

    def find_weight_scale(self) -> None:
        if self.weight_bits is not None:
            weight = folded_weight(self.model, self.site)
            present = self._weights if isinstance(self._weights, Grid) else None
            self.set_weights(best_grid(weight[weight != 0], self.weight_bits, present))
        elif self._weights is None:
            self.set_weights(torch.full_like(self.layer.weight, FIRST_WEIGHT_BITS))

    def _find_input_scale(self, values: Tensor) -> None:
        if self.input_bits is not None:
            self.set_inputs(best_grid(values, self.input_bits, self._inputs))
        elif self._inputs is None:
            sizes = self.by_channel(values.abs().nan_to_num(0, 0, 0))
            largest = torch.cat([sizes, sizes.new_zeros(1, sizes.shape[1])]).amax(0)
            top = top_above(largest.where(largest > 0, largest.max()))
            self.set_inputs(Grid(torch.full_like(top, FIRST_INPUT_BITS), top))

    def by_channel(self, values: Tensor) -> Tensor:
        """What the layer reads, as (anything, channels)."""
        if values.ndim == 2 and self.layer.weight.ndim == 2:
            return values
        return values.movedim(1 - self.layer.weight.ndim, -1).reshape(-1, input_channels(self.layer))

    def _rounded_weight(self, weight: Tensor) -> Tensor:
        plain = weight.detach()
        if (factor := folding_factor(self.model, self.site, torch.float32)) is None:
            self.weight_error = self.round_weights(plain).sub_(plain)
        else:
            folded = plain * factor
            self.weight_error = self.round_weights(folded).sub_(folded).div_(factor).nan_to_num_(0, 0, 0)
        return weight + self.weight_error

    def _rounded_input(self, values: Tensor) -> Tensor:
        if self.is_observing:
            self._find_input_scale(values)
        if self.input_bits is None:
            # The step stands in for the widths, so that even the first layer's backward pass comes here.
            step = self.step if self.input_slopes is None else self.step.detach().requires_grad_()
            return _RoundChannels.apply(values, step, self)
        size, high = float(self.step), float(self.high)
        # Its backward pass reads its input alone. Values on a bound get no gradient, so it lies half a step
        # out.
        kept = nn.functional.hardtanh(values, -high - 1.49 * size, high + 0.49 * size)
        kept.data.div_(size).round_().mul_(size)
        return kept


class _RoundChannels(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, step: Tensor, live: LiveLayer) -> Tensor:
        kept = values.clamp(live.low, live.high)
        rounded = (kept / step).round_().mul_(step)
        context.save_for_backward(torch.eq(values, kept, out=torch.empty_like(kept)), kept, rounded)
        context.live = live
        return rounded

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        """An octave more of range doubles what is clipped. A bit more of precision halves the error."""
        (is_inside, kept, rounded), live, slope = context.saved_tensors, context.live, slopes[0]
        passed = slope * is_inside
        if live.input_slopes is not None:
            by_range, by_precision = live.input_slopes
            by_range.add_(live.by_channel((slope - passed).mul_(kept)).sum(0))
            by_precision.add_(live.by_channel((kept - rounded).mul_(slope)).sum(0))
        return passed, None, None
