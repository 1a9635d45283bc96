"""Render the report as one self-contained HTML file."""

import base64
import io
import logging
import shlex
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from tune_sr.reporting import hyperparameter_figures, search_figures
from tune_sr.reporting.numbers import numbers_of
from tune_sr.reporting.quality_figures import fronts, quality
from tune_sr.results import comparison, overview, paired, speed
from tune_sr.results.answer import answer
from tune_sr.results.tables import Tables
from tune_sr.results.text import to_csv, to_latex, to_markdown
from tune_sr.support.patching import replaced
from tune_sr.support.plot_style import Panel, styled
from tune_sr.tasks.figures import Outcome, ReportSection

_MOST_FAILURES = 50


def render(runs: Sequence[Tables], figures: Path | None = None, style: str | None = None) -> str:
    """Return the report's HTML. With `figures`, also save each figure in that folder as PDF and CSV."""
    stored = [tables.stored for tables in runs]
    chapters = []
    with (
        styled(style or stored[0].settings.plots.style),
        # Matplotlib would warn for every text if a style names a missing font.
        replaced(logging.getLogger("matplotlib.font_manager"), "disabled", True),
        warnings.catch_warnings(action="ignore"),
    ):
        leading = _drawn(quality(runs), figures)
        for number, (name, tables) in enumerate(zip(comparison.names(stored), runs, strict=True)):
            chapters.append(_chapter(name, tables, figures, f"run_{number}_" if len(runs) > 1 else ""))
    source = files("tune_sr.reporting").joinpath("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(
        runs=chapters,
        quality=leading,
        differences=comparison.differences(stored),
        warnings=comparison.incomparable(stored),
        pairings=list(paired.pairings(stored)),
        about_pairings=paired.NOTE,
        most_failures=_MOST_FAILURES,
    )


def _drawn(panels: Iterable[Panel], figures: Path | None, prefix: str = "") -> list[dict[str, str]]:
    drawings = []
    for panel in panels:
        svg = io.BytesIO()
        panel.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        if figures:
            panel.figure.savefig(figures / f"{prefix}{panel.name}.pdf")
            (figures / f"{prefix}{panel.name}.csv").write_text(to_csv(numbers_of(panel)), encoding="utf-8")
        drawings.append({"caption": panel.caption, "svg": base64.b64encode(svg.getvalue()).decode()})
    return drawings


def _chapter(name: str, tables: Tables, figures: Path | None, prefix: str) -> dict[str, object]:
    """Return the values with which the template shows one run."""
    table, trials = overview.rounds_table(tables, wide=True), tables.stored.trials
    return {
        "name": name,
        "stored": tables.stored,
        "answer": answer(tables),
        "cautions": overview.cautions(tables),
        "table": table,
        "sources": {"Markdown": to_markdown(table), "LaTeX": to_latex(table)} if len(table) else {},
        "controls": overview.controls_table(tables),
        "sections": [(section, _drawn(section.panels, figures, prefix)) for section in _sections(tables)],
        "failures": [(experiment.title, record) for experiment, record in trials if record.status.broken],
        "command": f"python -m tune_sr search space.yaml --out {shlex.quote(f'runs/{name}-again')}",
    }


def _sections(tables: Tables) -> Iterator[ReportSection]:
    stored, times = tables.stored, speed.speed_table(tables, quartiles=True)
    if stored.costs and len(times):
        method = f"On one thread: the median and the quartiles of {stored.costs.repeats} turns."
        yield ReportSection("Speed", (), f"{speed.caption(tables)}. {method}", times)
    if stored.settings.search.costs:
        yield ReportSection("The front", fronts(tables))
    yield ReportSection("Sparsity by layer", search_figures.layers(tables))
    yield ReportSection(
        "Hyperparameters", hyperparameter_figures.hyperparameters(tables), hyperparameter_figures.ABOUT
    )
    yield ReportSection("Learning curves", search_figures.curves(tables))
    if stored.chain():
        outcome = Outcome(
            settings=stored.settings,
            summary=stored.summary,
            rounds=[winner.result for winner in stored.chain()],
            baseline=stored.baseline,
            recommended=stored.featured().experiment.round,
            pictures=lambda number: stored.chain()[number].experiment.pictures(),
        )
        yield from stored.task.report(outcome)
