"""Prove that a model on a very fine grid computes what it computes in float.

Folding and rounding rest on what one forward pass showed of the model. This catches a layer that does
something else, whatever that is.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.fixed_point.calibration import changed_reads, find_scales, observing, outputs_of
from tune_sr.compression.fixed_point.deployment import deploy, prepare_in_double
from tune_sr.compression.fixed_point.live import LiveLayer
from tune_sr.compression.fixed_point.padding import possible_padding
from tune_sr.compression.fixed_point.quantized import Quantized
from tune_sr.compression.fixed_point.sites import NORMS, Site, named, over_channels, terms_in_bits
from tune_sr.compression.layers import CompressionAware, untransformed_copy
from tune_sr.data.loading.events import Images, flatten
from tune_sr.errors import InputError, listing
from tune_sr.graph.types import FLOAT64_BITS
from tune_sr.support.generators import seeded
from tune_sr.support.nested import map_tensors

EVENTS = 64  # A proof needs at most this many.
_FINE_BITS = 20
_SPARE_BITS = 4  # A sum keeps this many for the bias.
_TOLERANCE = 5e-3  # It is a share of how far the outputs vary between events.
_NOISE = 2e-4  # It is a share of the largest output.
_ODD_EVENTS = 1 / 8  # This share may differ, since a step function or a draw magnifies a last digit.
_ODD_IN_DOUBLE = 1 / 200


def prove(model: nn.Module, sites: Sequence[Site], events: Images) -> None:
    """Raise InputError, naming the layer, unless a fine grid keeps the function of this float model."""
    events = map_tensors(events, lambda part: part[:EVENTS])
    with observing(model), seeded(0):
        fault = _fault(model, sites, events)
        # One huge value can take up even a fine grid, which is no fault of a layer.
        if fault is None or _fault(model, sites, _smaller_half(events)) is None:
            return
        guilty = [site for site in sites if _fault(model, [site], events)] or sites
    norms = [name for site in guilty for name in (site.norm_before, site.norm_after) if name]
    folded = f", with {listing(norms, 3)} folded in," if norms else ""
    raise InputError(
        f"quantization: {listing((named(site.layer) for site in guilty), 3)}{folded} cannot be quantised. "
        f"Even on a very fine grid, {fault}. Use a plain Linear or convolution layer there, and move what "
        "its forward or its hooks do into the forward of the model."
    )


def _smaller_half(events: Images) -> Images:
    sizes = flatten(events).double().abs().amax(1)
    chosen = sizes.argsort(stable=True)[: max(2, len(sizes) // 2)]
    return map_tensors(events, lambda part: part[chosen])


def _fault(model: nn.Module, sites: Sequence[Site], events: Images) -> str | None:
    """Say what goes wrong, in training or in deployment, if these layers are put on a fine grid."""
    try:
        trained = untransformed_copy(model)
        layers = [LiveLayer(trained, site, *[_fine_bits(model, site)] * 2) for site in sites]
        find_scales(trained, layers, events, is_training=False)
        quantized = {layer.site: layer.quantized for layer in layers}
        deployed = deploy(trained, list(quantized.values()), double_inputs=False)
        # The events change their order, so that nothing which a copy has cached can pass for right.
        events = map_tensors(events, lambda part: part.roll(1, 0))
        found = [outputs_of(one, events) for one in (trained, deployed)]
    except InputError:
        raise
    except Exception as error:  # The model's code may raise anything about types and shapes.
        return f"the model raises {error!r:.200}"

    def with_padding_saturated(site: Site, values: Tensor) -> Tensor:
        layer, grid = model.get_submodule(site.layer), quantized[site].inputs
        saturated = values.clamp(over_channels(layer, grid.low), over_channels(layer, grid.high))
        return saturated.where(possible_padding(layer, values), values)

    with changed_reads(model, [site for site in sites if site.norm_before is None], with_padding_saturated):
        wanted = outputs_of(model, events)
    gap = max(_disagreement(wanted, one) for one in found)
    return f"the outputs differ from the float model's by {gap:.2%} of the largest" if gap else None


def _fine_bits(model: nn.Module, site: Site) -> int:
    return min(_FINE_BITS, (FLOAT64_BITS - _SPARE_BITS - terms_in_bits(model.get_submodule(site.layer))) // 2)


def _disagreement(wanted: Tensor, found: Tensor, odd_events: float = _ODD_EVENTS) -> float:
    """Return the largest difference as a share of the largest output, or 0 if the outputs agree."""
    if found.shape != wanted.shape:
        return 1.0
    is_defined = wanted.isfinite()
    if not is_defined.any():
        return 0.0
    defined = wanted.where(is_defined, torch.nan)
    largest = wanted[is_defined].abs().max().clamp(min=1e-30)
    spread = (defined - defined.nanmedian(0).values)[is_defined].abs().max()
    gaps = (found - wanted).abs().nan_to_num(float(largest)).where(is_defined, 0).amax(1)
    is_wrong = gaps > _TOLERANCE * spread + _NOISE * largest
    return float(gaps.max() / largest) if is_wrong.sum() > odd_events * len(gaps) else 0.0


def takes_double_inputs(trained: nn.Module, layers: Sequence[Quantized], events: Images) -> bool:
    """Return whether the model can prepare its inputs in float64, and still computes the same.

    A user's model may have an operation that mixes no types, or test for padding with `x == -999.9`.
    """
    try:
        outputs_of(deploy(trained, layers, double_inputs=True), events)
        if isinstance(trained, CompressionAware):
            return True
        plain = untransformed_copy(trained).eval()
        wanted = outputs_of(plain, events)
        prepare_in_double(plain)
        for layer in layers:
            if not layer.site.has_own_forward:
                plain.get_submodule(layer.site.reader).register_forward_pre_hook(_in_float32)
        own = [layer.site for layer in layers if layer.site.has_own_forward]
        with changed_reads(plain, own, lambda _, values: values.float()):
            return not _disagreement(wanted, outputs_of(plain, events), _ODD_IN_DOUBLE)
    except RuntimeError:
        return False


def _in_float32(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].float(), *inputs[1:])


@torch.no_grad()
def make_realistic(model: nn.Module, events: Images) -> None:
    """Move a fresh model's values as training would, so that no zero and no identity hides a fault."""
    norms = [one for one in model.eval().modules() if isinstance(one, NORMS) and one.running_var is not None]
    with seeded(0):
        for values in model.parameters():
            if values.is_floating_point() and values.numel():
                if not values.any():
                    signs = torch.randn_like(values).sign() if values.numel() > 1 else 1
                    values.add_(signs * 0.5 * (values[0].numel() if values.ndim else 1) ** -0.5)
                values.mul_(0.5 + torch.rand_like(values))
        with ExitStack() as stack:
            for norm in norms:
                stack.enter_context(norm.register_forward_pre_hook(_take_statistics))
            outputs_of(model, events)


def _take_statistics(norm: Any, inputs: tuple[Tensor, ...]) -> None:
    if inputs and inputs[0].ndim > 1 and inputs[0].shape[1] == len(norm.running_var):
        values = inputs[0].transpose(0, 1).flatten(1)
        variance = values.var(1, correction=0).nan_to_num(1, 1)
        norm.running_mean.copy_(values.mean(1).nan_to_num(0, 0, 0))
        norm.running_var.copy_(variance + 0.1 * variance.median() + 1e-3)  # No dead unit is magnified.
