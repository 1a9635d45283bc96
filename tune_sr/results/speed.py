"""Summarise the measured latencies in sentences and in a short table."""

import pandas as pd

from tune_sr.results.tables import Tables

_NOTICEABLY_SLOWER = 1.1


def ways(tables: Tables) -> dict[str, str]:
    """Return the latency columns that hold numbers, each with a title that names its runtime."""
    costs = tables.stored.costs
    if costs is None or tables.rounds.empty:
        return {}
    titles = {
        "latency_us": costs.runtime,
        "latency_single_us": f"{costs.runtime}, singly",
        "latency_c_us": "C",
        "latency_c_single_us": "C, singly",
    }
    return {column: title for column, title in titles.items() if tables.rounds[column].notna().any()}


def caption(tables: Tables) -> str:
    costs = tables.stored.costs
    assert costs is not None
    return f"µs for each event, in batches of {costs.batch} and singly, and the speed-up over the dense round"


def microseconds(value: float) -> str:
    return format(value, ".3g" if value < 900 else ",.0f")


def speed_table(tables: Tables, *, quartiles: bool) -> pd.DataFrame:
    """Return the latencies as a table of strings, which is empty until the rounds have been timed."""
    columns, lines = ways(tables), []
    if not columns:
        return pd.DataFrame()
    dense = tables.rounds.iloc[0]
    for _, row in tables.rounds.iterrows():
        line = {"round": f"{row['round']}{'*' if row['recommended'] else ''}"}
        for column, title in columns.items():
            line[title] = _latency(row, column, dense[column], quartiles=quartiles)
        lines.append(line)
    return pd.DataFrame(lines)


def _latency(row: pd.Series, column: str, dense: float, *, quartiles: bool) -> str:
    if pd.isna(row[column]):
        return ""
    text = microseconds(row[column])
    if pd.notna(dense):
        text += f" ({dense / row[column]:.1f}×)"
    if quartiles:
        text += f" [{microseconds(row[f'{column}_low'])}, {microseconds(row[f'{column}_high'])}]"
    return text


def cautions(tables: Tables) -> list[str]:
    costs, pruning, found = tables.stored.costs, tables.stored.settings.pruning, []
    columns = ways(tables)
    for column in [name for name in ("latency_us", "latency_c_us") if name in columns]:
        if slower := _slower_than_dense(tables.rounds, column):
            subject = f"Round {slower[0]} is" if len(slower) == 1 else f"Rounds {', '.join(slower)} are"
            found.append(f"{subject} slower than the dense round in {columns[column]}.")
    if found and pruning.structured and pruning.multiple_of == 1:
        found[-1] += " Odd widths are slow: try pruning.multiple_of: 16."
    if costs and costs.why_no_c:
        found.append(f"The C latencies are empty, since {costs.why_no_c}.")
    return found


def _slower_than_dense(rounds: pd.DataFrame, column: str) -> list[str]:
    """Return the rounds that are over 10% slower than the dense one, with quartiles that do not overlap."""
    dense = rounds.iloc[0]
    is_slower = rounds[column] > _NOTICEABLY_SLOWER * dense[column]
    is_apart = rounds[f"{column}_low"] > dense[f"{column}_high"]
    return [str(number) for number in rounds["round"][is_slower & is_apart]]
