"""One layer in training: it computes with rounded values, and its gradients pass straight through."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.fixed_point import scales
from tune_sr.compression.fixed_point.grids import Grid, Significant
from tune_sr.compression.fixed_point.products import intercept_products, with_input
from tune_sr.compression.fixed_point.quantized import Quantized, folded_weight, folding_factor
from tune_sr.compression.fixed_point.sites import Site, by_channel, by_input, input_channels, over_channels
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
        self.observed: list[Tensor] | None = None  # what it has read in a pass that sets the scales
        self.has_stale_weight_scales = False  # they follow the inputs' own scales, which have changed
        self._last_scaled: tuple[Tensor, Grid] | None = None  # inputs are mostly the same in each such pass
        self.weight_error = torch.zeros_like(self.layer.weight)  # that the latest rounding made
        # Where the backward pass adds the loss's slopes by each channel's range and step, if they are wanted.
        self.input_slopes: tuple[Tensor, ...] | None = None
        self._inputs: Grid | None = None
        self._weights: Grid | Tensor | None = None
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

    def set_inputs(self, grid: Grid) -> None:
        self._inputs = grid
        self.step, self.low, self.high = (
            over_channels(self.layer, x) for x in (grid.step, grid.low, grid.high)
        )

    def set_weights(self, weights: Grid | Tensor) -> None:
        self._weights = weights
        if isinstance(weights, Grid) and weights.top.ndim:
            self.round_weights = weights.rounded_weights
        elif isinstance(weights, Grid):
            step, high = float(weights.step), float(weights.high)
            self.round_weights = lambda values: values.clamp(-high, high).div_(step).round_().mul_(step)
        else:
            self.round_weights = Significant(weights)

    def take_up(self, earlier: Quantized) -> None:
        """Whatever of another trial's grids still fits."""
        inputs, weights = earlier.inputs, earlier.weights
        channels = (input_channels(self.layer),)
        if self.input_bits is None:
            if inputs.bits.shape == channels:
                self.set_inputs(inputs)
        elif not inputs.bits.ndim and inputs.bits == self.input_bits and inputs.top.shape in ((), channels):
            self.set_inputs(inputs)
        if isinstance(weights, Grid):
            fits = weights.top.shape in ((), by_input(self.layer, torch.empty(channels)).shape)
            if self.weight_bits is not None and weights.bits == self.weight_bits and fits:
                self.set_weights(weights)
        elif self.weight_bits is None and weights.shape == self.layer.weight.shape:
            self.set_weights(weights)

    def find_weight_scale(self) -> None:
        self.has_stale_weight_scales = False
        if self.weight_bits is not None:
            weight = folded_weight(self.model, self.site)
            present = self._weights if isinstance(self._weights, Grid) else None
            inputs = self._inputs if self.site.has_input_scales else None
            self.set_weights(scales.weight_grid(self.layer, weight, self.weight_bits, present, inputs))
        elif self._weights is None:
            self.set_weights(torch.full_like(self.layer.weight, FIRST_WEIGHT_BITS))

    def _observe(self, values: Tensor, observed: list[Tensor]) -> None:
        """Set the inputs' scale from all calls of this pass, since a model may call a layer repeatedly."""
        if self.input_bits is None and self._inputs is not None and not observed:
            return  # learned ranges are only started here
        observed.append(values.detach().clone())
        if len(observed) > 1:
            rows = torch.cat([by_channel(self.layer, one) for one in observed])
            values = rows.view(*rows.shape, *[1] * (self.layer.weight.ndim - 2))  # as images of one cell
        before, grid = self._inputs, self._grid_for(values)
        if self.site.has_input_scales and self.weight_bits is not None:
            tops = (grid.top, grid.top.max() if before is None else before.top)
            self.has_stale_weight_scales |= any(top.ndim for top in tops) and not torch.equal(*tops)
        self.set_inputs(grid)

    def _grid_for(self, values: Tensor) -> Grid:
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
            by_range.add_(by_channel(live.layer, (slope - passed).mul_(kept)).sum(0))
            by_precision.add_(by_channel(live.layer, (kept - rounded).mul_(slope)).sum(0))
        return passed, None, None
