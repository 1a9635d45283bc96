"""Figures about one run's search: layers, hyperparameters and learning curves."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from matplotlib.ticker import MaxNLocator

from tune_sr.reporting.importance import importances, varied
from tune_sr.reporting.quality_figures import drawn_rounds, metric_label
from tune_sr.results.tables import Tables
from tune_sr.support.json_values import Json
from tune_sr.support.plot_style import Panel, legend, logarithmic, panel
from tune_sr.tasks.figures import round_style

_MOST_CURVES = 30
_MOST_LAYERS = 24
_WINNER_LINE: Json = {"color": "black", "zorder": 3}
_OTHER_LINE: Json = {"color": "#999999", "linewidth": 0.5}


def layers(tables: Tables) -> Iterator[Panel]:
    chain = [winner.result.layers for winner in tables.stored.chain()]
    if len(chain) < 2:
        return
    sizes = {name: size for name, (_, size) in chain[0].items()}
    largest = sorted(sizes, key=lambda name: -sizes[name])[:_MOST_LAYERS]
    shown = [name for name in sizes if name in largest]
    made, axes = panel("layers", "Sparsity by layer. Removed units count.", "sparsity [%]", "", left=1.15)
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


def hyperparameters(tables: Tables) -> Iterator[Panel]:
    rounds = tables.rounds
    trials = tables.trials[tables.trials["round"].isin(rounds["round"])]
    by_round = dict(list(trials.groupby("round")))
    if len(rounds) > 1:
        searched = dict.fromkeys(name for own in by_round.values() for name in varied(own))
        of_training = [name for name in searched if name.startswith("training.")]
        for number, name in enumerate(of_training):
            yield _best_values(number, name, rounds, trials)
    drawn = drawn_rounds(tables) if len(rounds) else []
    shares = {number: importances(by_round[number], tables.stored.metric) for number in drawn}
    if known := {number: found for number, found in shares.items() if found}:
        yield _importances(pd.DataFrame(known).fillna(0), drawn)


def _best_values(number: int, name: str, rounds: pd.DataFrame, trials: pd.DataFrame) -> Panel:
    caption = f"How the best {name} moves from round to round."
    made, axes = panel(f"best_{number}", caption, "round", name, left=0.7)
    tried, best = trials[name], rounds.reindex(columns=[name])[name]
    is_numeric = tried.dtype.kind in "if"
    if not is_numeric:
        tried, best = tried.map(str), best.map(str)
    axes.plot(trials["round"], tried, ".", color="#aaaaaa", label="tried")
    axes.plot(rounds["round"], best, "o-", color="black", label="best")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if is_numeric and 0 < 5 * tried.min() < tried.max():
        logarithmic(axes, "y")
    legend(axes)
    return made


def _importances(shares: pd.DataFrame, drawn: list[int]) -> Panel:
    """Plot the importances. `shares` has a row for each hyperparameter and a column for each round."""
    caption = "Importance of the hyperparameters (PED-ANOVA). With few trials it is a hint, no more."
    made, axes = panel("importances", caption, "importance [fraction]", "", left=1.25)
    for number in shares:
        style = round_style(number, drawn.index(number), linestyle="")
        axes.plot(shares[number], range(len(shares)), **style)
    axes.set_yticks(range(len(shares)), [name[-22:] for name in shares.index], fontsize=6)
    axes.set(xlim=(0, 1), ylim=(-0.5, len(shares) - 0.5))
    axes.grid(axis="y", alpha=0.3)
    legend(axes)
    return replace(made, numbers=shares.add_prefix("round ").reset_index(names="hyperparameter"))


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
