"""Super-resolution's part of the report: shower observables."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.markers import MarkerStyle
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from tune_sr.data.layout import blocks
from tune_sr.data.statistics.calibration import has_estimated_layers
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import listing
from tune_sr.support.plot_style import (
    GREY,
    MARKERS,
    Panel,
    legend,
    logarithmic,
    panel,
    plain_number,
    set_aside,
    with_ratio,
)
from tune_sr.tasks.figures import Outcome, ReportSection, Series
from tune_sr.tasks.super_resolution.cylinder import Radii, has_wide_range, ring_sets
from tune_sr.tasks.super_resolution.details import (
    ENERGY_RESPONSE,
    OVER_INCIDENT,
    PEAK_DISTANCES,
    QUANTILES,
    ROUNDING,
    Histogram,
    ShowerDetails,
    copied_layers,
)

_HIGHEST_RATIO = 2.4
_MOST_LAYERS = 8  # that get a row of the table or a radial profile each
_OF_A_LAYER = re.compile(r"misplaced_energy_L\d+")
_RADIAL_PROFILE = "radial_profile"
_THIN = {"markersize": 2, "elinewidth": 0.5, "linewidth": 0.8}
_BY_CONSTRUCTION = "Right by construction for an energy-conserving model: no achievement."
_TRUTH = "#d5dde5"
_WIDE_MARGIN = 0.76  # inches, for labels up to 1,000,000

_Lines = list[tuple[ShowerDetails, Series]]


def physics_section(outcome: Outcome, *, conserving: bool) -> ReportSection:
    data = outcome.settings.data
    lines = [(ShowerDetails.model_validate(one.details), one) for one in outcome.series(baseline=True)]
    free = _by_construction(outcome.summary) if conserving else set()
    note = (
        f"On the {outcome.held_out} events, with 95% bootstrap intervals; rounds.csv has every round. "
        "Lower is better, except for peaks found, and for the energy response, which is best at 1. "
        "A separation is 0 for equal histograms and 1 for disjoint ones. In the histograms, "
        "bars and the truth's band are one standard deviation, and arrows mark what lies off the scale. "
        f"A cell is occupied from {data.threshold or outcome.summary.faintest:g} {data.cell_unit} on."
    )
    if outcome.summary.targets.parts > 1:
        note += (
            " The misplaced energy counts each part of a cell. Observables that name no part see their sum."
        )
    layers = len(outcome.summary.targets.total.layers)
    if layers > _MOST_LAYERS:
        note += f" The first figure and rounds.csv have the misplaced energy of each of the {layers} layers."
    length, copied = "cells" if data.cylinder is None else "mm", copied_layers(outcome.summary)
    panels = chain(
        _by_layer(lines, copied),
        _peaks(lines),
        _histograms(lines, data.cell_unit, free, length),
        [_layer_energy(lines, data.cell_unit, is_free="layer_energy_error" in free)],
        _radial_profiles(lines, data.radii(layers), data.cell_unit, is_free=_RADIAL_PROFILE in free),
        _all_residuals(lines, free, length),
    )
    return ReportSection("Physics", panels, note, _observables(lines, free, copied, length))


def _by_construction(summary: DataSummary) -> set[str]:
    """Return the observables that an energy-conserving model cannot get wrong on this data."""
    if (summary.mismatch or 0) > ROUNDING or has_estimated_layers(summary):
        return set()
    free = {ENERGY_RESPONSE, "response_error", "energy_resolution", "energy_separation"}
    sizes = blocks(summary.inputs, summary.targets) or []
    if all(depth == 1 for depth, _, _ in sizes):
        free.add("layer_energy_error")
    if all(across == 1 for _, _, across in sizes):
        free.add(_RADIAL_PROFILE)
    return free


def _observables(lines: _Lines, free: set[str], copied: list[int], length: str) -> pd.DataFrame:
    def cell(name: str, value: float, series: Series) -> str:
        if name in free or pd.isna(value):
            return "by construction" if name in free else ""
        interval = series.scores.intervals.get(name)
        return f"{value:.3g}" + (f" [{interval.low:.3g}, {interval.high:.3g}]" if interval else "")

    columns = {
        one.label: {name: cell(name, value, one) for name, value in details.physics.items()}
        for details, one in lines
    }
    endings = {"centroid_error": f" [{length}]", "width_error": f" [{length}]"}
    endings |= {f"misplaced_energy_L{layer + 1}": " (copied)" for layer in copied}
    table = pd.DataFrame(columns).fillna("")
    if len(lines[0][0].layer_energy.truth) > _MOST_LAYERS:
        table = table[[not _OF_A_LAYER.fullmatch(name) for name in table.index]]
    table = table.rename(index=lambda name: name.replace("_", " ") + endings.get(name, ""))
    return table.reset_index(names="observable")


def _histograms(lines: _Lines, unit: str, free: set[str], length: str) -> Iterator[Panel]:
    labels = {"spectrum": f"cell energy [{unit}]", "occupancy": "occupied cells in an event [count]"}
    for what in ("width", "centroid"):
        for axis, on_cylinder in (("row", "y"), ("column", "x")):
            direction = f"the {axis} index" if length == "cells" else on_cylinder
            labels[f"{what}_{axis}"] = f"shower {what} along {direction} [{length}]"
    labels["energy"] = f"total energy [{unit}]"
    for name, label in labels.items():
        yield _histogram(lines, name, label, is_free=f"{name}_separation" in free)
    if all(OVER_INCIDENT in details.histograms for details, _ in lines):
        label = "total energy over the incident energy [ratio]"
        yield _histogram(lines, OVER_INCIDENT, label, is_free="energy_separation" in free)


def _all_residuals(lines: _Lines, free: set[str], length: str) -> Iterator[Panel]:
    for name in ("centroid", "width"):
        keys = [f"{name}_row", f"{name}_column"]
        yield _residuals(lines, name, f"{name}, predicted − true [{length}]", keys)
    if "response_error" not in free:
        yield _residuals(lines, "response", "energy, predicted / true [ratio]", ["response"])


def _caption(text: str, is_free: bool) -> str:
    return f"{text}. {_BY_CONSTRUCTION}" if is_free else f"{text}."


def _inside(counts: list[float], outside: tuple[float, float] | None) -> np.ndarray:
    values = np.array(counts, float)
    values[[0, -1]] -= outside or (0, 0)
    return values.clip(0)


def _histogram(lines: _Lines, name: str, label: str, *, is_free: bool) -> Panel:
    first = lines[0][0].histograms[name]
    merged = 1 if name == "spectrum" else 2 if sum(first.truth) > 1000 else 3  # bins that are drawn as one

    def wider(values: np.ndarray | list[float]) -> np.ndarray:
        return np.reshape(values, (-1, merged)).sum(1)

    caption = _caption(label.partition(" [")[0].capitalize(), is_free)
    if any(details.histograms[name].outside is None for details, _ in lines):
        caption += " The outer bins hold the overflows."
    counted, room = ("cells", {"left": _WIDE_MARGIN}) if name == "spectrum" else ("events", {})
    made, axes = panel(f"histogram_{name}", caption, label, f"{counted} per bin", **room)
    ratios, edges = with_ratio(axes, "/ truth"), np.array(first.edges[::merged])
    truth = wider(_inside(first.truth, first.truth_outside))
    divisor = np.where(truth > 0, truth, np.nan)
    band = np.sqrt(wider(first.variances.truth) if first.variances else truth) / divisor
    axes.stairs(truth, edges, fill=True, color=_TRUTH, label="truth")
    ratios.fill_between(
        edges.repeat(2)[1:-1], (1 - band).repeat(2), (1 + band).repeat(2), color=_TRUTH, linewidth=0
    )
    x = np.sqrt(edges[1:] * edges[:-1]) if name == "spectrum" else (edges[1:] + edges[:-1]) / 2
    for place, (details, series) in enumerate(lines):
        own = details.histograms[name]
        counts = wider(_inside(own.model, own.outside))
        errors = np.sqrt(wider(own.variances.model) if own.variances else counts)
        style = series.styled(**_THIN, label=series.label + _mark_overflows(axes, own, series, place))
        axes.errorbar(x, np.where(counts > 0, counts, np.nan), errors, **style)
        ratio = counts / divisor
        bars = ratios.errorbar(x, ratio, errors / divisor, **series.styled(**_THIN, linestyle=""))
        set_aside(ratios, bars, 1.2 * (place - (len(lines) - 1) / 2))
        _mark_off_scale(ratios, x[ratio > _HIGHEST_RATIO], series)
    ratios.set(ylim=(0, _HIGHEST_RATIO), yticks=[0, 1, 2])
    if name != "spectrum":
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_ylim(bottom=0)
    elif truth.any():
        logarithmic(axes, "x")
        logarithmic(axes, "y")
    legend(axes)
    return made


def _mark_overflows(axes: Axes, histogram: Histogram, series: Series, place: int) -> str:
    """Draw an arrow at each edge with a notable overflow, and return the text to add to the legend."""
    words, height, colour = [], 0.94 - 0.08 * place, series.style["color"]
    ends = zip(histogram.outside or (), (0.02, 0.98), "<>", ("below", "above"), strict=False)
    for count, edge, arrow, side in ends:
        if count > 0.005 * sum(histogram.model):
            axes.scatter(edge, height, 16, [colour], marker=MarkerStyle(arrow), transform=axes.transAxes)
            words.append(f"{count / sum(histogram.model):.0%} {side}")
    return f" ({', '.join(words)})" if words else ""


def _peaks(lines: _Lines) -> Iterator[Panel]:
    caption = (
        "Events whose peaks are found as in the truth, in the resolved layers. "
        "Each point is the bin that starts at its distance. The even split is the coarse image."
    )
    made, axes = panel(
        "peaks", caption, "distance of the two highest true peaks [cells]", "peaks found [share of events]"
    )
    for place, (details, series) in enumerate(lines):
        if details.peaks and np.isfinite(details.peaks.found).any():
            share, events = np.array(details.peaks.found).clip(0, 1), np.array(details.peaks.events)
            middle = (share * events + 0.5) / (events + 1)  # Wilson's interval, of one standard deviation
            half = np.sqrt(share * (1 - share) * events + 0.25) / (events + 1)
            errors = np.abs([share - middle + half, middle + half - share])
            bars = axes.errorbar(PEAK_DISTANCES, share, errors, elinewidth=0.6, **series.style)
            set_aside(axes, bars, 1.5 * (place - (len(lines) - 1) / 2))
    axes.set_xticks(PEAK_DISTANCES, [*map(str, PEAK_DISTANCES[:-1]), f"≥ {PEAK_DISTANCES[-1]}"])
    axes.set_ylim(-0.02, 1.02)
    legend(axes)
    if axes.containers:
        yield made


def _by_layer(lines: _Lines, copied: list[int]) -> Iterator[Panel]:
    caption = "Misplaced energy in each layer, with 95% intervals."
    caption += " A copied layer is marked *." if copied else ""
    made, axes = panel("misplaced_by_layer", caption, "layer", "misplaced energy [fraction]")
    layers = np.arange(1, len(lines[0][0].layer_energy.truth) + 1)
    names, is_crowded = [f"misplaced_energy_L{layer}" for layer in layers], len(layers) > 2 * _MOST_LAYERS
    for place, (details, series) in enumerate(lines):
        if names[0] in details.physics:
            values, known = np.array([details.physics[name] for name in names]), series.scores.intervals
            errors = None
            if known:
                errors = np.abs(np.array([(known[name].low, known[name].high) for name in names]).T - values)
            style = series.styled(**_THIN) if is_crowded else series.styled(linestyle="", elinewidth=0.6)
            bars = axes.errorbar(layers, values, errors, **style)
            set_aside(axes, bars, 0 if is_crowded else 3 * (place - (len(lines) - 1) / 2))
    if axes.get_ylim()[1] > _HIGHEST_RATIO:  # A nearly empty layer would flatten the others.
        logarithmic(axes, "y")
    shown = layers[:: 1 + len(layers) // 11]
    axes.set_xticks(shown, [f"{layer}{'*' if layer - 1 in copied else ''}" for layer in shown])
    legend(axes)
    if axes.containers:
        yield made


def _layer_energy(lines: _Lines, unit: str, *, is_free: bool) -> Panel:
    caption = _caption("Longitudinal profile: the mean energy in each layer", is_free)
    made, axes = panel("layer_energy", caption, "layer", f"mean energy [{unit}]", left=_WIDE_MARGIN)
    truth = lines[0][0].layer_energy.truth
    layers = range(1, len(truth) + 1)
    axes.bar(layers, truth, color=_TRUTH, label="truth")
    for details, series in lines:
        style = series.styled(markersize=2, linewidth=0.8) if len(truth) > 2 * _MOST_LAYERS else series.style
        axes.plot(layers, details.layer_energy.model, **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes)
    return made


def _radial_profiles(lines: _Lines, radii: Radii, unit: str, *, is_free: bool) -> Iterator[Panel]:
    """Yield one profile for each set of layers that have the same rings, or for the brightest sets."""
    profiles = [(details.ring_energy, series) for details, series in lines if details.ring_energy]
    if not profiles:
        return
    sets = ring_sets(radii)
    starts = np.cumsum([len(one.edges) - 1 for one in sets])[:-1]
    truth = np.split(np.array(profiles[0][0].truth), starts)
    for n in sorted(np.argsort([-own.sum() for own in truth], kind="stable")[:_MOST_LAYERS]):
        models = [(np.split(np.array(profile.model), starts)[n], series) for profile, series in profiles]
        name, layers = _RADIAL_PROFILE, "all layers"
        if len(sets) > 1:
            name, layers = f"{name}_L{sets[n].layers[0] + 1}", listing(f"L{k + 1}" for k in sets[n].layers)
        caption = _caption(f"Radial profile: the mean energy in each ring of {layers}", is_free)
        made, axes = panel(name, caption, "radius [mm]", f"mean energy [{unit}]", left=_WIDE_MARGIN)
        _draw_rings(axes, sets[n].edges, truth[n], models)
        yield made


def _draw_rings(
    axes: Axes, edges: tuple[float, ...], truth: np.ndarray, models: list[tuple[np.ndarray, Series]]
) -> None:
    ratios, middles = with_ratio(axes, "/ truth"), np.convolve(edges, [0.5, 0.5], "valid")
    axes.stairs(truth, edges, fill=True, color=_TRUTH, label="truth")
    ratios.axhline(1, color=_TRUTH)
    for energies, series in models:
        axes.plot(middles, energies, **series.styled(markersize=2, linewidth=0.8))
        ratio = energies / np.where(truth > 0, truth, np.nan)
        ratios.plot(middles, ratio, **series.styled(markersize=2, linestyle="", label=None))
        _mark_off_scale(ratios, middles[ratio > _HIGHEST_RATIO], series)
    ratios.set_ylim(*np.clip(ratios.get_ylim(), [0, 1.05], [0.95, _HIGHEST_RATIO]))
    if has_wide_range(edges):
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(edges[1])), linscale=0.3)
        axes.xaxis.set_major_formatter(FuncFormatter(plain_number))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(edges[0], edges[-1])
    if (truth > 0).all():
        logarithmic(axes, "y")
    legend(axes)


def _mark_off_scale(ratios: Axes, x: np.ndarray, series: Series) -> None:
    top = np.full(len(x), _HIGHEST_RATIO)
    ratios.plot(x, top, linestyle="", marker=6, markersize=3, color=series.style["color"])


def _residuals(lines: _Lines, name: str, label: str, keys: list[str]) -> Panel:
    caption = f"The {name} of each event: median, and central 68% and 95%."
    made, axes = panel(f"residual_{name}", caption, "", label)
    numbers = []
    for k, key in enumerate(keys):
        lowest, low, median, high, highest = np.array([details.residuals[key] for details, _ in lines]).T
        x, colour = np.arange(len(lines)) + 0.2 * k - 0.1 * (len(keys) - 1), ("#0072b2", "#e69f00")[k]
        axes.vlines(x, lowest, highest, color=colour, linewidth=0.8)
        axes.vlines(x, low, high, color=colour, linewidth=3)
        axes.plot(x, median, MARKERS[k], color="black", markerfacecolor=colour, label=key.partition("_")[2])
        numbers += [(series.label, key, *details.residuals[key]) for details, series in lines]
    axes.axhline(1 if name == "response" else 0, color=GREY, linewidth=0.5)
    axes.set_xticks(range(len(lines)), [series.label for _, series in lines])
    legend(axes)
    columns = ["series", "residual", *(f"quantile_{share}" for share in QUANTILES)]
    return replace(made, numbers=pd.DataFrame(numbers, columns=columns))
