"""Super-resolution's part of the report: shower observables, and events."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tune_sr.data.layout import blocks
from tune_sr.data.summary import DataSummary
from tune_sr.support.canvas import GREY, Panel, legend, logarithmic, panel, plain_number
from tune_sr.tasks.figures import Outcome, ReportSection, Series
from tune_sr.tasks.super_resolution.details import ShowerDetails
from tune_sr.tasks.super_resolution.pictures import displays

_BY_CONSTRUCTION = "Right by construction for an energy-conserving model: no achievement."
_TRUTH = "#d5dde5"

_Lines = list[tuple[ShowerDetails, Series]]


def physics_section(outcome: Outcome, *, conserving: bool) -> ReportSection:
    data = outcome.settings.data
    lines = [(ShowerDetails.model_validate(one.details), one) for one in outcome.series(baseline=True)]
    free = _by_construction(outcome.summary) if conserving else set()
    note = (
        f"On the {outcome.held_out} events; lower is better. A separation is 0 for equal histograms and 1 "
        "for disjoint ones. The outer bins hold the overflows. "
        f"A cell is occupied from {data.threshold or outcome.summary.faintest:g} {data.unit} on."
    )
    length = "cells" if data.cylinder is None else "mm"
    panels = _physics_panels(lines, data.unit, free, length)
    return ReportSection("Physics", panels, note, _observables(lines, free, length))


def events_section(outcome: Outcome) -> ReportSection:
    return ReportSection("Events", _event_panels(outcome))


def _by_construction(summary: DataSummary) -> set[str]:
    """The observables that an energy-conserving model cannot get wrong."""
    free = {"response_error", "energy_resolution", "energy_separation"}
    if all(depth == 1 for depth, _, _ in blocks(summary.inputs, summary.targets) or []):
        free.add("layer_energy_error")
    return free


def _observables(lines: _Lines, free: set[str], length: str) -> pd.DataFrame:
    numbers = pd.DataFrame({series.label: details.physics for details, series in lines})
    table = numbers.map(lambda value: "" if pd.isna(value) else f"{value:.3g}")
    for name in free:
        table.loc[name] = "by construction"
    units = {"centroid_error": f" [{length}]", "width_error": f" [{length}]"}
    table = table.rename(index=lambda name: name.replace("_", " ") + units.get(name, ""))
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
        yield _residuals(
            lines, name, f"{name}, predicted − true [{length}]", [f"{name}_row", f"{name}_column"]
        )
    if "response_error" not in free:
        yield _residuals(lines, "response", "energy, predicted / true [ratio]", ["response"])


def _caption(text: str, is_free: bool) -> str:
    return f"{text}. {_BY_CONSTRUCTION}" if is_free else f"{text}."


def _histogram(lines: _Lines, name: str, label: str, *, is_free: bool) -> Panel:
    caption = _caption(label.partition(" [")[0].capitalize(), is_free)
    counted = "cells" if name == "spectrum" else "events"
    made, axes = panel(f"histogram_{name}", caption, label, f"{counted} per bin")
    first = lines[0][0].histograms[name]
    axes.stairs(first.truth, first.edges, fill=True, color=_TRUTH, label="truth")
    for details, series in lines:
        axes.stairs(details.histograms[name].model, first.edges, **series.style)
    if name != "spectrum":
        axes.xaxis.set_major_locator(MaxNLocator(6))
    elif any(first.truth):
        logarithmic(axes, "x")
        logarithmic(axes, "y")
    legend(axes)
    return made


def _layer_energy(lines: _Lines, unit: str, *, is_free: bool) -> Panel:
    caption = _caption("Mean energy in each layer", is_free)
    made, axes = panel("layer_energy", caption, "layer", f"mean energy [{unit}]")
    truth = lines[0][0].layer_energy.truth
    layers = range(1, len(truth) + 1)
    axes.bar(layers, truth, color=_TRUTH, label="truth")
    for details, series in lines:
        axes.plot(layers, details.layer_energy.model, marker=".", **series.style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes)
    return made


def _residuals(lines: _Lines, name: str, label: str, keys: list[str]) -> Panel:
    caption = f"The {name} of each event: median, and central 68% and 95%."
    made, axes = panel(f"residual_{name}", caption, "round", label)
    for k, key in enumerate(keys):
        lowest, low, median, high, highest = np.array([details.residuals[key] for details, _ in lines]).T
        x = np.arange(len(lines)) + 0.2 * k - 0.1 * (len(keys) - 1)
        axes.vlines(x, lowest, highest, color=f"C{k}", linewidth=0.8)
        axes.vlines(x, low, high, color=f"C{k}", linewidth=3, label=key.partition("_")[2])
        axes.plot(x, median, "_", color="black")
    axes.axhline(1 if name == "response" else 0, color=GREY, linewidth=0.5)
    axes.set_xticks(range(len(lines)), [series.label.removeprefix("round ") for _, series in lines])
    legend(axes)
    return made


def _event_panels(outcome: Outcome) -> Iterator[Panel]:
    settings = outcome.settings
    for number, display in enumerate(displays(outcome.pictures, outcome.summary, settings.plots)):
        residual = display.images["predicted"] - display.images["true"]
        reach = max(float(np.nanmax(np.abs(residual))), outcome.summary.faintest)
        figure = Figure(figsize=(8, 5.4))
        for row, (side, image) in enumerate((display.images | {"residual": residual}).items()):
            axes = figure.add_axes((0.05, 0.76 - 0.228 * row, 0.8, 0.218), ylabel=side, xticks=[], yticks=[])
            axes.spines[:].set_visible(False)
            signed = side == "residual"
            norm = SymLogNorm(reach / 100, vmin=-reach, vmax=reach) if signed else display.norm
            drawn = axes.imshow(
                image,
                cmap="RdBu_r" if signed else settings.plots.colormap,
                norm=norm,
                aspect="auto",
                interpolation="none",
            )
            if row >= 2:
                bar = figure.add_axes((0.865, 0.076, 0.018, 0.19) if signed else (0.865, 0.32, 0.018, 0.658))
                label = f"{'predicted − true' if signed else 'cell energy'} [{settings.data.unit}]"
                ticks = [-reach, 0, reach] if signed else None
                figure.colorbar(drawn, cax=bar, label=label, ticks=ticks, format=FuncFormatter(plain_number))
        step = (residual.shape[1] + 1) / len(display.layers)
        axes.set_xticks(
            (np.arange(len(display.layers)) + 0.5) * step - 1, [f"layer {k}" for k in display.layers]
        )
        yield Panel(
            f"event_{number}",
            f"Validation event {number}, as round {outcome.recommended} predicts it.",
            figure,
            wide=True,
        )
