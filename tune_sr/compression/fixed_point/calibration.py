"""Run a model on a sample of training events, to find the scales of its layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from tune_sr.compression.fixed_point.live import LiveLayer
from tune_sr.compression.fixed_point.padding import possible_padding
from tune_sr.compression.fixed_point.products import intercepting_products, with_input
from tune_sr.compression.fixed_point.sites import NORMS, Site
from tune_sr.compression.layers import CompressionAware
from tune_sr.compression.parts import train_mode
from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import Images
from tune_sr.support.generators import seeded
from tune_sr.support.nested import map_tensors, tensors_in


@contextmanager
def observing(model: nn.Module, *, batch_statistics: bool = False) -> Iterator[None]:
    """Switch off dropout, and leave the running statistics alone, which early in training lag far behind."""
    modes = {module: module.training for module in model.modules()}
    train_mode(model)  # This shows which normalisations are frozen.
    norms = [one for one in modes if isinstance(one, NORMS) and one.training and one.track_running_stats]
    model.eval()
    for norm in norms if batch_statistics else []:
        norm.training, norm.track_running_stats = True, False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True
        for module, was_training in modes.items():
            module.training = was_training


@torch.no_grad()
def find_scales(model: nn.Module, layers: Sequence[LiveLayer], events: Images, *, is_training: bool) -> None:
    """Find the scales layer by layer within a pass, so that each layer sees the rounding before it."""
    for _ in range(2):
        for layer in layers:
            layer.find_weight_scale()
            layer.observed = []
        with observing(model, batch_statistics=is_training):
            _run_for_scales(model, events)
        for layer in layers:
            layer.observed = None
        if not any(layer.has_stale_weight_scales for layer in layers):
            return


@torch.no_grad()
def _run_for_scales(model: nn.Module, events: Images) -> None:
    events = map_tensors(events, torch.clone)  # The model may change its inputs in place.
    if isinstance(model, CompressionAware):
        model.run_for_scales(events)
    else:
        call(model, events)


@torch.no_grad()
def outputs_of(model: nn.Module, events: Images) -> Tensor:
    """Return all that the model returns as (events, outputs), with the same random numbers each time."""
    count = len(next(tensors_in(events)))
    with seeded(0):
        returned = list(tensors_in(call(model, map_tensors(events, torch.clone))))
    by_event = [part.reshape(count, -1).double() for part in returned if part.shape[:1] == (count,)]
    return torch.cat(by_event or [returned[0].reshape(1, -1).double()], dim=1)


@contextmanager
def changed_reads(
    model: nn.Module, sites: Sequence[Site], change: Callable[[Site, Tensor], Tensor]
) -> Iterator[None]:
    """Make these layers multiply `change(site, values)` in place of the values, within a block."""
    with ExitStack() as stack:
        for site in sites:
            compute = partial(with_input, partial(change, site))
            stack.enter_context(intercepting_products(model.get_submodule(site.layer), compute))
        yield


def with_masking_noted(model: nn.Module, sites: Sequence[Site], events: Images) -> list[Site]:
    """Note for each layer that reads padding whether the model's outputs ignore the padding's value."""
    padded: set[Site] = set()

    def halved(site: Site, values: Tensor, *, is_padding: bool = True) -> Tensor:
        padding = possible_padding(model.get_submodule(site.layer), values)
        if padding.any():
            padded.add(site)
        return (values / 2).where(padding == is_padding, values)

    def matters(site: Site, *, is_padding: bool) -> bool:
        with changed_reads(model, [site], partial(halved, is_padding=is_padding)):
            changed = outputs_of(model, events)
        return not torch.allclose(changed, outputs_of(model, events), rtol=1e-5, atol=0, equal_nan=True)

    with changed_reads(model, [site for site in sites if site.has_input_scales], halved), seeded(0):
        _run_for_scales(model, events)
    # If the real values do not matter either, as with weights that start at zero, nothing is known.
    masking = {one for one in padded if not matters(one, is_padding=True) and matters(one, is_padding=False)}
    return [replace(site, masks_padding=site in masking) for site in sites]
