"""Refuse, before any training, what a round could not quantise, or its target could not take."""

from collections.abc import Iterator

from torch import nn

from tune_sr.compression.fixed_point import proof
from tune_sr.compression.fixed_point.calibration import with_masking_noted
from tune_sr.compression.fixed_point.discovery import find_sites
from tune_sr.compression.fixed_point.training import FixedPoint, refuse_long_sums
from tune_sr.compression.method import Loop
from tune_sr.compression.state import CompressedModel
from tune_sr.compression.weights import matches
from tune_sr.data.loading.events import Images, flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.errors import InputError, suggest
from tune_sr.export.targets.hls4ml.firmware import firmware_of
from tune_sr.export.targets.hls4ml.strategies import plan_build
from tune_sr.export.targets.verilog.design import dry_run
from tune_sr.models.network import fit
from tune_sr.spec.document import Key
from tune_sr.spec.quantization import FLOAT, Widths
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import Space, draws
from tune_sr.study.chain.initial_weights import initial_state
from tune_sr.support.generators import seeded
from tune_sr.training.parallel import ALONE
from tune_sr.training.problem import Problem


def check_quantization(space: Space, problem: Problem, train: Split) -> None:
    settings = problem.settings
    all_widths = list({repr(widths): widths for widths in _drawn_widths(settings)}.values())
    if not all_widths:
        return
    sample = train.sample(proof.EVENTS)
    with seeded(settings.seed):
        events = sample.take(next(sample.chunks()))[0]
    layers: dict[str, None] = {}
    for model in problem.some_models():
        try:
            if state := initial_state(settings.search.initial_weights, model):
                CompressedModel.restore(model, state)
            with seeded(settings.seed):
                fit(model, train)
            proof.make_realistic(model, events)
        except Exception:  # Its trials will record the error.
            continue
        key: Key = ("quantization",)
        try:
            sites = with_masking_noted(model, find_sites(model, events), events)
            layers |= dict.fromkeys(site.layer for site in sites)
            for widths in all_widths:
                for site in sites:
                    refuse_long_sums(model, site, widths)
            proof.prove(model, sites, events)
            if settings.quantization and (settings.quantization.target or settings.counts_gates):
                key = ("quantization", "target") if settings.quantization.target else key
                _check_target(_deployed(model, events, all_widths[-1]), problem, events)
        except InputError as error:
            raise space.document.error(key, str(error).removeprefix("quantization: ")) from None
    for pattern in all_widths[0].layers if layers else ():
        if not any(matches(f"{name}.weight".lstrip("."), pattern) for name in layers):
            message = f"no layer is named '{pattern}'. {suggest(pattern, layers)}"
            raise space.document.error(("quantization", "layers", pattern), message)


def _check_target(deployed: nn.Module, problem: Problem, events: Images) -> None:
    settings = problem.settings
    assert settings.quantization is not None
    will_shrink = settings.rounds > 0 or settings.pruning.is_auto
    if settings.quantization.target == "hls4ml":
        for firmware in firmware_of(deployed, problem.summary):
            if not will_shrink:
                plan_build(firmware.network)
    if settings.counts_gates:
        cells, period = flatten(events).numpy(), settings.quantization.clock_period
        dry_run(deployed, problem.summary, settings.data, cells, period, will_shrink=will_shrink)


def _drawn_widths(settings: Settings) -> Iterator[Widths]:
    if settings.quantization is None:
        return
    for number in range(settings.rounds + 1):
        for draw in draws(settings.quantization.of_round(number), ("quantization",)):
            if draw.values["bits"] != FLOAT:
                yield Widths.model_validate(draw.values)


def _deployed(model: nn.Module, events: Images, widths: Widths) -> nn.Module:
    compressed = CompressedModel(model)
    FixedPoint(compressed, Loop(dict, lambda: events, ALONE, steps=0), widths=widths, bops=None)
    return compressed.deployed()
