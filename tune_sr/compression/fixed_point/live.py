"""One layer in training: it computes with rounded values, and its gradients pass straight through."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.fixed_point import scales
from tune_sr.compression.fixed_point.grids import Significant
from tune_sr.compression.fixed_point.products import intercept_products, with_input
from tune_sr.compression.fixed_point.quantized import Quantized, folded_weight, folding_factor
from tune_sr.compression.fixed_point.sites import Site, by_channel, by_input, input_channels, over_channels
from tune_sr.compression.layers import transform_input, transform_weight
from tune_sr.graph.types import FixedType

FIRST_WEIGHT_BITS = 4  # Learned widths start here.
FIRST_INPUT_BITS = 6


class LiveLayer:
    def __init__(self, model: nn.Module, site: Site, weight_bits: int | None, input_bits: int | None) -> None:
        """Make the layer round what it reads and its weights. A width of None is learned."""
        self.model, self.site = model, site
        layer: Any = model.get_submodule(site.layer)
        self.layer = layer
        self.device: torch.device = layer.weight.device
        self.weight_bits, self.input_bits = weight_bits, input_bits
        self.observed: list[Tensor] | None = None  # It collects the inputs in a pass that sets the scales.
        self.has_stale_weight_scales = False  # They follow the inputs' scales, which have changed.
        self._last_scaled: tuple[Tensor, FixedType] | None = None  # Most such passes see the same inputs.
        self.weight_error = torch.zeros_like(self.layer.weight)  # The latest rounding made this error.
        # If these are set, the backward pass adds the gradients for each channel's range and step to them.
        self.input_grads: tuple[Tensor, ...] | None = None
        self._inputs: FixedType | None = None
        self._weights: FixedType | Tensor | None = None
        transform_weight(self.layer, self._rounded_weight)
        if site.has_own_forward:
            intercept_products(layer, partial(with_input, self._rounded_input))
        else:
            transform_input(model.get_submodule(site.reader), self._rounded_input)

    @property
    def is_learned(self) -> bool:
        return self.weight_bits is None or self.input_bits is None

    @property
    def is_all_learned(self) -> bool:
        return self.weight_bits is None and self.input_bits is None

    @property
    def quantized(self) -> Quantized:
        if self._inputs is None or self._weights is None:
            raise RuntimeError("the layer's product was not reached")
        return Quantized(self.site, self._inputs, self._weights)

    def set_inputs(self, grid: FixedType) -> None:
        self._inputs = grid
        parts = grid.step, grid.low, grid.high
        self.step, self.low, self.high = (over_channels(self.layer, part) for part in parts)

    def set_weights(self, weights: FixedType | Tensor) -> None:
        self._weights = weights
        if isinstance(weights, FixedType) and weights.integer_bits.ndim:
            self.round_weights = weights.rounded_weights
        elif isinstance(weights, FixedType):
            step, high = float(weights.step), float(weights.high)
            self.round_weights = lambda values: values.clamp(-high, high).div_(step).round_().mul_(step)
        else:
            self.round_weights = Significant(weights)

    def take_up(self, earlier: Quantized) -> None:
        """Adopt those of another trial's grids that still fit this layer."""
        inputs, weights = earlier.inputs, earlier.weights
        channels = (input_channels(self.layer),)
        if self.input_bits is None:
            inputs_fit = inputs.bits.shape == channels
        else:
            is_as_wide = not inputs.bits.ndim and bool(inputs.bits == self.input_bits)
            inputs_fit = is_as_wide and inputs.integer_bits.shape in ((), channels)
        if inputs_fit:
            self.set_inputs(inputs)
        if isinstance(weights, FixedType):
            fits = weights.integer_bits.shape in ((), by_input(self.layer, torch.empty(channels)).shape)
            if self.weight_bits is not None and weights.bits == self.weight_bits and fits:
                self.set_weights(weights)
        elif self.weight_bits is None and weights.shape == self.layer.weight.shape:
            self.set_weights(weights)

    def find_weight_scale(self) -> None:
        self.has_stale_weight_scales = False
        if self.weight_bits is not None:
            weight = folded_weight(self.model, self.site)
            present = self._weights if isinstance(self._weights, FixedType) else None
            inputs = self._inputs if self.site.has_input_scales else None
            self.set_weights(scales.weight_grid(self.layer, weight, self.weight_bits, present, inputs))
        elif self._weights is None:
            self.set_weights(torch.full_like(self.layer.weight, FIRST_WEIGHT_BITS))

    def _observe(self, values: Tensor, observed: list[Tensor]) -> None:
        """Set the inputs' scale from all calls of this pass, since a model may call a layer repeatedly."""
        if self.input_bits is None and self._inputs is not None and not observed:
            return  # This pass only starts the learned ranges.
        observed.append(values.detach().clone())
        if len(observed) > 1:
            rows = torch.cat([by_channel(self.layer, one) for one in observed])
            values = rows.view(*rows.shape, *[1] * (self.layer.weight.ndim - 2))  # Each is a one-cell image.
        before, grid = self._inputs, self._grid_for(values)
        if self.site.has_input_scales and self.weight_bits is not None:
            ranges = (grid.integer_bits, grid.integer_bits.max() if before is None else before.integer_bits)
            is_by_input = any(integer_bits.ndim for integer_bits in ranges)
            self.has_stale_weight_scales |= is_by_input and not torch.equal(*ranges)
        self.set_inputs(grid)

    def _grid_for(self, values: Tensor) -> FixedType:
        bits = self.input_bits or FIRST_INPUT_BITS
        if not (self.site.has_input_scales and values.numel()):
            if self.input_bits is None:
                return scales.learned_hidden_grid(self.layer, values, bits)
            return scales.hidden_grid(values, bits, self._inputs)
        if self._last_scaled is None or not torch.equal(self._last_scaled[0], values):
            real = scales.real_values(by_channel(self.layer, values), bits, is_masked=self.site.masks_padding)
            find = scales.learned_input_grid if self.input_bits is None else scales.input_grid
            self._last_scaled = values.detach().clone(), find(real, bits)
        return self._last_scaled[1]

    def _rounded_weight(self, weight: Tensor) -> Tensor:
        plain = weight.detach()
        if (factor := folding_factor(self.model, self.site, torch.float32)) is None:
            self.weight_error = self.round_weights(plain).sub_(plain)
        else:
            folded = plain * factor
            self.weight_error = self.round_weights(folded).sub_(folded).div_(factor).nan_to_num_(0, 0, 0)
        return weight + self.weight_error

    def _rounded_input(self, values: Tensor) -> Tensor:
        if self.observed is not None:
            self._observe(values, self.observed)
        if self.step.ndim:
            # The step stands in for the widths, so that even the first layer's backward pass comes here.
            step = self.step if self.input_grads is None else self.step.detach().requires_grad_()
            return _RoundChannels.apply(values, step, self)
        size, high = float(self.step), float(self.high)
        # The backward pass of hardtanh reads only its input. A value on a bound would get no gradient, so
        # each bound lies half a step out.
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
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        """One more integer bit doubles what is clipped, and one more fractional bit halves the error."""
        (is_inside, kept, rounded), live, grad = context.saved_tensors, context.live, grads[0]
        passed = grad * is_inside
        if live.input_grads is not None:
            by_range, by_precision = live.input_grads
            by_range.add_(by_channel(live.layer, (grad - passed).mul_(kept)).sum(0))
            by_precision.add_(by_channel(live.layer, (kept - rounded).mul_(grad)).sum(0))
        return passed, None, None
