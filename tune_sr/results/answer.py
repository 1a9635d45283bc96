"""What opens a report: which round to ship, what it costs and saves, and how sure that is."""

import pandas as pd

from tune_sr.results import speed
from tune_sr.results.overview import baseline_failure, metric_value, verdict
from tune_sr.results.recommendation import TOO_FEW_EVENTS
from tune_sr.results.tables import Tables


def answer(tables: Tables) -> list[str]:
    stored = tables.stored
    if tables.rounds.empty:
        return [verdict(tables)]
    row = tables.rounds.iloc[stored.featured().experiment.round]
    split = "test" if pd.notna(row[f"test_{stored.metric.name}"]) else "val"
    return [
        *baseline_failure(stored),
        _which(tables, row),
        _costs_and_saves(tables, row, split),
        _how_sure(tables, row, split),
    ]


def _which(tables: Tables, row: pd.Series) -> str:
    stored = tables.stored
    if not row["recommended"]:
        return stored.over_budget().replace(". The", "; the")
    lead = f"Recommended{'' if stored.finished else ' so far'}: round {row['round']}"
    bar, pruning = stored.quality_bar(), stored.settings.pruning
    if bar.only_dense_passes and not row["round"]:
        return f"{lead}, the dense network, as it has no gain for a smaller one to keep."
    if stored.settings.search.budget:
        return f"{lead}, the best within the budget on validation events."
    if bar.has_too_few_events and len(tables.rounds) > 1:
        return f"{lead}, the dense network, as {TOO_FEW_EVENTS}."
    margin = f"within {100 * pruning.tolerance:g}% of"
    gain = f"keeps {100 * pruning.kept_gain:g}% of its gain over the baseline"
    if stored.metric.has_blind_spot:
        gain += " and most of its gain in the loss"
    if row["round"]:
        keeping = f" that {gain}," if bar.uses_baseline else ""
        return f"{lead}, the smallest network {margin} the dense one{keeping} on validation events."
    if len(tables.rounds) == 1:
        return f"{lead}, the dense network."
    return f"{lead}, the dense network, as no other is {margin} it{f' and {gain}' * bar.uses_baseline}."


def _costs_and_saves(tables: Tables, row: pd.Series, split: str) -> str:
    stored, dense = tables.stored, tables.rounds.iloc[0]
    column = f"{split}_{stored.metric.name}"
    sizes = [f"{row['nonzero_weights']:,} nonzero weights"]
    if row["round"] and row["nonzero_weights"]:
        sizes[0] += f" ({dense['nonzero_weights'] / row['nonzero_weights']:.3g} times fewer)"
    if pd.notna(row["bops"]):
        sizes.append(f"an estimated {row['bops']:,.0f} bit operations")
    ways = speed.ways(tables)
    timed = next(
        (name for name in ("latency_c_us", "latency_us") if name in ways and pd.notna(row[name])), None
    )
    if timed:
        gain = f" ({dense[timed] / row[timed]:.1f} times the dense speed)" if row["round"] else ""
        sizes.append(f"{speed.microseconds(row[timed])} µs for an event in {ways[timed]}{gain}")
    others = [f"{metric_value(dense[column])} for the dense network"] if row["round"] else []
    if stored.baseline and pd.notna(row[f"baseline_{column}"]):
        others.append(f"{metric_value(row[f'baseline_{column}'])} for the {stored.baseline.name}")
    quality = f"{'test' if split == 'test' else 'validation'} {stored.metric.name.replace('_', ' ')}"
    against = f", against {' and '.join(others)}" if others else ""
    return f"It takes {' and '.join(sizes)}, and its {quality} is {metric_value(row[column])}{against}."


def _how_sure(tables: Tables, row: pd.Series, split: str) -> str:
    stored, column = tables.stored, f"test_{tables.stored.metric.name}"
    if split != "test":
        cause = (
            "It is undefined on the test events"
            if stored.summary.events["test"]
            else "There are no test events"
        )
        return f"{cause}, so this has no interval, and is too good by having been chosen on the same events."
    if pd.isna(row[f"{column}_low"]):
        return "The test events are too few for an interval."
    events = f"On {stored.summary.events['test']:,} test events"
    if row["round"]:
        low, high = row[f"{column}_diff_low"], row[f"{column}_diff_high"]
        interval = (
            f"the difference from the dense network lies between {metric_value(low, '+')} and "
            f"{metric_value(high, '+')}"
        )
        longer = f"{row['cumulative_epochs']} epochs in all against {tables.rounds['cumulative_epochs'][0]}"
        interval += f" (95%, paired), after {longer}"
    else:
        interval = (
            f"it lies between {metric_value(row[f'{column}_low'])} and "
            f"{metric_value(row[f'{column}_high'])} (95%)"
        )
    spread = row.get(f"{column}_std")
    luck = (
        "the luck of one training is not included"
        if pd.isna(spread)
        else f"{row['replicates']} trainings scatter by {metric_value(spread)}"
    )
    return f"{events}, {interval}; {luck}."
