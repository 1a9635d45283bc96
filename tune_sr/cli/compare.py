"""Run `compare`: print the table of rounds of one or more runs."""

import sys
import textwrap
from argparse import Namespace

import pandas as pd

from tune_sr.errors import printable
from tune_sr.results import comparison, overview, speed, text
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables, leading
from tune_sr.store.run import Run


def show(tables: Tables) -> None:
    for table in (overview.rounds_table(tables, wide=False), overview.controls_table(tables)):
        if len(table):
            print(text.to_plain(table), end="\n\n")
    times = speed.speed_table(tables, quartiles=False)
    if len(times):
        print(f"{speed.caption(tables)}:", text.to_plain(times), sep="\n", end="\n\n")
    print(textwrap.fill(printable(overview.verdict(tables)), 100))
    for caution in overview.cautions(tables):
        print(printable(caution))


def main(arguments: Namespace) -> None:
    runs = [StoredRun(Run(location)) for location in arguments.runs]
    named = list(zip(comparison.names(runs), map(Tables, runs), strict=True))
    if arguments.format:
        print(_as_one_table(named, arguments.format), end="")
    else:
        for name, tables in named:
            if len(runs) > 1:
                print(printable(f"\n{name}"))
            show(tables)
    if len(runs) > 1:
        differences = [f"  {line}" for line in comparison.differences(runs)]
        heading = "\nSettings that differ:" if differences else "\nThe settings are the same."
        notes = "\n".join([heading, *differences, *comparison.incomparable(runs)])
        print(printable(notes), file=sys.stderr if arguments.format else sys.stdout)


def _as_one_table(named: list[tuple[str, Tables]], form: str) -> str:
    parts = []
    for name, tables in named:
        part = tables.rounds if form == "csv" else overview.rounds_table(tables, wide=True)
        parts.append(leading(part.assign(run=name), "run") if len(named) > 1 else part)
    table = pd.concat(parts, ignore_index=True)
    if form == "csv":
        return text.to_csv(table)
    write = text.to_latex if form == "latex" else text.to_markdown
    return write(table.fillna("")) + "\n"
