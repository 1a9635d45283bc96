"""Run `predict`: write a round's predictions for new files."""

from argparse import Namespace
from pathlib import Path

from tune_sr.cli.output import Outputs
from tune_sr.errors import InputError
from tune_sr.predict.predictions import predict
from tune_sr.predict.scale_check import refuse_other_scales
from tune_sr.predict.table_writers import WRITERS
from tune_sr.results.stored import StoredRun
from tune_sr.spec.paths import expand
from tune_sr.store.run import Run


def main(arguments: Namespace) -> None:
    stored = StoredRun(Run(arguments.run), trust_code=arguments.trust_code)
    files = [file for pattern in arguments.input for file in expand([pattern], Path.cwd())]
    winner = stored.winner(arguments.round)
    outputs = Outputs(force=arguments.force, runs=[stored], inputs=files)
    output = outputs.file(arguments.output, tuple(WRITERS))
    if (seed := arguments.seed or 0) < 0:
        raise InputError("--seed: must be 0 or more.")
    if not arguments.any_scale:
        refuse_other_scales(stored, files, arguments.tree)
    with outputs.writing(output) as temporary:
        tally = predict(stored, winner, files, temporary, arguments.keep, seed, arguments.tree)
    print(f"Wrote round {winner.experiment.round}'s predictions for {tally.events:,} events to {output}")
    if tally.is_drawn:
        print(f"They are drawn with --seed {seed}. Another seed gives other showers.")
    elif arguments.seed is not None:
        print("--seed had no effect: this model takes no random numbers.")
    if tally.undefined:
        print(
            f"{tally.undefined:,} of them have NaN, infinity or nothing among their inputs. "
            "Their rows are kept, with NaN as the predictions."
        )
    if tally.dropped.outside:
        print(f"{tally.dropped.percentage} of the energy lies outside the image.")
