"""Run `report`: write the HTML report of one or more runs."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from tune_sr.cli.output import Outputs
from tune_sr.errors import InputError
from tune_sr.reporting.report import render
from tune_sr.results.comparison import incomparable
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables
from tune_sr.store.readable import refuse_edited
from tune_sr.store.run import Run


def main(arguments: Namespace) -> None:
    runs = [StoredRun(Run(location)) for location in arguments.runs]
    outputs = Outputs(force=arguments.force, runs=runs, inputs=[arguments.style] if arguments.style else [])
    in_run = f"{runs[0].run.location}/report.html"
    name = arguments.output or ("report.html" if len(runs) > 1 else in_run)  # a lone run keeps its report
    is_in_run = len(runs) == 1 and in_run in (name, str(Path(name).expanduser().resolve()))
    path = None if is_in_run else outputs.file(name, (".html", ".htm"))
    if is_in_run and not arguments.force:
        refuse_edited(runs[0].run.files, only="report.html")
    if "://" in (arguments.figures or ""):
        raise InputError(f"--figures {arguments.figures}: name a local folder.")
    figures = Path(arguments.figures).expanduser() if arguments.figures else None
    with ExitStack() as stack:
        temporary = stack.enter_context(outputs.writing(path)) if path else None
        draft = stack.enter_context(outputs.writing_into(figures)) if figures else None
        page = render([Tables(stored) for stored in runs], draft, arguments.style)
        if temporary:
            temporary.write_text(page, encoding="utf-8", errors="replace")
    if is_in_run:
        runs[0].run.save_report(page)
    for warning in incomparable(runs):
        print(warning)
    print(f"Wrote {path or in_run}, and its figures to {figures}" if figures else f"Wrote {path or in_run}")
