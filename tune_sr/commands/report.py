"""`report`."""

from argparse import Namespace
from pathlib import Path

import tune_sr
from tune_sr.commands.output import checked_output
from tune_sr.results import summary
from tune_sr.results.report import render
from tune_sr.store.files import replacing


def main(arguments: Namespace) -> None:
    runs = [tune_sr.load(location) for location in arguments.runs]
    name = arguments.output or ("report.html" if len(runs) > 1 else None)
    path = checked_output(name, (".html", ".htm"), runs) if name else None
    figures = Path(arguments.figures) if arguments.figures else None
    if figures:
        figures.mkdir(parents=True, exist_ok=True)
    page = render(runs, figures)
    if path:
        with replacing(path) as temporary:
            temporary.write_text(page, encoding="utf-8", errors="replace")
    else:
        runs[0]._run.save_report(page)
    for warning in summary.incomparable(runs):
        print(warning)
    print(
        f"Wrote {path or f'{runs[0]._run.location}/report.html'}"
        + (f", and its figures to {figures}" if figures else "")
    )
