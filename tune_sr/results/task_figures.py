"""Figures about the predictions: shower observables and events, or classes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tune_sr.data.layout import blocks
from tune_sr.results import Results
from tune_sr.results.canvas import GREY, Panel, legend, logarithmic, panel, plain_number, round_colour
from tune_sr.results.pictures import displays

_MOST_CLASSES = 12
BY_CONSTRUCTION = "Right by construction for an energy-conserving model: no achievement."


def by_construction(results: Results) -> set[str]:
    """The observables that the run's model cannot get wrong."""
    chain, facts = results._chain_winners(), results._facts
    if not chain or chain[0][1]["config"]["model"]["name"] != "shares":
        return set()
    same_layers = all(depth == 1 for depth, _, _ in blocks(facts.inputs, facts.targets) or [])
    return {"response_error", "energy_resolution", "energy_separation"} | (
        {"layer_energy_error"} if same_layers else set()
    )


def _series(results: Results) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """The details and the line style of the baseline and of each round."""
    chain = results._chain_winners()
    found = [
        (r["details"], {"label": f"round {e.round}", "color": round_colour(e.round, len(chain))})
        for e, r in chain
    ]
    if found and (baseline := results._baseline):
        found.insert(0, (baseline["details"], {"label": baseline["name"], "color": GREY, "linestyle": "--"}))
    return found


def physics(results: Results) -> Iterator[Panel]:
    if not (series := _series(results)):
        return
    unit, free = results._settings.data.unit, by_construction(results)
    labels = {"spectrum": f"cell energy [{unit}]", "occupancy": "occupied cells in an event [count]"}
    labels |= {
        f"{what}_{axis}": f"shower {what} along the {axis} index [cells]"
        for what in ("width", "centroid")
        for axis in ("row", "column")
    }
    for name, label in (labels | {"energy": f"total energy [{unit}]"}).items():
        caption = (
            f"{label.partition(' [')[0].capitalize()}. {BY_CONSTRUCTION * (f'{name}_separation' in free)}"
        )
        made, axes = panel(
            f"histogram_{name}", caption, label, "cells per bin" if name == "spectrum" else "events per bin"
        )
        truth = series[0][0]["histograms"][name]
        axes.stairs(truth["truth"], truth["edges"], fill=True, color="#d5dde5", label="truth")
        for details, style in series:
            axes.stairs(details["histograms"][name]["model"], truth["edges"], **style)
        if name == "spectrum" and any(truth["truth"]):
            logarithmic(axes, "x")
            logarithmic(axes, "y")
        axes.xaxis.set_major_locator(axes.xaxis.get_major_locator() if name == "spectrum" else MaxNLocator(6))
        legend(axes)
        yield made
    caption = f"Mean energy in each layer. {BY_CONSTRUCTION * ('layer_energy_error' in free)}"
    made, axes = panel("layer_energy", caption, "layer", f"mean energy [{unit}]")
    truth = series[0][0]["layer_energy"]["truth"]
    axes.bar(range(1, len(truth) + 1), truth, color="#d5dde5", label="truth")
    for details, style in series:
        axes.plot(
            range(1, len(truth) + 1), np.array(details["layer_energy"]["model"], float), marker=".", **style
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes)
    yield made
    yield from _residuals(series, conserved="response_error" in free)


def _residuals(series: list[tuple[dict[str, Any], dict[str, Any]]], *, conserved: bool) -> Iterator[Panel]:
    kinds = {
        "centroid": ("centroid, predicted − true [cells]", ["centroid_row", "centroid_column"]),
        "width": ("width, predicted − true [cells]", ["width_row", "width_column"]),
    } | ({} if conserved else {"response": ("energy, predicted / true [ratio]", ["response"])})
    for name, (label, keys) in kinds.items():
        made, axes = panel(
            f"residual_{name}", f"The {name} of each event: median, and central 68% and 95%.", "round", label
        )
        for k, key in enumerate(keys):
            q = np.array([details["residuals"][key] for details, _ in series], float)
            x = np.arange(len(series)) + 0.2 * k - 0.1 * (len(keys) - 1)
            axes.vlines(x, q[:, 0], q[:, 4], color=f"C{k}", linewidth=0.8)
            axes.vlines(x, q[:, 1], q[:, 3], color=f"C{k}", linewidth=3, label=key.partition("_")[2])
            axes.plot(x, q[:, 2], "_", color="black")
        axes.axhline(name == "response", color=GREY, linewidth=0.5)
        axes.set_xticks(range(len(series)), [style["label"].removeprefix("round ") for _, style in series])
        legend(axes)
        yield made


def events(results: Results) -> Iterator[Panel]:
    if results.rounds.empty:
        return
    experiment, settings = results._winner(None)[0], results._settings
    for number, display in enumerate(displays(experiment.pictures(), results._facts, settings.plots)):
        residual = display.images["predicted"] - display.images["true"]
        reach = max(float(np.nanmax(np.abs(residual))), results._facts.faintest)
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
            f"Validation event {number}, as round {experiment.round} predicts it.",
            figure,
            wide=True,
        )


def classes(results: Results) -> Iterator[Panel]:
    if results.rounds.empty:
        return
    codes, series = results._facts.classes, _series(results)[-len(results.rounds) :]
    confusions = np.array([details["confusion"] for details, _ in series], float)
    with np.errstate(invalid="ignore"):
        accuracy = confusions.diagonal(axis1=1, axis2=2) / confusions.sum(2)
    # Those that lose most.
    shown = sorted(np.argsort(np.nan_to_num(accuracy[-1] - accuracy[0]))[:_MOST_CLASSES])
    made, axes = panel(
        "class_accuracy",
        "Accuracy of each class. Pruning often costs one class first.",
        "round",
        "accuracy [fraction]",
    )
    for index in shown:
        axes.plot(accuracy[:, index], "o-", label=f"class {codes[index]}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes)
    yield made
    best = results._winner(None)[0].round
    made, axes = panel(
        "confusion", f"Confusion matrix of round {best}, in events.", "predicted class", "true class"
    )
    matrix = confusions[best][np.ix_(shown, shown)]
    axes.imshow(matrix, cmap="Blues", aspect="auto", interpolation="none")
    for (row, column), count in np.ndenumerate(matrix):
        axes.text(
            column,
            row,
            f"{count:.0f}",
            ha="center",
            va="center",
            fontsize=7,
            color="white" if count > matrix.max() / 2 else "black",
        )
    for set_ticks in (axes.set_xticks, axes.set_yticks):
        set_ticks(range(len(shown)), [str(codes[index]) for index in shown])
    yield made
    for index in (index for index in shown if str(index) in series[0][0]["roc"]):
        caption = f"ROC curve of class {codes[index]} against the rest."
        made, axes = panel(
            f"roc_{index}", caption, "false positive rate [fraction]", "true positive rate [fraction]"
        )
        for details, style in series:
            curve = details["roc"][str(index)]
            axes.plot(
                curve["false"],
                curve["true"],
                color=style["color"],
                label=f"{style['label']}, AUC {curve['auc']:.3f}",
            )
        axes.legend(loc="lower right")
        yield made
