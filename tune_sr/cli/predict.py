"""`predict`."""

from argparse import Namespace
from pathlib import Path

from tune_sr.cli.output import checked_output
from tune_sr.export.predict import predict
from tune_sr.results.stored import StoredRun
from tune_sr.spec.paths import expand
from tune_sr.store.run import Run


def main(arguments: Namespace) -> None:
    stored = StoredRun(Run(arguments.run))
    files = [file for pattern in arguments.input for file in expand([pattern], Path.cwd())]
    winner = stored.winner(arguments.round)
    output = checked_output(arguments.output, (".root",), [stored], files)
    tally = predict(stored, winner, files, output, arguments.keep)
    print(f"Wrote round {winner.experiment.round}'s predictions for {tally.events:,} events to {output}")
    if tally.undefined:
        print(
            f"{tally.undefined:,} of them have NaN or infinity among their inputs, "
            "and NaN as their predictions."
        )
    if tally.dropped.outside:
        print(f"{tally.dropped.percentage} of the energy lies outside the image.")
