"""Figures about one run's search: its layers and its learning curves."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from matplotlib.ticker import MaxNLocator

from tune_sr.reporting.quality_figures import drawn_rounds, metric_label
from tune_sr.results.tables import Tables
from tune_sr.support.json_values import Json
from tune_sr.support.plot_style import HEIGHT, Panel, legend, panel
from tune_sr.tasks.figures import round_style

_MOST_CURVES = 30
_MOST_LAYERS, _INCHES_PER_LAYER = 24, 0.12
_WINNER_LINE: Json = {"color": "black", "zorder": 3}
_OTHER_LINE: Json = {"color": "#999999", "linewidth": 0.5}


def layers(tables: Tables) -> Iterator[Panel]:
    chain = [winner.result.layers for winner in tables.stored.chain()]
    if len(chain) < 2:
        return
    sizes = {name: size for name, (_, size) in chain[0].items()}
    largest = sorted(sizes, key=lambda name: -sizes[name])[:_MOST_LAYERS]
    shown = [name for name in sizes if name in largest]
    which = "by layer" if len(shown) == len(sizes) else f"in the {len(shown)} largest of {len(sizes)} layers"
    tall = max(HEIGHT, 0.7 + _INCHES_PER_LAYER * len(shown))
    made, axes = panel(
        "layers", f"Sparsity {which}. Removed units count.", "sparsity [%]", "", left=1.15, tall=tall
    )
    names, numbers = [name.removesuffix(".weight") for name in shown], []
    for place, number in enumerate(drawn_rounds(tables)):
        if number:
            sparsity = [100 * (1 - chain[number][name][0] / sizes[name]) for name in shown]
            axes.plot(sparsity, range(len(shown)), **round_style(number, place, linestyle=""))
            numbers += [(f"round {number}", *pair) for pair in zip(names, sparsity, strict=True)]
    axes.set_yticks(range(len(shown)), [name[-18:] for name in names], fontsize=6)
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    legend(axes)
    yield replace(made, numbers=pd.DataFrame(numbers, columns=["series", "layer", "sparsity [%]"]))


def curves(tables: Tables) -> Iterator[Panel]:
    if tables.epochs.empty:
        return
    metric, label = tables.stored.metric, metric_label(tables.stored, "validation")
    yield _curves(tables, "curves_val", f"val_{metric.name}", label, rising=metric.mode == "max")
    yield _curves(tables, "curves_train", "train_loss", "training loss [units of the loss]", rising=False)


def _curves(tables: Tables, name: str, column: str, label: str, *, rising: bool) -> Panel:
    epochs = tables.epochs
    winners = dict(zip(tables.rounds["round"], tables.rounds["trial"], strict=True))
    caption = (
        f"{label.partition(' [')[0].capitalize()}, with the rounds numbered above. Winners are bold; "
        "the axis leaves out the worst tenth."
    )
    made, axes = panel(name, caption, "epoch, counted through the rounds", label)
    offset, rounds = 0, epochs["round"].max() + 1
    for number, own in epochs.groupby("round"):
        for k, (trial, rows) in enumerate(own.groupby("trial")):
            is_winner = trial == winners.get(number)
            if is_winner or k < _MOST_CURVES:
                line, gid = ".-" if len(rows) == 1 else "-", f"round {number}, trial {trial}"
                style = _WINNER_LINE if is_winner else _OTHER_LINE
                axes.plot(offset + rows["epoch"], rows[column], line, gid=gid, **style)
        end = offset + own["epoch"].max()
        if number % 2:
            axes.axvspan(offset + 0.5, end + 0.5, color="#eeeeee", linewidth=0, zorder=0)
        if number % (1 + rounds // 11) == 0:
            middle, above = (offset + end + 1) / 2, axes.get_xaxis_transform()
            axes.text(middle, 1, str(number), ha="center", va="bottom", fontsize=6, transform=above)
        offset = end
    low, high = epochs[column].quantile([0.1, 1] if rising else [0, 0.9])
    if low < high:
        axes.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return made
