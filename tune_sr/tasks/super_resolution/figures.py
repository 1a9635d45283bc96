"""Super-resolution's part of the report: shower observables."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.markers import MarkerStyle
from matplotlib.ticker import MaxNLocator

from tune_sr.data.layout import blocks
from tune_sr.data.statistics.calibration import has_estimated_layers
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.support.plot_style import GREY, MARKERS, Panel, legend, logarithmic, panel, set_aside, with_ratio
from tune_sr.tasks.figures import Outcome, ReportSection, Series
from tune_sr.tasks.super_resolution.details import (
    ENERGY_RESPONSE,
    PEAK_DISTANCES,
    QUANTILES,
    ROUNDING,
    Histogram,
    ShowerDetails,
    copied_layers,
)

_HIGHEST_RATIO = 2.4
_THIN = {"markersize": 2, "elinewidth": 0.5, "linewidth": 0.8}
_BY_CONSTRUCTION = "Right by construction for an energy-conserving model: no achievement."
_TRUTH = "#d5dde5"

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
    length, copied = "cells" if data.cylinder is None else "mm", copied_layers(outcome.summary)
    panels = chain(
        _by_layer(lines, copied), _peaks(lines), _physics_panels(lines, data.cell_unit, free, length)
    )
    return ReportSection("Physics", panels, note, _observables(lines, free, copied, length))


def _by_construction(summary: DataSummary) -> set[str]:
    """Return the observables that an energy-conserving model cannot get wrong on this data."""
    if (summary.mismatch or 0) > ROUNDING or has_estimated_layers(summary):
        return set()
    free = {ENERGY_RESPONSE, "response_error", "energy_resolution", "energy_separation"}
    if all(depth == 1 for depth, _, _ in blocks(summary.inputs, summary.targets) or []):
        free.add("layer_energy_error")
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
    table = table.rename(index=lambda name: name.replace("_", " ") + endings.get(name, ""))
    return table.reset_index(names="observable")


def _physics_panels(lines: _Lines, unit: str, free: set[str], length: str) -> Iterator[Panel]:
    labels = {"spectrum": f"cell energy [{unit}]", "occupancy": "occupied cells in an event [count]"}
    for what in ("width", "centroid"):
        for axis, on_cylinder in (("row", "y"), ("column", "x")):
            direction = f"the {axis} index" if length == "cells" else on_cylinder
            labels[f"{what}_{axis}"] = f"shower {what} along {direction} [{length}]"
    labels["energy"] = f"total energy [{unit}]"
    for name, label in labels.items():
        yield _histogram(lines, name, label, is_free=f"{name}_separation" in free)
    yield _layer_energy(lines, unit, is_free="layer_energy_error" in free)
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
    counted, room = ("cells", {"left": 0.76}) if name == "spectrum" else ("events", {})  # for 1,000,000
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
        off_scale = x[ratio > _HIGHEST_RATIO]
        top = np.full(len(off_scale), _HIGHEST_RATIO)
        ratios.plot(off_scale, top, linestyle="", marker=6, markersize=3, color=style["color"])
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
    names = [f"misplaced_energy_L{layer}" for layer in layers]
    for place, (details, series) in enumerate(lines):
        if names[0] in details.physics:
            values, known = np.array([details.physics[name] for name in names]), series.scores.intervals
            errors = None
            if known:
                errors = np.abs(np.array([(known[name].low, known[name].high) for name in names]).T - values)
            bars = axes.errorbar(layers, values, errors, elinewidth=0.6, **series.styled(linestyle=""))
            set_aside(axes, bars, 3 * (place - (len(lines) - 1) / 2))
    shown = layers[:: 1 + len(layers) // 13]
    axes.set_xticks(shown, [f"{layer}{'*' if layer - 1 in copied else ''}" for layer in shown])
    legend(axes)
    if axes.containers:
        yield made


def _layer_energy(lines: _Lines, unit: str, *, is_free: bool) -> Panel:
    caption = _caption("Mean energy in each layer", is_free)
    made, axes = panel("layer_energy", caption, "layer", f"mean energy [{unit}]")
    truth = lines[0][0].layer_energy.truth
    layers = range(1, len(truth) + 1)
    axes.bar(layers, truth, color=_TRUTH, label="truth")
    for details, series in lines:
        axes.plot(layers, details.layer_energy.model, **series.style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes)
    return made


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
