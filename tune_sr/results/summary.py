"""The rounds in words and in short tables, for the terminal and the report alike."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from tune_sr.results import Results
from tune_sr.spec.flat import differing, flatten


def number(value: Any, form: str = ".4g") -> str:
    return "" if pd.isna(value) else format(value, form)


def metric_value(value: Any, sign: str = "") -> str:
    return number(
        value, f"{sign}.4f" if pd.notna(value) and (not value or 1e-4 <= abs(value) < 100) else f"{sign}.3g"
    )


def _with_interval(row: pd.Series, name: str, sign: str = "") -> str:
    if pd.isna(row[name]):
        return ""
    value, low, high = (metric_value(row[name + end], sign) for end in ("", "_low", "_high"))
    return f"{value} [{low}, {high}]"


def names(runs: Sequence[Results]) -> list[str]:
    """The folders' names, or their whole locations where those would be equal."""
    short = [PurePosixPath(results._run.location).name for results in runs]
    return short if len(set(short)) == len(short) else [results._run.location for results in runs]


def rounds_table(results: Results, *, wide: bool) -> pd.DataFrame:
    """Strings, under the baseline's row. The narrow form fits a terminal."""
    metric, rows = results._settings.metric, []
    val, test = f"val_{metric}", f"test_{metric}"
    for _, row in results.rounds.iterrows():
        line = {
            "round": f"{row['round']}{'*' if row['recommended'] else ''}",
            "sparsity": f"{row['sparsity']:.1%}",
            "nonzero weights": f"{row['nonzero_weights']:,}",
            val: metric_value(row[val]),
            test: _with_interval(row, test) if wide else metric_value(row[test]),
        }
        if f"{test}_mean" in row:
            spread = metric_value(row[f"{test}_std"])
            line["test, replicates"] = metric_value(row[f"{test}_mean"]) + (f" ± {spread}" if spread else "")
        if wide:
            line["test, minus dense"] = _with_interval(row, f"{test}_diff", "+") if row["round"] else ""
            line["parameters"] = f"{row['parameters']:,}"
            line |= {
                "MACs, dense": f"{row['macs_dense']:,.0f}",
                "MACs, effective": f"{row['macs_effective']:,.0f}",
            }
            line |= {
                "bytes": number(row["export_bytes"], ",.0f"),
                "compressed": number(row["export_bytes_compressed"], ",.0f"),
            }
        middle, low, high = (
            number(row[f"latency_us{end}"], ".3g" if row["latency_us"] < 900 else ",.0f")
            for end in ("", "_low", "_high")
        )
        line["µs/event"] = f"{middle} [{low}, {high}]" if wide and middle else middle
        rows.append(line)
    if rows and (baseline := results._baseline):
        values = {f"{split}_{metric}": metric_value(baseline[split].get(metric)) for split in ("val", "test")}
        rows.insert(
            0, dict.fromkeys(rows[0], "") | {"round": baseline["name"], "nonzero weights": "0"} | values
        )
    return pd.DataFrame(rows)


def controls_table(results: Results) -> pd.DataFrame:
    metric, rows = results._settings.metric, []
    for _, row in results.controls.iterrows():
        rows.append(
            ({"replicate": row["replicate"]} if results._settings.replicates > 1 else {})
            | {
                "round": row["round"],
                "control": row["control"],
                "nonzero weights": f"{row['nonzero_weights']:,}",
            }
            | {name: metric_value(row[name]) for name in (f"val_{metric}", f"test_{metric}")}
            | {"test, minus the round's": _with_interval(row, f"test_{metric}_diff_to_round", "+")}
        )
    return pd.DataFrame(rows)


def verdict(results: Results) -> str:
    """Which round to ship, in one sentence."""
    table, settings = results.rounds, results._settings
    if table.empty:
        return "No round is complete yet."
    best, dense = table[table["recommended"]].iloc[0], table.iloc[0]
    split = "test" if pd.notna(best[f"test_{settings.metric}"]) else "val"
    column = f"{split}_{settings.metric}"
    quality = (
        f"{'test' if split == 'test' else 'validation'} {settings.metric.replace('_', ' ')} "
        f"{metric_value(best[column])}"
    )
    if split == "test":
        quality += (
            f" (95% interval {metric_value(best[f'{column}_low'])} to {metric_value(best[f'{column}_high'])})"
        )
    others = [f"{metric_value(dense[column])} for the dense network"] if best["round"] else []
    if pd.notna(best[f"baseline_{column}"]):
        others.append(f"{metric_value(best[f'baseline_{column}'])} for the {results._baseline['name']}")
    size = f"{best['sparsity']:.1%} sparse" if best["round"] else "dense"
    against = f", against {' and '.join(others)}" if others else ""
    lead = "Recommended" if results._finished else "Recommended so far"
    return (
        f"{lead}: round {best['round']}, with {best['nonzero_weights']:,} nonzero weights ({size}) and "
        f"{quality}{against}."
    )


def cautions(results: Results) -> list[str]:
    found = []
    if not results._finished:
        counts = results.trials["status"].value_counts()
        tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "none yet"
        found.append(f"This search is running or was interrupted. Its trials so far: {tally}.")
    metric, sign = results._settings.metric, results._settings.sign
    for _, row in results.rounds[results.rounds["recommended"].astype(bool)].iterrows():
        if sign * row[f"val_{metric}"] >= sign * row[f"baseline_val_{metric}"]:
            found.append(
                f"The recommended round is no better than the {results._baseline['name']} on validation data."
            )
    return found


def differences(runs: Sequence[Results]) -> list[str]:
    """The settings in which the runs differ."""
    flats = [flatten(results._header["space"], names=False) for results in runs]
    labels = names(runs)
    return [
        f"{key}: "
        + "; ".join(f"{flat.get(key)} in {label}" for label, flat in zip(labels, flats, strict=True))
        for key in differing(flats)
    ]


def incomparable(runs: Sequence[Results]) -> list[str]:
    """Why the runs' numbers cannot be set side by side."""

    def data(results: Results) -> dict[str, Any]:
        own = {
            name: (s.dataset, results._header["code"][s.dataset.name]["files"])
            for name, s in results._settings.data.samples().items()
            if s.dataset
        }
        return own | {
            key: digest for key, digest in results._header["digests"].items() if key.startswith("data")
        }

    checks: dict[str, list[Any]] = {
        "the data": [data(results) for results in runs],
        "the splits into training, validation and test events": [
            results._facts.split_digest for results in runs
        ],
        "the metrics": [results._settings.metric for results in runs],
    }
    return [
        f"Warning: {what} differ between these runs, so their numbers are not comparable."
        for what, values in checks.items()
        if any(value != values[0] for value in values)
    ]
