"""Write the report's opening: which round to ship, what it costs and saves, and how sure that is."""

import pandas as pd

from tune_sr.results import speed
from tune_sr.results.overview import against, baseline_failure, featured_row, in_words, metric_value, verdict
from tune_sr.results.recommendation import TOO_FEW_EVENTS
from tune_sr.results.tables import Tables


def answer(tables: Tables) -> list[str]:
    if tables.rounds.empty:
        return [verdict(tables)]
    row, column = featured_row(tables)
    sentences = [_which(tables, row), _costs_and_saves(tables, row, column), _how_sure(tables, row, column)]
    return baseline_failure(tables.stored) + sentences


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
        luck = (
            f", allowing {metric_value(row['selection_bias'])} for the luck of the dense round's many trials"
        )
        allowing = luck if row["selection_bias"] else ""
        return f"{lead}, the smallest network {margin} the dense one{keeping} on validation events{allowing}."
    if len(tables.rounds) == 1:
        return f"{lead}, the dense network."
    return f"{lead}, the dense network, as no other is {margin} it{f' and {gain}' * bar.uses_baseline}."


def _costs_and_saves(tables: Tables, row: pd.Series, column: str) -> str:
    dense = tables.rounds.iloc[0]
    sizes = [f"{row['nonzero_weights']:,} nonzero weights"]
    if row["round"] and row["nonzero_weights"]:
        sizes[0] += f" ({dense['nonzero_weights'] / row['nonzero_weights']:.3g} times fewer)"
    if pd.notna(row["luts"]):
        sizes.append(f"an estimated {row['luts']:,.0f} look-up tables in {row['latency_cycles']:.0f} cycles")
    elif pd.notna(row["bops"]):
        sizes.append(f"an estimated {row['bops']:,.0f} bit operations")
    ways = speed.ways(tables)
    timed = next(
        (name for name in ("latency_c_us", "latency_us") if name in ways and pd.notna(row[name])), None
    )
    if timed:
        gain = f" ({dense[timed] / row[timed]:.1f} times the dense speed)" if row["round"] else ""
        sizes.append(f"{speed.microseconds(row[timed])} µs for an event in {ways[timed]}{gain}")
    quality = f"{in_words(column)} is {metric_value(row[column])}{against(tables, row, column)}"
    return f"It takes {' and '.join(sizes)}, and its {quality}."


def _how_sure(tables: Tables, row: pd.Series, column: str) -> str:
    events = tables.stored.summary.events["test"]
    if column.startswith("val_"):
        cause = "It is undefined on the test events" if events else "There are no test events"
        return f"{cause}, so this has no interval, and is too good by having been chosen on the same events."
    if pd.isna(row[f"{column}_low"]):
        return "The test events are too few for an interval."
    if row["round"]:
        low, high = (metric_value(row[f"{column}_diff_{end}"], "+") for end in ("low", "high"))
        longer = f"{row['cumulative_epochs']} epochs in all against {tables.rounds['cumulative_epochs'][0]}"
        interval = f"the difference from the dense network lies between {low} and {high} (95%, paired)"
        interval += f", after {longer}"
    else:
        low, high = (metric_value(row[f"{column}_{end}"]) for end in ("low", "high"))
        interval = f"it lies between {low} and {high} (95%)"
    spread = row.get(f"{column}_std")
    luck = "the luck of one training is not included"
    if not pd.isna(spread):
        luck = f"{row['replicates']} trainings scatter by {metric_value(spread)}"
    return f"On {events:,} test events, {interval}; {luck}."
