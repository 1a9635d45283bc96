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
    events = predict(stored, winner, files, output)
    print(f"Wrote round {winner.experiment.round}'s predictions for {events:,} events to {output}")
