"""Plot quality against cost, for one run or for several."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from tune_sr.results.comparison import names
from tune_sr.results.speed import ways
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables
from tune_sr.support.plot_style import GREY, LINES, MARKERS, Panel, legend, logarithmic, panel
from tune_sr.tasks.figures import round_style, rounds_to_draw

_COSTS = {  # for each figure: the label of its axis, and what the caption calls it
    "nonzero_weights": ("nonzero weights [count]", "nonzero weights"),
    "bops": ("estimated bit operations [per event]", "bit operations, an estimate of hardware cost"),
    "latency_cycles": ("latency [clock cycles]", "the depth of the pipeline in Verilog"),
    "luts": ("estimated look-up tables [count]", "the look-up tables that Yosys is estimated to make"),
}
_LATENCIES = {  # for each figure: its columns, by the style of their line
    "in batches": {"-": "latency_c_us", "--": "latency_us"},
    "one event at a time": {"-": "latency_c_single_us", "--": "latency_single_us"},
}
_MOST_NUMBERED = 8
_CONTROL_MARKERS = {"dense_longer": "s", "one_shot": "^", "random_mask": "x", "reinit": "v", "narrow": "D"}


def metric_label(stored: StoredRun, split: str) -> str:
    label = f"{split} {stored.metric.name.replace('_', ' ')}"
    unit = stored.task.unit(stored.metric.name, stored.settings)
    return f"{label} [{unit}]" if unit else label


def quality(runs: Sequence[Tables]) -> Iterator[Panel]:
    """Plot quality against each cost, for the runs with a complete round and the first one's metric."""
    labels = names([tables.stored for tables in runs])
    begun = [(label, tables) for label, tables in zip(labels, runs, strict=True) if len(tables.rounds)]
    if not begun:
        return
    first = begun[0][1]
    metric = first.stored.metric.name
    drawn = [(label, tables) for label, tables in begun if tables.stored.metric.name == metric]
    is_tested = all(tables.stored.summary.events["test"] for _, tables in drawn)
    y = f"test_{metric}" if is_tested else f"val_{metric}"
    y_label = metric_label(first.stored, "test" if is_tested else "validation")
    is_quantized = any(one.result.config.widths for one in first.stored.chain()[1:])
    for x in reversed(_COSTS) if is_quantized else _COSTS:  # the main figure first
        if all(tables.rounds[x].isna().all() for _, tables in drawn):
            continue
        x_label, about = _COSTS[x]
        caption = (
            f"Quality against {about}. Lines join each round to its parent, "
            "and the ring is the recommended one. "
            "Bars are 95% bootstrap intervals, or the spread of replicates where there are any."
        )
        made, axes = panel(f"quality_{x}", caption, x_label, y_label)
        for number, (label, tables) in enumerate(drawn):
            _draw_run(axes, tables, x, y, number, label if len(runs) > 1 else None)
        baseline = first.rounds[f"baseline_{y}"].iloc[0]
        if first.stored.task.draws_baseline and pd.notna(baseline):
            axes.axhline(baseline, color=GREY, linestyle="--", label=first.stored.task.baseline_name)
        if axes.dataLim.x1 > 3 * axes.dataLim.x0:
            logarithmic(axes, "x")
        legend(axes)
        yield made
    for way, columns in _LATENCIES.items():
        if any(column in ways(tables) for _, tables in drawn for column in columns.values()):
            yield _against_latency(drawn, way, y, y_label)


def fronts(tables: Tables) -> Iterator[Panel]:
    """Plot all trials and each round's Pareto front against each cost among the objectives."""
    stored, y = tables.stored, f"val_{tables.stored.metric.name}"
    for x in stored.settings.search.costs:
        trials = tables.trials.dropna(subset=[x, y]).sort_values(x)
        if trials.empty:
            continue
        caption = f"The trials' quality against its {x}. Filled marks are on their round's front."
        unit = "µs per event" if x.endswith("_us") else "bytes" if "bytes" in x else "count"
        made, axes = panel(f"front_{x}", caption, f"{x} [{unit}]", metric_label(stored, "validation"))
        for place, number in enumerate(drawn_rounds(tables) if len(tables.rounds) else [0]):
            own = trials[trials["round"] == number]
            front, line = own[own["pareto"]], LINES[place] if len(stored.settings.search.costs) == 1 else ""
            hollow = round_style(number, place, linestyle="", markerfacecolor="none", alpha=0.6, label=None)
            axes.plot(own[x], own[y], gid=f"round {number}, all", **hollow)
            filled = round_style(number, place, linestyle=line)
            axes.plot(front[x], front[y], drawstyle="steps-post", **filled)
        if 0 < 3 * axes.dataLim.x0 < axes.dataLim.x1:
            logarithmic(axes, "x")
        legend(axes)
        yield made


def _against_latency(drawn: list[tuple[str, Tables]], way: str, y: str, y_label: str) -> Panel:
    caption = f"Quality against measured time, {way}. Numbers are rounds. Level bars span its quartiles."
    columns = _LATENCIES[way]
    made, axes = panel(f"quality_{columns['--']}", caption, f"latency, {way} [µs]", y_label)
    for number, (label, tables) in enumerate(drawn):
        rounds, titles = tables.rounds, ways(tables)
        prefix = f"{label}: " if len(drawn) > 1 else ""
        for line, x in columns.items():
            if x not in titles:
                continue
            spread = [rounds[x] - rounds[f"{x}_low"], rounds[f"{x}_high"] - rounds[x]]
            axes.errorbar(
                rounds[x],
                rounds[y],
                xerr=np.abs(spread),
                fmt=f"o{line}" if line == "-" else "s",  # a general runtime's rounds lie in no order
                color=f"C{number}" if len(drawn) > 1 or line == "-" else "C1",
                capsize=2,
                elinewidth=0.8,
                label=prefix + titles[x].removesuffix(", singly"),
            )
            for _, row in rounds[rounds["round"].isin(_numbered(tables))].dropna(subset=x).iterrows():
                place = (row[x], row[y])
                axes.annotate(row["round"], place, (3, 3), textcoords="offset points", fontsize=7)
    if axes.dataLim.x1 > 5 * axes.dataLim.x0:
        logarithmic(axes, "x")
    else:
        axes.set_xlim(0, 1.15 * axes.dataLim.x1)  # from zero, so that noise looks as small as it is
        axes.locator_params("x", nbins=5)
    axes.margins(y=0.12)
    legend(axes)
    return made


def drawn_rounds(tables: Tables) -> list[int]:
    sizes = tables.rounds["nonzero_weights"].tolist()
    return rounds_to_draw(sizes, tables.stored.featured().experiment.round)


def _numbered(tables: Tables) -> list[int]:
    """Return the rounds whose points are labelled with their number."""
    return tables.rounds["round"].tolist() if len(tables.rounds) <= _MOST_NUMBERED else drawn_rounds(tables)


def _draw_run(axes: Axes, tables: Tables, x: str, y: str, number: int, label: str | None) -> None:
    """Draw a run's rounds and controls: in one colour if it has a label, else in one for each control."""
    chain, prefix = tables.replicates, f"{label}: " if label else ""
    colour, marker, line = f"C{number}", MARKERS[number % len(MARKERS)], LINES[number % len(LINES)]
    _points(axes, chain, x, y, marker=marker, color=colour, label=f"{prefix}pruning rounds")
    places = chain.groupby("round")[[x, y, "parent"]].mean()
    for round_, place in places.iterrows():
        if pd.notna(place["parent"]):
            ends = places.loc[[place["parent"], round_], [x, y]].to_numpy().T
            axes.plot(*ends, color=colour, linestyle=line)
        if label is None and place[[x, y]].notna().all() and round_ in _numbered(tables):
            axes.annotate(str(round_), (place[x], place[y]), (4, 4), textcoords="offset points", fontsize=7)
    if label is None and x in tables.stored.settings.search.budget:
        axes.axvline(tables.stored.settings.search.budget[x], color="black", linestyle=":", label="budget")
    for k, (kind, table) in enumerate(tables.controls.groupby("control")):
        hollow = {"marker": _CONTROL_MARKERS[kind], "markerfacecolor": "none", "markersize": 5}
        _points(axes, table, x, y, color=colour if label else f"C{k + 1}", label=f"{prefix}{kind}", **hollow)
    best = chain[chain["round"] == tables.stored.recommended()]
    axes.plot(best[x].mean(), best[y].mean(), "o", markersize=10, markerfacecolor="none", color="black")


def _points(axes: Axes, table: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """Draw a point for each round, with the spread of its replicates or else its bootstrap interval."""
    groups = table.dropna(subset=x).groupby("round")  # a round in float has no bit operations
    if not len(groups):
        return
    middle = groups[y].mean()
    if groups.size().max() > 1:
        errors = groups[y].std().fillna(0).to_numpy()
    elif f"{y}_low" in table:
        errors = np.maximum([middle - groups[f"{y}_low"].mean(), groups[f"{y}_high"].mean() - middle], 0)
    else:
        errors = None
    axes.errorbar(groups[x].mean(), middle, errors, linestyle="", capsize=2, elinewidth=0.8, **style)
