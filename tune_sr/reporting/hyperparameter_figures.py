"""Figures about the hyperparameters: which mattered in each round, and how their best values move."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from tune_sr.reporting.importance import FEWEST_TRIALS, importances, varied
from tune_sr.results.tables import Tables
from tune_sr.support.plot_style import Panel, legend, logarithmic, panel

ABOUT = (
    "A hyperparameter's importance is the share of the variance in the trials' ranks that it explains, on "
    "validation events. A dot means that its effect cannot be told from chance, which with few trials says "
    f"little. Rounds with fewer than {FEWEST_TRIALS} trials are left out."
)
_MOST_ROWS, _MOST_LABELLED_ROUNDS = 16, 12
_BLUE = "#0072b2"
_GOOD = 0.25  # the share of a round's trials that is drawn as good


def hyperparameters(tables: Tables) -> Iterator[Panel]:
    by_round = _compared_trials(tables)
    shares = {number: importances(own, tables.stored.metric) for number, own in by_round.items()}
    table = pd.DataFrame({number: found for number, found in shares.items() if found})
    order = table.max(axis=1).sort_values(ascending=False, kind="stable").index
    if len(table):
        yield _importances(table.loc[order[:_MOST_ROWS]])
    later = [name for number, own in by_round.items() if number for name in varied(own)]
    for place, name in enumerate(dict.fromkeys([*(name for name in order if name in later), *later])):
        yield _best_values(place, name, tables, by_round)


def _compared_trials(tables: Tables) -> dict[int, pd.DataFrame]:
    """Return each complete round's trials, best first, but not a last one that repeats a scout in full."""
    stored, found = tables.stored, {}
    for number in tables.rounds["round"]:
        own = tables.trials[tables.trials["round"] == number]
        own = own[:-1] if number and stored.settings.pruning.scout_epochs else own
        found[number] = own.sort_values(
            f"val_{stored.metric.name}", key=lambda values: values.map(stored.metric.score)
        )
    return found


def _importances(shares: pd.DataFrame) -> Panel:
    """Draw a row for each hyperparameter and a column for each round. One that was not searched is blank."""
    caption = "Which hyperparameters mattered in each round: their importance in percent."
    made, axes = panel("importances", caption, "round", "", left=1.25)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    for (row, column), share in np.ndenumerate(shares.to_numpy()):
        if shares.shape[1] <= _MOST_LABELLED_ROUNDS and not np.isnan(share):
            text, colour = f"{100 * share:.0f}" if share else "·", "white" if share > 0.55 else "black"
            axes.text(column, row, text, ha="center", va="center", fontsize=7, color=colour)
    step = math.ceil(shares.shape[1] / _MOST_LABELLED_ROUNDS)
    axes.set_xticks(range(0, shares.shape[1], step), list(map(str, shares.columns[::step])))
    axes.set_yticks(range(len(shares)), [name[-24:] for name in shares.index], fontsize=6)
    return replace(made, numbers=shares.add_prefix("round ").reset_index(names="hyperparameter"))


def _best_values(place: int, name: str, tables: Tables, by_round: dict[int, pd.DataFrame]) -> Panel:
    """Draw a hyperparameter against the network's size, or against the round where sizes repeat."""
    rounds = tables.rounds
    is_by_size = rounds["nonzero_weights"].is_unique and rounds["nonzero_weights"].min() > 0
    x = "nonzero_weights" if is_by_size else "round"
    caption = f"How the best {name} moves {'as the network thins' if is_by_size else 'from round to round'}."
    made, axes = panel(f"best_{place}", caption, x.replace("_", " "), name, left=0.7)
    trials = pd.concat(
        own.assign(x=rounds[x][number], is_good=np.arange(len(own)) < _GOOD * len(own))
        for number, own in by_round.items()
    ).dropna(subset=name)
    winners = rounds.reindex(columns=[x, name]).dropna()
    is_numeric = trials[name].dtype.kind in "if"
    if not is_numeric:
        trials, winners = trials.astype({name: str}).sort_values(name), winners.astype({name: str})
    good = trials[trials["is_good"]]
    axes.plot(trials["x"], trials[name], "_", color="#bbbbbb", markersize=6, label="tried")
    axes.plot(good["x"], good[name], "x", color=_BLUE, label="best quarter")
    if is_numeric:  # it shows a trend, where one winner's value is largely chance
        axes.plot(good.groupby("x")[name].median(), color=_BLUE, label="its median")
    axes.plot(winners[x], winners[name], "o", color="black", label="winner")
    if is_by_size:
        logarithmic(axes, "x")
        axes.invert_xaxis()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if is_numeric and 0 < 5 * trials[name].min() < trials[name].max():
        logarithmic(axes, "y")
    legend(axes)
    return made
