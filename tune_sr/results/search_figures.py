"""Figures about the search: quality against cost, layers, hyperparameters and learning curves."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from tune_sr.results import Results
from tune_sr.results.canvas import GREY, Panel, legend, logarithmic, panel, round_colour
from tune_sr.results.importance import importances, varied
from tune_sr.results.summary import names

_CONTROL_MARKERS = {"dense_longer": "s", "one_shot": "^", "random_mask": "x", "reinit": "v", "narrow": "D"}
_MOST_CURVES = 30
_MOST_LAYERS = 24


def metric_label(results: Results, split: str) -> str:
    metric, unit = results._settings.metric, results._settings.data.unit
    units = {
        "misplaced_energy": "fraction",
        "accuracy": "fraction",
        "centroid_error": "cells",
        "width_error": "cells",
    }
    if metric == "loss" and results._settings.task == "super_resolution":
        units["loss"] = {"l1": unit, "mse": f"{unit}²"}.get(
            str(results._settings.training.get("loss")), "own units"
        )
    return f"{split} {metric.replace('_', ' ')}" + (f" [{units[metric]}]" if metric in units else "")


def _points(axes: Axes, table: pd.DataFrame, x: str, y: str, **style: object) -> None:
    """With replicates, their mean and spread; otherwise the bootstrap interval."""
    groups = table.groupby("round")
    middle = groups[y].mean()
    if groups.size().max() > 1:
        errors = groups[y].std().fillna(0).to_numpy()
    elif f"{y}_low" in table:
        errors = np.abs([middle - groups[f"{y}_low"].mean(), groups[f"{y}_high"].mean() - middle])
    else:
        errors = None
    axes.errorbar(groups[x].mean(), middle, errors, capsize=2, elinewidth=0.8, **style)  # type: ignore[arg-type]


def quality(runs: Sequence[Results]) -> Iterator[Panel]:
    labelled = [
        (label, results) for label, results in zip(names(runs), runs, strict=True) if len(results.rounds)
    ]
    if not labelled:
        return
    first = labelled[0][1]
    metric = first._settings.metric
    labelled = [pair for pair in labelled if pair[1]._settings.metric == metric]
    split = "test" if all(results._facts.events["test"] for _, results in labelled) else "val"
    y = f"{split}_{metric}"
    bars = "95% bootstrap intervals, or the spread of replicates where there are any"
    for x, label in (
        ("nonzero_weights", "nonzero weights [count]"),
        ("latency_us", "latency [µs per event]"),
    ):
        if all(results.rounds[x].isna().all() for _, results in labelled):
            continue
        caption = (
            f"Quality against {label.partition(' [')[0]}. The ring is the recommended round. Bars are {bars}."
        )
        made, axes = panel(
            f"quality_{x}", caption, label, metric_label(first, "test" if split == "test" else "validation")
        )
        for number, (name, results) in enumerate(labelled):
            chain, own = results.replicates, f"{name}: " if len(runs) > 1 else ""
            _points(axes, chain, x, y, marker="o", color=f"C{number}", label=f"{own}pruning rounds")
            for k, (kind, table) in enumerate(results.controls.groupby("control")):
                colour = f"C{number if len(runs) > 1 else k + 1}"
                _points(
                    axes,
                    table,
                    x,
                    y,
                    marker=_CONTROL_MARKERS[kind],
                    color=colour,
                    linestyle="",
                    label=f"{own}{kind}",
                )
            best = chain[chain["round"] == results._winner(None)[0].round]
            axes.plot(
                best[x].mean(), best[y].mean(), "o", markersize=12, markerfacecolor="none", color="black"
            )
        if first._settings.task == "super_resolution" and pd.notna(
            base := first.rounds[f"baseline_{y}"].iloc[0]
        ):
            axes.axhline(base, color=GREY, linestyle="--", label=first._baseline["name"])
        if axes.dataLim.x1 > 3 * axes.dataLim.x0:
            logarithmic(axes, "x")
        legend(axes)
        yield made


def layers(results: Results) -> Iterator[Panel]:
    chain = [result["layers"] for _, result in results._chain_winners()]
    if len(chain) < 2:
        return
    shown = sorted(chain[0], key=lambda name: -chain[0][name][1])[:_MOST_LAYERS]
    shown = [name for name in chain[0] if name in shown]
    made, axes = panel("layers", "Sparsity by layer. Removed units count.", "sparsity [%]", "", left=0.34)
    for number, counts in enumerate(chain[1:], 1):
        sparsity = [100 * (1 - counts[name][0] / chain[0][name][1]) for name in shown]
        axes.plot(
            sparsity, range(len(shown)), "o", color=round_colour(number, len(chain)), label=f"round {number}"
        )
    axes.set_yticks(range(len(shown)), [name.removesuffix(".weight")[-24:] for name in shown], fontsize=7)
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    axes.set_position((0.34, 0.15, 0.62, 0.7))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, columnspacing=0.5, handletextpad=0)
    yield made


def hyperparameters(results: Results) -> Iterator[Panel]:
    rounds, trials = results.rounds, results.trials
    if rounds.empty:
        return
    trials = trials[trials["round"].isin(rounds["round"])]
    searched = dict.fromkeys(name for _, own in trials.groupby("round") for name in varied(own))
    for number, name in enumerate(key for key in searched if key.startswith("training.") and len(rounds) > 1):
        made, axes = panel(
            f"best_{number}", f"How the best {name} moves with sparsity.", "sparsity [%]", name, left=0.2
        )
        numeric = trials[name].dtype.kind in "if"
        tried, best = (
            table[name] if numeric else table[name].map(str)
            for table in (trials, rounds.reindex(columns=[name]))
        )
        axes.plot(trials["round"], tried, ".", color="#bbbbbb", label="tried")
        axes.plot(rounds["round"], best, "o-", label="best")
        axes.set_xticks(rounds["round"], [f"{100 * value:.3g}" for value in rounds["sparsity"]])
        if numeric and 0 < 5 * tried.min() < tried.max():
            logarithmic(axes, "y")
        legend(axes)
        yield made
    shares = {
        number: found
        for number, own in trials.groupby("round")
        if (found := importances(own, results._settings))
    }
    if shares:
        table = pd.DataFrame(shares).fillna(0)
        caption = "Importance of the hyperparameters (PED-ANOVA). With few trials it is a hint, no more."
        made, axes = panel("importances", caption, "importance [fraction]", "", left=0.36)
        height = 0.8 / len(shares)
        for k, number in enumerate(table):
            axes.barh(
                np.arange(len(table)) + k * height,
                table[number],
                height,
                color=round_colour(number, len(rounds)),
                label=f"round {number}",
            )
        axes.set_yticks(
            np.arange(len(table)) + 0.4 - height / 2, [name[-26:] for name in table.index], fontsize=7
        )
        legend(axes)
        yield made


def curves(results: Results) -> Iterator[Panel]:
    epochs, metric = results.epochs, results._settings.metric
    if epochs.empty:
        return
    winners = dict(zip(results.rounds["round"], results.rounds["trial"], strict=True))
    for column, label in (
        (f"val_{metric}", metric_label(results, "validation")),
        ("train_loss", "training loss [units of the loss]"),
    ):
        caption = (
            f"{label.partition(' [')[0].capitalize()}, round after round. Winners are bold; "
            "the axis leaves out the worst tenth."
        )
        made, axes = panel(
            f"curves_{'train' if column == 'train_loss' else 'val'}",
            caption,
            "epoch, counted through the rounds",
            label,
        )
        offset = 0
        for number, own in epochs.groupby("round"):
            colour = round_colour(number, epochs["round"].max() + 1)
            for k, (trial, rows) in enumerate(own.groupby("trial")):
                if trial == winners.get(number):
                    axes.plot(
                        offset + rows["epoch"],
                        rows[column],
                        ".-",
                        color=colour,
                        linewidth=1.8,
                        label=f"round {number}",
                    )
                elif k < _MOST_CURVES:
                    axes.plot(
                        offset + rows["epoch"],
                        rows[column],
                        ".-",
                        markersize=1.5,
                        color=colour,
                        linewidth=0.6,
                        alpha=0.5,
                    )
            offset += own["epoch"].max()
        rising = column != "train_loss" and results._settings.mode == "max"
        low, high = epochs[column].quantile([0.1, 1] if rising else [0, 0.9])
        if low < high:
            axes.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        legend(axes)
        yield made
