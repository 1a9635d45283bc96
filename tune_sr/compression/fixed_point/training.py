"""Train through the rounding, and find each layer's scales on the way."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from tune_sr.compression.fixed_point import deployment
from tune_sr.compression.fixed_point.calibration import find_scales, observing, with_masking_noted
from tune_sr.compression.fixed_point.discovery import find_sites
from tune_sr.compression.fixed_point.freezing import SETTLED_FROM, Freezer
from tune_sr.compression.fixed_point.learning import Learner
from tune_sr.compression.fixed_point.live import LiveLayer
from tune_sr.compression.fixed_point.proof import prove, takes_double_inputs
from tune_sr.compression.fixed_point.quantized import Quantized
from tune_sr.compression.fixed_point.sites import Site, terms_in_bits
from tune_sr.compression.fixed_point.summands import find_summands
from tune_sr.compression.fixed_point.widths import GatePrices
from tune_sr.compression.layers import CompressionAware
from tune_sr.compression.method import Loop, Method, Progress
from tune_sr.compression.state import CompressedModel, Grids
from tune_sr.compression.weights import matches
from tune_sr.graph.types import FLOAT64_BITS
from tune_sr.spec.quantization import LEARNED, Widths

_SCALINGS = 24

BudgetUsed = Callable[[nn.Module], float]  # the share of a budget that a deployed model takes, or NaN


def widths_at(widths: Widths, site: Site) -> tuple[int | None, int | None]:
    """Return the bits of a layer's weights and of its inputs, without the sign. None is a learned width."""
    weights = widths.weights or widths.bits
    inputs = (widths.inputs if site.is_first else None) or widths.activations or widths.bits
    for pattern, own in widths.layers.items():
        if matches(f"{site.layer}.weight".lstrip("."), pattern):
            weights, inputs = own.weights or own.bits or weights, own.activations or own.bits or inputs
    weight_bits, input_bits = (None if width == LEARNED else int(width) - 1 for width in (weights, inputs))
    return weight_bits, input_bits


def refuse_long_sums(model: nn.Module, site: Site, widths: Widths) -> None:
    """Raise InputError unless the layer's sums will be exact, whatever values its weights take."""
    bits = sum(width or 0 for width in widths_at(widths, site))
    bits += terms_in_bits(model.get_submodule(site.layer))
    if bits > FLOAT64_BITS:
        raise deployment.too_long(site.layer, bits)


class FixedPoint(Method):
    """Quantisation-aware training. Learned widths come down to the limit `bops`, or to a generous one.

    With `prices`, the bits that go first are those that cost the most look-up tables. With
    `budget_used`, the limit is only a first guess, which is corrected until the model just fits that budget.
    """

    name = "fixed_point"

    def __init__(
        self,
        compressed: CompressedModel,
        loop: Loop,
        *,
        widths: Widths,
        bops: float | None,
        prices: GatePrices | None = None,
        budget_used: BudgetUsed | None = None,
    ) -> None:
        super().__init__(compressed, loop)
        model = compressed.model
        self._sample = loop.sample()
        sites = self._sites()
        for site in sites:
            refuse_long_sums(model, site, widths)
        with observing(model):
            summed = find_summands(model, self._sample)
        self.layers = [LiveLayer(model, site, *widths_at(widths, site)) for site in sites]
        # The last layer stays the last. The weights of a sum have one bit.
        self.layers[-1:-1] = [LiveLayer(model, site, 1, widths_at(widths, site)[1]) for site in summed]
        self._take_up(compressed.grids)
        self.find_scales()
        is_learned = any(layer.is_learned for layer in self.layers)
        measure = budget_used and partial(self._budget_used, budget_used)
        self.learner = (
            Learner(self.layers, loop, bops, prices=prices, budget_used=measure) if is_learned else None
        )
        self.freezer = Freezer(self.layers, loop.workers)
        self._given = compressed.grids
        self._double_inputs = takes_double_inputs(model, self._quantized, self._sample)
        self.end()

    def _sites(self) -> list[Site]:
        """Find the layers. Those that were quantised before go on scaling their inputs as they did."""
        model, grids = self.compressed.model, self.compressed.grids
        with observing(model):
            sites = find_sites(model, self._sample)
            if grids is None:
                sites = with_masking_noted(model, sites, self._sample)
                if not isinstance(model, CompressionAware):  # `check` has not seen these weights.
                    prove(model, sites, self._sample)
                return sites
        earlier = {one["site"]["layer"]: Site(**one["site"]) for one in grids["layers"]}
        return [
            replace(site, has_input_scales=old.has_input_scales, masks_padding=old.masks_padding)
            for site in sites
            for old in [earlier.get(site.layer, site)]
        ]

    @property
    def _quantized(self) -> list[Quantized]:
        return [layer.quantized for layer in self.layers]

    def _budget_used(self, measure: BudgetUsed) -> float:
        deployed = deployment.deploy(
            self.compressed.model, self._quantized, double_inputs=self._double_inputs
        )
        return measure(deployed.cpu())

    def _take_up(self, grids: Grids | None) -> None:
        stored = {one["site"]["layer"]: one for one in grids["layers"]} if grids else {}
        for layer in self.layers:
            if layer.site.layer in stored:
                layer.take_up(Quantized.restored(stored[layer.site.layer], layer.device))

    def find_scales(self) -> None:
        find_scales(self.compressed.model, self.layers, self._sample, is_training=self.loop.steps > 0)
        # All workers take the first one's scales, since their running statistics differ.
        self._take_up(self.loop.workers.first(self._stored(double_inputs=False)))

    def are_scales_due(self, progress: Progress) -> bool:
        is_due = _scaling(progress.start) != _scaling(progress.end)
        return is_due and not all(layer.is_all_learned for layer in self.layers)

    def before_step(self, progress: Progress) -> None:
        self._progress = progress
        if self.are_scales_due(progress):
            self.find_scales()
        self.freezer.before_step(progress)

    def after_step(self) -> None:
        if self.learner:
            self.learner.after_step(self._progress)
        self.freezer.after_step(self._progress)

    def end(self) -> None:
        if self.learner:
            self.learner.end()
        self.compressed.grids = self._stored(self._double_inputs)

    def _stored(self, double_inputs: bool) -> Grids:
        return {"layers": [one.stored() for one in self._quantized], "double_inputs": double_inputs}

    def is_complete(self) -> bool:
        return self.learner is None or self.learner.is_complete()

    def state_dict(self) -> dict[str, Tensor | float]:
        return self.freezer.state_dict() | (self.learner.state_dict() if self.learner else {})

    def load_state_dict(self, state: dict[str, Tensor | float]) -> None:
        self._take_up(self._given)  # The checkpoint's scales replace those that were just found.
        self.freezer.load_state_dict(state)
        if self.learner:
            self.learner.load_state_dict(state)
        self.end()


def _scaling(progress: float) -> int:
    """Count how often the scales were due by now. They come more often at first, when values change most."""
    return min(_SCALINGS, int(_SCALINGS * math.sqrt(progress / SETTLED_FROM)))
