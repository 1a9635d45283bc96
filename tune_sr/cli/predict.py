"""`predict`."""

from argparse import Namespace
from pathlib import Path

from tune_sr.cli.output import checked_output
from tune_sr.errors import InputError
from tune_sr.export.predict import predict
from tune_sr.results.stored import StoredRun
from tune_sr.spec.paths import expand
from tune_sr.store.run import Run


def main(arguments: Namespace) -> None:
    stored = StoredRun(Run(arguments.run))
    files = [file for pattern in arguments.input for file in expand([pattern], Path.cwd())]
    winner = stored.winner(arguments.round)
    output = checked_output(arguments.output, (".root",), [stored], files)
    if (seed := arguments.seed or 0) < 0:
        raise InputError("--seed: must be 0 or more.")
    tally = predict(stored, winner, files, output, arguments.keep, seed)
    print(f"Wrote round {winner.experiment.round}'s predictions for {tally.events:,} events to {output}")
    if tally.is_drawn:
        print(f"They are drawn with --seed {seed}. Another seed gives other showers.")
    elif arguments.seed is not None:
        print("--seed had no effect: this model takes no random numbers.")
    if tally.undefined:
        print(
            f"{tally.undefined:,} of them have NaN or infinity among their inputs, "
            "and NaN as their predictions."
        )
    if tally.dropped.outside:
        print(f"{tally.dropped.percentage} of the energy lies outside the image.")
