"""The report: one HTML file that needs nothing else to open."""

import base64
import io
import shlex
import warnings
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from tune_sr.results import Results, search_figures, summary, task_figures
from tune_sr.results.canvas import Panel, styled
from tune_sr.results.importance import FEWEST_TRIALS
from tune_sr.results.text import to_latex, to_markdown

_MOST_FAILURES = 50


def render(runs: Sequence[Results], figures: Path | None = None) -> str:
    """With `figures`, each one is also saved in that folder as a PDF."""

    def drawn(panels: Iterable[Panel], prefix: str = "") -> list[dict[str, Any]]:
        found = []
        for one in panels:
            svg = io.BytesIO()
            one.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
            if figures:
                one.figure.savefig(figures / f"{prefix}{one.name}.pdf")
            found.append(
                {"caption": one.caption, "wide": one.wide, "svg": base64.b64encode(svg.getvalue()).decode()}
            )
        return found

    sections = []
    with styled(), warnings.catch_warnings(action="ignore"):
        quality = drawn(search_figures.quality(runs))
        for number, (name, results) in enumerate(zip(summary.names(runs), runs, strict=True)):
            makers = {
                "layers": search_figures.layers,
                "hyperparameters": search_figures.hyperparameters,
                "curves": search_figures.curves,
            }
            if results._settings.task == "classification":
                makers |= {"classes": task_figures.classes}
            else:
                makers |= {"physics": task_figures.physics, "events": task_figures.events}
            prefix = f"run_{number}_" if len(runs) > 1 else ""
            sections.append(
                _section(name, results) | {key: drawn(make(results), prefix) for key, make in makers.items()}
            )
    source = files("tune_sr.results").joinpath("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    comparison = {"differences": summary.differences(runs), "warnings": summary.incomparable(runs)}
    return template.render(runs=sections, quality=quality, fewest_trials=FEWEST_TRIALS, **comparison)


def _section(name: str, results: Results) -> dict[str, Any]:
    table, run = summary.rounds_table(results, wide=True), results._run
    failures = [
        (experiment.title, record)
        for experiment, record in results._records
        if record.status in ("failed", "diverged")
    ]
    return {
        "name": name,
        "verdict": summary.verdict(results),
        "cautions": summary.cautions(results),
        "settings": results._settings,
        "facts": results._facts,
        "table": table,
        "sources": {"Markdown": to_markdown(table), "LaTeX": to_latex(table)} if len(table) else {},
        "controls": summary.controls_table(results),
        "observables": _observables(results),
        "costs": results._costs,
        "failures": failures[:_MOST_FAILURES],
        "more_failures": max(0, len(failures) - _MOST_FAILURES),
        "space": (run.files.read("space.yaml") or b"").decode(errors="replace"),
        "command": f"python -m tune_sr search space.yaml --out {shlex.quote(f'runs/{name}-again')}",
        "header": results._header,
    }


def _observables(results: Results) -> pd.DataFrame:
    columns = {
        f"round {experiment.round}": result["details"].get("physics")
        for experiment, result in results._chain_winners()
    }
    if not any(columns.values()):
        return pd.DataFrame()
    if baseline := results._baseline:
        columns = {baseline["name"]: baseline["details"]["physics"]} | columns
    table = pd.DataFrame(columns).map(lambda value: summary.number(value, ".3g"))
    for name in task_figures.by_construction(results):
        table.loc[name] = "by construction"
    units = {"centroid_error": " [cells]", "width_error": " [cells]"}
    return table.rename(index=lambda name: name.replace("_", " ") + units.get(name, "")).reset_index(
        names="observable"
    )
