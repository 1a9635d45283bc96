"""Run `compare`: print the table of rounds of one or more runs."""

import sys
import textwrap
from argparse import Namespace

import pandas as pd

from tune_sr.errors import printable
from tune_sr.results import comparison, overview, paired, speed, text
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
    pairings = list(paired.pairings(runs))
    if arguments.format:
        print(_as_one_table(named, pairings, arguments.format), end="")
    else:
        for name, tables in named:
            if len(runs) > 1:
                print(printable(f"\n{name}"))
            show(tables)
        for pairing in pairings:
            print(printable(f"\n{pairing.title}:"), text.to_plain(pairing.table()), sep="\n", end="\n\n")
            print(textwrap.fill(printable(f"{pairing.verdict()} {paired.NOTE}"), 100))
    if len(runs) > 1:
        differences = [f"  {line}" for line in comparison.differences(runs)]
        heading = "\nSettings that differ:" if differences else "\nThe settings are the same."
        notes = "\n".join([heading, *differences, *comparison.incomparable(runs)])
        print(printable(notes), file=sys.stderr if arguments.format else sys.stdout)


def _as_one_table(named: list[tuple[str, Tables]], pairings: list[paired.Pairing], form: str) -> str:
    parts = []
    for name, tables in named:
        part = tables.rounds if form == "csv" else overview.rounds_table(tables, wide=True)
        for pairing in pairings:
            if pairing.stored is tables.stored:
                part = _with_differences(part, pairing, form)
        parts.append(leading(part.assign(run=name), "run") if len(named) > 1 else part)
    table = pd.concat(parts, ignore_index=True)
    if form == "csv":
        return text.to_csv(table)
    write = text.to_latex if form == "latex" else text.to_markdown
    return write(table.fillna("")) + "\n"


def _with_differences(table: pd.DataFrame, pairing: paired.Pairing, form: str) -> pd.DataFrame:
    differences = pairing.by_round()
    if form == "csv":
        return table.join(differences)
    cells = differences.apply(overview.with_interval, axis=1, args=(pairing.column, "+"))
    cells.index += len(table) - len(pairing.stored.chain())  # the baseline may have the first row
    return table.assign(**{f"test, minus {pairing.reference_name}": cells})
