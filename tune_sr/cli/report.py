"""`report`."""

from argparse import Namespace
from pathlib import Path

from tune_sr.cli.output import checked_output
from tune_sr.reporting.report import render
from tune_sr.results.comparison import incomparable
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables
from tune_sr.store.files import replacing
from tune_sr.store.run import Run


def main(arguments: Namespace) -> None:
    runs = [StoredRun(Run(location)) for location in arguments.runs]
    path = None  # a lone run keeps its report
    if arguments.output or len(runs) > 1:
        path = checked_output(arguments.output or "report.html", (".html", ".htm"), runs)
    figures = Path(arguments.figures) if arguments.figures else None
    if figures:
        figures.mkdir(parents=True, exist_ok=True)
    page = render([Tables(stored) for stored in runs], figures, arguments.style)
    if path:
        with replacing(path) as temporary:
            temporary.write_text(page, encoding="utf-8", errors="replace")
    else:
        runs[0].run.save_report(page)
    for warning in incomparable(runs):
        print(warning)
    written = path or f"{runs[0].run.location}/report.html"
    print(f"Wrote {written}, and its figures to {figures}" if figures else f"Wrote {written}")
