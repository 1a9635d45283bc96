"""Figures about one run's search: layers, hyperparameters and learning curves."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from tune_sr.reporting.importance import importances, varied
from tune_sr.reporting.quality_figures import metric_label
from tune_sr.results.tables import Tables
from tune_sr.support.canvas import Panel, legend, logarithmic, panel, round_colour

_MOST_CURVES = 30
_MOST_LAYERS = 24


def layers(tables: Tables) -> Iterator[Panel]:
    chain = [winner.result.layers for winner in tables.stored.chain()]
    if len(chain) < 2:
        return
    sizes = {name: size for name, (_, size) in chain[0].items()}
    largest = sorted(sizes, key=lambda name: -sizes[name])[:_MOST_LAYERS]
    shown = [name for name in sizes if name in largest]
    made, axes = panel("layers", "Sparsity by layer. Removed units count.", "sparsity [%]", "", left=0.34)
    for number, counts in enumerate(chain[1:], 1):
        sparsity = [100 * (1 - counts[name][0] / sizes[name]) for name in shown]
        colour = round_colour(number, len(chain))
        axes.plot(sparsity, range(len(shown)), "o", color=colour, label=f"round {number}")
    axes.set_yticks(range(len(shown)), [name.removesuffix(".weight")[-24:] for name in shown], fontsize=7)
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    axes.set_position((0.34, 0.15, 0.62, 0.7))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, columnspacing=0.5, handletextpad=0)
    yield made


def hyperparameters(tables: Tables) -> Iterator[Panel]:
    rounds = tables.rounds
    trials = tables.trials[tables.trials["round"].isin(rounds["round"])]
    by_round = dict(list(trials.groupby("round")))
    if len(rounds) > 1:
        searched = dict.fromkeys(name for own in by_round.values() for name in varied(own))
        of_training = [name for name in searched if name.startswith("training.")]
        for number, name in enumerate(of_training):
            yield _best_values(number, name, rounds, trials)
    shares = {number: importances(own, tables.stored.metric) for number, own in by_round.items()}
    shares = {number: found for number, found in shares.items() if found}
    if shares:
        yield _importances(pd.DataFrame(shares).fillna(0), len(rounds))


def _best_values(number: int, name: str, rounds: pd.DataFrame, trials: pd.DataFrame) -> Panel:
    caption = f"How the best {name} moves with sparsity."
    made, axes = panel(f"best_{number}", caption, "sparsity [%]", name, left=0.2)
    tried, best = trials[name], rounds.reindex(columns=[name])[name]
    is_numeric = tried.dtype.kind in "if"
    if not is_numeric:
        tried, best = tried.map(str), best.map(str)
    axes.plot(trials["round"], tried, ".", color="#bbbbbb", label="tried")
    axes.plot(rounds["round"], best, "o-", label="best")
    axes.set_xticks(rounds["round"], [f"{100 * value:.3g}" for value in rounds["sparsity"]])
    if is_numeric and 0 < 5 * tried.min() < tried.max():
        logarithmic(axes, "y")
    legend(axes)
    return made


def _importances(shares: pd.DataFrame, rounds: int) -> Panel:
    """`shares` has a row for each hyperparameter and a column for each round."""
    caption = "Importance of the hyperparameters (PED-ANOVA). With few trials it is a hint, no more."
    made, axes = panel("importances", caption, "importance [fraction]", "", left=0.36)
    rows, height = np.arange(len(shares)), 0.8 / len(shares.columns)
    for k, number in enumerate(shares):
        colour = round_colour(number, rounds)
        axes.barh(rows + k * height, shares[number], height, color=colour, label=f"round {number}")
    axes.set_yticks(rows + 0.4 - height / 2, [name[-26:] for name in shares.index], fontsize=7)
    legend(axes)
    return made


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
        f"{label.partition(' [')[0].capitalize()}, round after round. Winners are bold; "
        "the axis leaves out the worst tenth."
    )
    made, axes = panel(name, caption, "epoch, counted through the rounds", label)
    offset = 0
    for number, own in epochs.groupby("round"):
        colour = round_colour(number, epochs["round"].max() + 1)
        for k, (trial, rows) in enumerate(own.groupby("trial")):
            x, y = offset + rows["epoch"], rows[column]
            if trial == winners.get(number):
                axes.plot(x, y, ".-", color=colour, linewidth=1.8, label=f"round {number}")
            elif k < _MOST_CURVES:
                axes.plot(x, y, ".-", color=colour, linewidth=0.6, markersize=1.5, alpha=0.5)
        offset += own["epoch"].max()
    low, high = epochs[column].quantile([0.1, 1] if rising else [0, 0.9])
    if low < high:
        axes.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes)
    return made
