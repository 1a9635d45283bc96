"""One layer's grids, and the weights and the bias that they give."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.fixed_point.grids import Significant, integer_bits_for, significant_bits
from tune_sr.compression.fixed_point.sites import Site, by_input, by_output, sum_by_output
from tune_sr.graph.passes.normalisation import scale_and_shift
from tune_sr.graph.types import FixedType

# With learned widths, no product has a bit below this fraction of the layer's largest. Sums then stay short.
_FINEST_PRODUCT = 2.0**-17
# That would erase the weights of an input whose range is so many octaves below another's. They keep
# some bits, as far as the sums stay exact in float64.
_FAR_SMALLER = 8
_BITS_KEPT = 8
_MOST_FURTHER_BITS = 22


@dataclass
class Quantized:
    site: Site
    inputs: FixedType
    weights: FixedType | Tensor  # A tensor holds each weight's own number of significant bits.

    def stored(self) -> dict[str, Any]:
        """Return the fields as tensors and plain values, for a checkpoint."""
        weights = _stored(self.weights) if isinstance(self.weights, FixedType) else self.weights.cpu().clone()
        return {"site": asdict(self.site), "inputs": _stored(self.inputs), "weights": weights}

    @classmethod
    def restored(cls, stored: dict[str, Any], device: torch.device) -> "Quantized":
        weights = stored["weights"]
        weights = weights.to(device) if isinstance(weights, Tensor) else _restored(weights, device)
        return cls(Site(**stored["site"]), _restored(stored["inputs"], device), weights)

    def rounded_weight(self, model: nn.Module) -> Tensor:
        """Return the weight on its grid, with the normalisations folded in."""
        layer = model.get_submodule(self.site.layer)
        weight = folded_weight(model, self.site) * by_input(layer, self.inputs.bits > 0)
        if isinstance(self.weights, FixedType):
            return self.weights.rounded_weights(weight) + 0.0  # Adding zero turns −0.0 into 0.0.
        weight = Significant(self.weights)(weight)
        largest = (weight.abs() * by_input(layer, -self.inputs.low)).max().clamp(min=1e-20)
        finest = torch.exp2(largest.log2().ceil()) * _FINEST_PRODUCT / by_input(layer, self.inputs.step)
        if self.site.has_input_scales:
            finest = self._finer_for_small_inputs(layer, weight, finest)
        return (weight / finest).round() * finest + 0.0

    def _finer_for_small_inputs(self, layer: nn.Module, weight: Tensor, finest: Tensor) -> Tensor:
        ranges = -self.inputs.low
        is_small = by_input(layer, ranges * 2**_FAR_SMALLER <= ranges.max())
        needed = torch.exp2(integer_bits_for(weight) - _BITS_KEPT)
        return needed.clamp(finest * 2.0**-_MOST_FURTHER_BITS, finest).where(is_small, finest)

    def weight_bits(self, rounded: Tensor) -> Tensor:
        if isinstance(self.weights, FixedType):
            return (rounded != 0) * self.weights.bits
        return significant_bits(rounded)

    def bops(self, model: nn.Module) -> float:
        """Return one event's sum of weight bits times input bits, over the products with a nonzero weight."""
        layer = model.get_submodule(self.site.layer)
        products = self.weight_bits(self.rounded_weight(model)) * by_input(layer, self.inputs.bits)
        return float(products.double().sum()) * self.site.positions


def _stored(grid: FixedType) -> list[Tensor]:
    return [grid.bits.cpu().clone(), grid.integer_bits.cpu().clone()]


def _restored(stored: list[Tensor], device: torch.device) -> FixedType:
    return FixedType(stored[0].to(device), stored[1].to(device))


def _affine(norm: Any, kind: torch.dtype) -> tuple[Tensor, Tensor]:
    return scale_and_shift(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps, kind)


def folding_factor(model: nn.Module, site: Site, kind: torch.dtype) -> Tensor | None:
    """Return what the normalisations multiply each weight by, or None if none folds into the layer."""
    factor = None
    for name, spread in ((site.norm_before, by_input), (site.norm_after, by_output)):
        if name is not None:
            scale = spread(model.get_submodule(site.layer), _affine(model.get_submodule(name), kind)[0])
            factor = scale if factor is None else factor * scale
    return factor


def folded_weight(model: nn.Module, site: Site) -> Tensor:
    """Return the weight with the normalisations folded in. In float64, every machine gets the same."""
    layer: Any = model.get_submodule(site.layer)
    weight, factor = layer.weight.detach(), folding_factor(model, site, torch.float64)
    return weight if factor is None else (weight * factor).float()


def folded_bias(model: nn.Module, site: Site, rounded: Tensor) -> Tensor:
    """Return the bias in float64, with the normalisations folded in. `rounded` is the weight on its grid."""
    layer: Any = model.get_submodule(site.layer)
    weight, bias = layer.weight.detach().double(), torch.zeros_like(sum_by_output(layer, rounded)).double()
    if layer.bias is not None:
        bias = bias + layer.bias.detach()
    if site.norm_before is not None:  # In training, its shift meets the rounded weights.
        factor = folding_factor(model, site, torch.float64)
        assert factor is not None
        shift = by_input(layer, _affine(model.get_submodule(site.norm_before), torch.float64)[1])
        bias = bias + sum_by_output(layer, (rounded / factor).where(factor != 0, weight) * shift)
    if site.norm_after is not None:
        scale, shift = _affine(model.get_submodule(site.norm_after), torch.float64)
        bias = bias * scale + shift
    return bias
