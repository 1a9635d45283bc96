"""From the store's records to pandas tables. docs/results.md lists the columns."""

import json
from typing import Any

import numpy as np
import pandas as pd

from tune_sr.spec.flat import flatten
from tune_sr.spec.settings import Settings
from tune_sr.store.records import TrialRecord
from tune_sr.store.run import Experiment

Winners = list[tuple[Experiment, dict[str, Any]]]
Records = list[tuple[Experiment, TrialRecord]]

_COSTS = ("export_bytes", "export_bytes_compressed", "latency_us", "latency_us_low", "latency_us_high")


def leading(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The table with these columns first, also when it has no rows."""
    return table.reindex(columns=list(dict.fromkeys([*columns, *table.columns])))


def recommended(chain: Winners, settings: Settings) -> int:
    """The sparsest round whose validation metric is within the tolerance of the dense winner's."""
    dense = chain[0][1]["val"][settings.metric]
    return max(
        one.round for one, result in chain if settings.within_tolerance(result["val"][settings.metric], dense)
    )


def hyperparameters(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: json.dumps(value) if isinstance(value, list | dict) else value
        for key, value in flatten(config).items()
    }


def _number(value: float | None) -> float:
    return np.nan if value is None else value


def _interval(name: str, resampled: np.ndarray) -> dict[str, float]:
    defined = resampled[np.isfinite(resampled)]
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (np.nan, np.nan)
    return {f"{name}_low": low, f"{name}_high": high}


def _difference(name: str, result: dict[str, Any], other: dict[str, Any], metric: str) -> dict[str, float]:
    own, others = (_number(one["test"].get(metric)) for one in (result, other))
    paired = np.array(result["resampled"], float) - np.array(other["resampled"], float)
    return {name: own - others} | _interval(name, paired)


def _row(
    experiment: Experiment, result: dict[str, Any], dense: dict[str, Any], metric: str, costs: dict[str, Any]
) -> dict[str, Any]:
    measured = costs.get("experiments", {}).get(experiment.name, {})
    measured = measured if measured.get("sha256") == result["checkpoint"]["sha256"] else {}
    physics = result["details"].get("physics", {}) if result["test"] else {}
    return (
        {"round": experiment.round}
        | {name: result[name] for name in ("sparsity", "nonzero_weights", "trial", "epoch")}
        | {f"{split}_{metric}": _number(result[split].get(metric)) for split in ("val", "test")}
        | _interval(f"test_{metric}", np.array(result["resampled"], float))
        | _difference(f"test_{metric}_diff", result, dense, metric)
        | {name: result[name] for name in ("parameters", "macs_dense", "macs_effective")}
        | {name: _number(measured.get(name)) for name in _COSTS}
        | {f"val_{name}": _number(value) for name, value in result["val"].items()}
        | {f"test_{name}": _number(value) for name, value in (result["test"] | physics).items()}
    )


def rounds(
    chain: Winners, settings: Settings, baseline: dict[str, Any], costs: dict[str, Any]
) -> pd.DataFrame:
    metric = settings.metric
    base = {
        f"baseline_{split}_{metric}": _number(baseline.get(split, {}).get(metric))
        for split in ("val", "test")
    }
    rows = [
        _row(experiment, result, chain[0][1], metric, costs)
        | base
        | {"recommended": experiment.round == recommended(chain, settings)}
        | hyperparameters(result["config"])
        for experiment, result in chain
    ]
    first = (
        "round",
        "sparsity",
        "nonzero_weights",
        "trial",
        "epoch",
        f"val_{metric}",
        f"test_{metric}",
        "recommended",
    )
    return leading(pd.DataFrame(rows), *first)


def with_spread(table: pd.DataFrame, replicates: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    if settings.replicates == 1 or table.empty:
        return table
    groups = replicates.groupby("round")
    columns = {"replicates": groups.size()}
    for name in (f"val_{settings.metric}", f"test_{settings.metric}"):
        columns |= {f"{name}_mean": groups[name].mean(), f"{name}_std": groups[name].std()}
    return table.join(pd.DataFrame(columns), on="round")


def controls(winners: Winners, settings: Settings, costs: dict[str, Any]) -> pd.DataFrame:
    chains = {(one.replicate, one.round): result for one, result in winners if not one.control}
    metric = settings.metric
    rows = [
        {"control": one.control, "replicate": one.replicate}
        | _row(one, result, chains[one.replicate, 0], metric, costs)
        | _difference(f"test_{metric}_diff_to_round", result, chains[one.replicate, one.round], metric)
        | hyperparameters(result["config"])
        for one, result in winners
        if one.control
    ]
    first = (
        "control",
        "replicate",
        "round",
        "sparsity",
        "nonzero_weights",
        f"val_{metric}",
        f"test_{metric}",
    )
    return leading(pd.DataFrame(rows), *first)


def trials(records: Records, settings: Settings, *, extra: bool = False) -> pd.DataFrame:
    metric, rows = f"val_{settings.metric}", []
    for experiment, record in records:
        # What a trial reached before it diverged or failed stays in `epochs`, and does not rank it.
        best = (
            record.best(settings.metric, settings.sign)
            if record.status not in ("diverged", "failed")
            else None
        )
        rows.append(
            ({"replicate": experiment.replicate, "control": experiment.control} if extra else {})
            | {
                "round": experiment.round,
                "trial": record.number,
                "status": record.status,
                "epochs": len(record.epochs),
            }
            | {"best_epoch": best["epoch"] if best else np.nan, metric: best[metric] if best else np.nan}
            | {"node": record.node, "seconds": record.seconds, "reason": record.reason}
            | hyperparameters(record.config)
        )
    first = ("round", "trial", "status", "epochs", "best_epoch", metric, "node", "seconds", "reason")
    return leading(pd.DataFrame(rows), *(("replicate", "control") if extra else ()), *first)


def epochs(records: Records, settings: Settings) -> pd.DataFrame:
    rows = [
        {"round": experiment.round, "trial": record.number}
        | {
            name: _number(value)
            for name, value in row.items()
            if name not in ("val_seconds", "epoch_seconds")
        }
        for experiment, record in records
        for row in record.epochs
    ]
    first = ("round", "trial", "epoch", "train_loss", "val_loss", f"val_{settings.metric}", "train_seconds")
    return leading(pd.DataFrame(rows), *first)
