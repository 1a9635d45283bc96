"""`compare`."""

import sys
import textwrap
from argparse import Namespace

import pandas as pd

import tune_sr
from tune_sr.errors import printable
from tune_sr.results import Results, summary, tables, text


def show(results: Results) -> None:
    for table in (summary.rounds_table(results, wide=False), summary.controls_table(results)):
        if len(table):
            print(text.to_plain(table), end="\n\n")
    for sentence in (summary.verdict(results), *summary.cautions(results)):
        print(textwrap.fill(printable(sentence), 100))


def main(arguments: Namespace) -> None:
    runs = [tune_sr.load(location) for location in arguments.runs]
    labelled = list(zip(summary.names(runs), runs, strict=True))
    if arguments.format:
        parts = [r.rounds if arguments.format == "csv" else summary.rounds_table(r, wide=True) for r in runs]
        if len(runs) > 1:
            parts = [
                tables.leading(part.assign(run=name), "run")
                for part, (name, _) in zip(parts, labelled, strict=True)
            ]
        table = pd.concat(parts, ignore_index=True)
        if arguments.format == "csv":
            print(text.to_csv(table), end="")
        else:
            print((text.to_latex if arguments.format == "latex" else text.to_markdown)(table.fillna("")))
    else:
        for name, results in labelled:
            print(printable(f"\n{name}\n") if len(runs) > 1 else "", end="")
            show(results)
    if len(runs) > 1:
        differences = [f"  {line}" for line in summary.differences(runs)]
        notes = [
            "\nSettings that differ:" if differences else "\nThe settings are the same.",
            *differences,
            *summary.incomparable(runs),
        ]
        print(printable("\n".join(notes)), file=sys.stderr if arguments.format else sys.stdout)
