"""The report's section on how realistic each round's showers are."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from tune_sr.store.records import Result
from tune_sr.support.plot_style import GREY, Panel, legend, logarithmic, panel
from tune_sr.tasks.figures import Outcome, ReportSection
from tune_sr.tasks.super_resolution.details import CLASSIFIER_AUC, ShowerDetails


def realism_sections(outcome: Outcome) -> Iterator[ReportSection]:
    """Yield the section, unless there were too few events to train a classifier."""
    numbers = pd.DataFrame([_realism(number, result) for number, result in enumerate(outcome.rounds)])
    if numbers["auc"].notna().any():
        note = (
            "A small classifier tries to tell each round's showers from the true ones, on the "
            f"{outcome.held_out} events. At an AUC of 0.5 it cannot, and at 1 it always can. "
            "With more events it would do better. Intervals are 95%."
        )
        yield ReportSection("Realism", _cost_of_pruning(numbers), note, _table(numbers))


def _realism(number: int, result: Result) -> dict[str, float]:
    details, interval = ShowerDetails.model_validate(result.details), result.intervals.get(CLASSIFIER_AUC)
    spectrum = details.histograms["spectrum"]
    return {
        "round": number,
        "nonzero_weights": result.nonzero_weights,
        "auc": details.physics.get(CLASSIFIER_AUC, np.nan),
        **{end: getattr(interval, end, np.nan) for end in ("low", "high", "diff_low", "diff_high")},
        "occupancy": sum(spectrum.model) / (sum(spectrum.truth) or np.nan),
        "spectrum": details.physics["spectrum_separation"],
    }


def _table(numbers: pd.DataFrame) -> pd.DataFrame:
    def with_interval(value: float, low: float, high: float, form: str) -> str:
        interval = "" if np.isnan(low) else f" [{low:{form}}, {high:{form}}]"
        return "" if np.isnan(value) else f"{value:{form}}{interval}"

    rows = []
    for row in numbers.to_dict("records"):
        difference = row["auc"] - numbers["auc"][0] if row["round"] else np.nan
        rows.append(
            {
                "round": str(row["round"]),
                "nonzero weights": f"{row['nonzero_weights']:,}",
                "classifier AUC": with_interval(row["auc"], row["low"], row["high"], ".3f"),
                "minus dense": with_interval(difference, row["diff_low"], row["diff_high"], "+.3f"),
                "occupied cells / truth": f"{row['occupancy']:.3f}",
                "spectrum separation": f"{row['spectrum']:.2g}",
            }
        )
    return pd.DataFrame(rows)


def _cost_of_pruning(numbers: pd.DataFrame) -> Iterator[Panel]:
    caption = "What pruning costs in realism."
    made, axes = panel("realism", caption, "nonzero weights [count]", "classifier AUC [area]")
    shown = numbers.sort_values("nonzero_weights")
    errors = np.abs(shown[["low", "high"]].to_numpy().T - shown["auc"].to_numpy())
    sizes = shown["nonzero_weights"].clip(lower=1)
    axes.errorbar(sizes, shown["auc"], errors, marker="o", color="black", label="rounds")
    axes.axhline(0.5, color=GREY, linestyle=":", label="chance")
    logarithmic(axes, "x")
    legend(axes)
    yield made
