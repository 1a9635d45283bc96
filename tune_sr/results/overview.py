"""Summarise the rounds in sentences and short tables, for the terminal and the report."""

from typing import Any

import numpy as np
import pandas as pd

from tune_sr.errors import listing
from tune_sr.results import speed
from tune_sr.results.intervals import central
from tune_sr.results.recommendation import MORE_EVENTS, TOO_FEW_EVENTS
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables
from tune_sr.spec.settings import GATE_COSTS
from tune_sr.store.run import Winner

_MANY_UNPRUNABLE = 0.1  # of all weights
_LONGER = "† "


def number(value: Any, form: str = ".4g") -> str:
    return "" if pd.isna(value) else format(value, form)


def metric_value(value: Any, sign: str = "") -> str:
    if pd.isna(value):
        return ""
    if 100 <= abs(value) < 1e6:
        return format(value, f"{sign}.1f")
    fits_four_decimals = value == 0 or 1e-4 <= abs(value) < 100
    return format(value, f"{sign}.4f" if fits_four_decimals else f"{sign}.3g")


def with_interval(row: pd.Series, name: str, sign: str = "") -> str:
    if pd.isna(row[name]):
        return ""
    value, low, high = (metric_value(row[name + end], sign) for end in ("", "_low", "_high"))
    return f"{value} [{low}, {high}]"


def _round_line(stored: StoredRun, row: pd.Series, mark: str, wide: bool, unprunable: bool) -> dict[str, str]:
    settings, val, test = stored.settings, f"val_{stored.metric.name}", f"test_{stored.metric.name}"
    line = {
        "round": f"{row['round']}{'*' if row['recommended'] else ''}",
        **({"parent": number(row["parent"], ".0f")} if settings.pruning.is_auto else {}),
        "sparsity": f"{row['sparsity']:.1%}",
        "nonzero weights": f"{row['nonzero_weights']:,}",
    }
    if unprunable:
        line["unprunable"] = number(row["unprunable_weights"], ",.0f")
    if settings.quantization:
        line["bops"] = number(row["bops"], ",.0f")
    if settings.counts_gates:
        line |= {"luts": number(row["luts"], ",.0f"), "cycles": number(row["latency_cycles"], ".0f")}
    for name in settings.search.budget if not wide else ():
        if name not in ("nonzero_weights", "bops", *GATE_COSTS):
            line[name] = number(row[name], ",.0f" if row[name] >= 100 else ".3g")
    line["epochs"] = str(row["cumulative_epochs"])
    line[val] = metric_value(row[val])
    line[test] = mark + (with_interval(row, test) if wide else metric_value(row[test]))
    if f"{test}_mean" in row:
        mean, spread = metric_value(row[f"{test}_mean"]), metric_value(row[f"{test}_std"])
        line["test, replicates"] = f"{mean} ± {spread}" if spread else mean
    if wide:
        line["test, minus dense"] = with_interval(row, f"{test}_diff", "+") if row["round"] else ""
        line["parameters"] = f"{row['parameters']:,}"
        line["MACs, dense"] = f"{row['macs_dense']:,.0f}"
        line["MACs, effective"] = f"{row['macs_effective']:,.0f}"
        line["bytes"] = number(row["export_bytes"], ",.0f")
        line["compressed"] = number(row["export_bytes_compressed"], ",.0f")
        line["µs/event"] = "" if pd.isna(row["latency_us"]) else speed.microseconds(row["latency_us"])
    return line


def _beats_dense_by_longer_training(tables: Tables) -> pd.Series:
    """Return, for each round, whether it is better than the dense one and has also trained for longer."""
    rounds, metric = tables.rounds, tables.stored.metric
    if rounds.empty:
        return pd.Series(dtype=bool)
    split = "test" if tables.stored.summary.events["test"] else "val"
    scores = rounds[f"{split}_{metric.name}"].map(metric.score)
    return (scores < scores[0]) & (rounds["cumulative_epochs"] > rounds["cumulative_epochs"][0])


def rounds_table(tables: Tables, *, wide: bool) -> pd.DataFrame:
    """Return the baseline and the rounds as a table of strings. The narrow form fits a terminal."""
    metric, baseline = tables.stored.metric.name, tables.stored.baseline
    unprunable, longer = bool(_unprunable(tables)), _beats_dense_by_longer_training(tables)
    marks = [_LONGER if one else "" for one in longer]
    rows = tables.rounds.iterrows()
    lines = [_round_line(tables.stored, row, marks[row["round"]], wide, unprunable) for _, row in rows]
    if lines and baseline and pd.notna(baseline.val.get(metric)):
        line = dict.fromkeys(lines[0], "") | {"round": baseline.name, "nonzero weights": "0"}
        line[f"val_{metric}"] = metric_value(baseline.val.get(metric))
        line[f"test_{metric}"] = metric_value(baseline.test.get(metric))
        lines.insert(0, line)
    return pd.DataFrame(lines)


def controls_table(tables: Tables) -> pd.DataFrame:
    metric, lines = tables.stored.metric.name, []
    for _, row in tables.controls.iterrows():
        line = {"replicate": row["replicate"]} if tables.stored.settings.replicates > 1 else {}
        line["round"] = row["round"]
        line["control"] = row["control"]
        line["nonzero weights"] = f"{row['nonzero_weights']:,}"
        line["epochs"] = str(row["cumulative_epochs"])
        line[f"val_{metric}"] = metric_value(row[f"val_{metric}"])
        line[f"test_{metric}"] = metric_value(row[f"test_{metric}"])
        line["test, minus the round's"] = with_interval(row, f"test_{metric}_diff_to_round", "+")
        lines.append(line)
    return pd.DataFrame(lines)


def featured_row(tables: Tables) -> tuple[pd.Series, str]:
    """Return the featured round's row, and its metric's column: the test one if it has a value there."""
    row, metric = tables.rounds.iloc[tables.stored.featured().experiment.round], tables.stored.metric.name
    return row, f"test_{metric}" if pd.notna(row[f"test_{metric}"]) else f"val_{metric}"


def in_words(column: str) -> str:
    """Spell out a metric's column, so that val_roc_auc becomes "validation roc auc"."""
    split, _, metric = column.partition("_")
    return f"{'validation' if split == 'val' else split} {metric.replace('_', ' ')}"


def against(tables: Tables, row: pd.Series, column: str) -> str:
    """Return the clause that gives the dense round's and the baseline's values in a metric's column."""
    others = [f"{metric_value(tables.rounds[column][0])} for the dense network"] if row["round"] else []
    if tables.stored.baseline and pd.notna(row[f"baseline_{column}"]):
        others.append(f"{metric_value(row[f'baseline_{column}'])} for the {tables.stored.baseline.name}")
    return f", against {' and '.join(others)}" if others else ""


def _is_within_chance(stored: StoredRun, winner: Winner) -> bool:
    """Say whether the paired interval of a winner's gain over the baseline on test events reaches zero."""
    assert stored.baseline is not None
    own, other = (
        np.array([stored.metric.score(value) for value in scores.resampled], float)
        for scores in (winner.result, stored.baseline)
    )
    return central(other - own)[0] <= 0


def baseline_failure(stored: StoredRun) -> list[str]:
    """Return the sentence that opens the verdict if the network is not shown to beat the baseline.

    Test events may cast this doubt, but they choose no round.
    """
    if not stored.baseline:
        return []
    bar, best = stored.quality_bar(), stored.featured()
    baseline = f"the baseline, the {stored.baseline.name}"
    if bar.has_no_gain(bar.dense):
        return [f"The dense network is no better than {baseline}, on validation events."]
    if stored.recommended() is None:
        return []
    if bar.has_no_gain(best):
        return [f"The recommended round is no better than {baseline}, on validation events."]
    if not _is_within_chance(stored, best):
        return []
    network = "dense network" if _is_within_chance(stored, bar.dense) else "recommended round"
    return [f"The {network} does not beat {baseline}: on test events it is not significantly better."]


def verdict(tables: Tables) -> str:
    """Say which round to ship, after saying so if the network has not beaten the baseline."""
    if tables.rounds.empty:
        return "No round is complete yet."
    return " ".join([*baseline_failure(tables.stored), _recommendation(tables)])


def _recommendation(tables: Tables) -> str:
    if tables.stored.recommended() is None:
        return tables.stored.over_budget()
    stored, (best, column) = tables.stored, featured_row(tables)
    quality = f"{in_words(column)} {metric_value(best[column])}"
    if low := metric_value(best.get(f"{column}_low")):
        quality += f" (95% interval {low} to {metric_value(best[f'{column}_high'])})"
    size = f"{best['sparsity']:.1%} sparse" if best["round"] else "dense"
    if pd.notna(best["luts"]):
        size += f", an estimated {best['luts']:,.0f} look-up tables"
    elif pd.notna(best["bops"]):
        size += f", an estimated {best['bops']:,.0f} bit operations"
    lead = "Recommended" if stored.finished else "Recommended so far"
    if stored.settings.search.budget:
        lead += " within the budget"
    return (
        f"{lead}: round {best['round']}, with {best['nonzero_weights']:,} nonzero weights ({size}) and "
        f"{quality}{against(tables, best, column)}."
    )


def unprunable_caution(unprunable: dict[str, int], weights: int) -> list[str]:
    """Return a warning if the weights that cannot be pruned are a large part of all weights."""
    count = sum(unprunable.values())
    if not count or count < _MANY_UNPRUNABLE * weights:
        return []
    largest = listing(sorted(unprunable, key=lambda name: -unprunable[name]), 3)
    return [
        f"{count / weights:.1%} of the weights ({count:,} of {weights:,}) cannot be pruned, and sparsity "
        f"counts only the others. They are in {largest}."
    ]


def _unprunable(tables: Tables) -> list[str]:
    if len(tables.rounds) < 2:
        return []
    dense = tables.stored.winner(0).result
    return unprunable_caution(dense.unprunable or {}, sum(size for _, size in dense.layers.values()))


def _doubts(stored: StoredRun) -> list[str]:
    """Return what speaks against the recommended round, or keeps a smaller one from being recommended."""
    bar, best, found = stored.quality_bar(), stored.featured(), []
    if bar.has_too_few_events and not stored.settings.search.budget and len(stored.chain()) > 1:
        found.append(f"No pruned round is recommended, as {TOO_FEW_EVENTS}. {MORE_EVENTS}")
    if stored.settings.search.budget and not (bar.only_dense_passes or bar.keeps_quality(best)):
        found.append(
            "It meets the budget, but is further behind the dense network than pruning.tolerance "
            "and pruning.kept_gain allow."
        )
    return found


def _has_short_controls(tables: Tables) -> bool:
    """Say whether a control has had fewer epochs in all than the round that it answers."""
    if tables.controls.empty:
        return False
    pairs = tables.controls.merge(tables.replicates, on=["replicate", "round"], suffixes=("", "_of_round"))
    return bool((pairs["cumulative_epochs"] < pairs["cumulative_epochs_of_round"]).any())


def cautions(tables: Tables) -> list[str]:
    stored, found = tables.stored, []
    if not stored.finished:
        counts = tables.trials["status"].value_counts()
        tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "none yet"
        found.append(f"This search is running or was interrupted. Its trials so far: {tally}.")
    if tables.rounds["recommended"].any():
        found += _doubts(stored)
    if _beats_dense_by_longer_training(tables).any():
        found.append(
            "† Better than the dense round, but trained for longer. "
            "The control dense_longer tells the two apart."
        )
    if _has_short_controls(tables):
        found.append("Some controls have trained for fewer epochs than their rounds, which flatters pruning.")
    if len(tables.rounds):
        found += stored.task.remarks(stored.summary, stored.featured().result.details)
    return found + _unprunable(tables) + speed.cautions(tables)
