"""`predict`."""

from argparse import Namespace
from pathlib import Path

import tune_sr
from tune_sr.commands.output import checked_output
from tune_sr.export.predict import predict
from tune_sr.spec.paths import expand


def main(arguments: Namespace) -> None:
    results = tune_sr.load(arguments.run)
    files = [file for pattern in arguments.input for file in expand([pattern], Path.cwd())]
    number = results._winner(arguments.round)[0].round
    output = checked_output(arguments.output, (".root",), [results], files)
    events = predict(results._problem, results.model(number), files, output, results._header["trees"])
    print(f"Wrote round {number}'s predictions for {events:,} events to {output}")
