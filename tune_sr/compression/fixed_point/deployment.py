"""The quantised model as it is validated, handed out and exported.

Its weights and biases lie on their grids, and its normalisations are folded in. Hooks round what each layer
reads. Every sum is then a whole number of one small step, which floats add exactly in any order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.fixed_point.grids import SHORT_SUM_BITS
from tune_sr.compression.fixed_point.products import Product, intercept_products
from tune_sr.compression.fixed_point.quantized import Quantized, folded_bias
from tune_sr.compression.fixed_point.sites import Summands, by_input, over_channels, sum_by_output
from tune_sr.compression.layers import CompressionAware, untransformed_copy
from tune_sr.errors import InputError
from tune_sr.graph.types import FLOAT64_BITS, FixedType, last_bits, quantize
from tune_sr.support.nested import map_tensors

_BIAS_BITS = 12  # A bias keeps this many bits below its layer's largest sum. Training does not round it.
_NO_EPSILON = 1e-30  # torch wants a normalisation's epsilon above zero.


class RoundInput:
    """A forward pre-hook that rounds what a layer reads."""

    def __init__(self, grid: FixedType, layer: nn.Module) -> None:
        parts = grid.step, grid.low, grid.high
        self.step, self.low, self.high = (over_channels(layer, part) for part in parts)

    def __call__(self, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (self.rounded(inputs[0]), *inputs[1:])

    def rounded(self, values: Tensor) -> Tensor:
        bounds = [self.step, self.low, self.high]
        if values.dtype != torch.float32 or not values.is_cpu:  # An exporter would record each cast.
            bounds = [part.to(values.device, values.dtype) for part in bounds]
        rounded = quantize(values, *bounds)
        return rounded if rounded.dtype == torch.float32 else rounded.float()


@dataclass(frozen=True)
class _LongSum:
    """The hooks of a layer that computes in float64. It returns the first bits of each sum, as a float32."""

    step: float
    bound: float

    def before(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (inputs[0].double(), *inputs[1:])

    def after(self, layer: nn.Module, inputs: object, sums: Tensor) -> Tensor:
        return quantize(sums, *map(sums.new_tensor, (self.step, -self.bound, self.bound - self.step))).float()


@dataclass(frozen=True)
class _ExactProduct:
    """The rounding and the exact sum of a product inside a layer that has its own forward."""

    layer: Any
    rounding: RoundInput
    long_sum: _LongSum | None
    holds_fold: bool  # Then the bias may be new, and the forward may not pass it.

    def __call__(self, product: Product) -> Tensor:
        bias = self.layer.bias if self.holds_fold else product.bias
        values = self.rounding.rounded(product.input)
        if self.long_sum is None:
            return replace(product, input=values, bias=bias).compute()
        long_bias = None if bias is None else bias.double()
        in_double = replace(product, input=values.double(), weight=product.weight.double(), bias=long_bias)
        sums = in_double.compute()
        is_bounded = product.weight is self.layer.weight and (bias is None or bias is self.layer.bias)
        return self.long_sum.after(self.layer, (), sums) if is_bounded else sums.float()


@torch.no_grad()
def deploy(trained: nn.Module, layers: Sequence[Quantized], *, double_inputs: bool) -> nn.Module:
    """Return a copy in fixed point. Raises InputError if a sum would be too long to be exact."""
    model = untransformed_copy(trained).eval()
    for quantized in layers:
        _put_on_grids(model, quantized)
    if double_inputs:
        prepare_in_double(model)
    return model


def _put_on_grids(model: nn.Module, quantized: Quantized) -> None:
    site, grid = quantized.site, quantized.inputs
    layer: Any = model.get_submodule(site.layer)
    if isinstance(layer, Summands):
        layer.register_forward_pre_hook(RoundInput(grid, layer))
        return
    weight = quantized.rounded_weight(model)
    bias = folded_bias(model, site, weight)
    largest = sum_by_output(layer, weight.abs().double() * by_input(layer, -grid.low)) + bias.abs()
    integer_bits = math.frexp(float(largest.max()) * (1 + 2.0**-8))[1]  # There is room to round the bias up.
    lasts = (last_bits(weight) + by_input(layer, grid.last_bit))[weight != 0]
    last = int(min([integer_bits - _BIAS_BITS, *lasts.unique().tolist()])) if largest.isfinite().all() else 0
    if integer_bits - last > FLOAT64_BITS:
        raise too_long(site.layer, integer_bits - last)
    bias = (bias * 2.0**-last).round() * 2.0**last + 0.0
    # A GPU may take short cuts in float32, such as Winograd's.
    is_short = integer_bits - last <= SHORT_SUM_BITS and weight.is_cpu
    step = 2.0 ** max(last, integer_bits - SHORT_SUM_BITS)
    long_sum = None if is_short else _LongSum(step, 2.0**integer_bits)
    kind = torch.float32 if is_short or site.has_own_forward else torch.float64
    layer.weight = nn.Parameter(weight.to(kind))
    for name in (site.norm_before, site.norm_after):
        if name is not None:
            norm: Any = model.get_submodule(name)
            norm.reset_parameters()
            norm.eps = _NO_EPSILON
    if layer.bias is None and site.norm_after is not None and integer_bits - last <= SHORT_SUM_BITS:
        norm = model.get_submodule(site.norm_after)
        norm.running_mean.copy_(-bias)  # The state dict then keeps its keys.
    elif layer.bias is not None or bias.any():
        layer.bias = nn.Parameter(bias.to(kind))
    rounding = RoundInput(grid, layer)
    if site.has_own_forward:
        intercept_products(layer, _ExactProduct(layer, rounding, long_sum, site.norm_after is not None))
        return
    model.get_submodule(site.reader).register_forward_pre_hook(rounding)
    if long_sum:
        layer.register_forward_pre_hook(long_sum.before)
        layer.register_forward_hook(long_sum.after, prepend=True)


def too_long(layer: str, bits: int) -> InputError:
    return InputError(
        f"quantization: the sums of {layer} take up to {bits} bits, and the arithmetic holds {FLOAT64_BITS} "
        "exactly. Give its weights or its inputs fewer bits."
    )


def prepare_in_double(model: nn.Module) -> None:
    """Prepare the inputs in float64. In float32, a library's last digit would now and then cross a step."""
    if isinstance(model, CompressionAware):
        model.prepare_inputs_in_double()
        return
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.register_forward_pre_hook(_follow_input)
    model.register_forward_pre_hook(_to_float64, with_kwargs=True)
    model.register_forward_hook(_to_float32)


def _follow_input(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Give a batch normalisation the type of its input, since torch's takes no mixed types."""
    if inputs[0].dtype == torch.float64 and norm.get_buffer("running_var") is not None:
        norm.double()


def _to_float64(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors((args, kwargs), lambda part: part.double() if part.is_floating_point() else part)


def _to_float32(model: nn.Module, inputs: object, output: Any) -> Any:
    return map_tensors(output, lambda part: part.float() if part.is_floating_point() else part)
