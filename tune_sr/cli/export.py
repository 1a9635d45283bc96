"""`export`."""

from argparse import Namespace

from tune_sr.cli.output import checked_output
from tune_sr.compression.weights import size
from tune_sr.errors import printable
from tune_sr.export.checked import export
from tune_sr.export.formats import FORMATS, format_for
from tune_sr.export.trained import load_trained
from tune_sr.results.stored import StoredRun
from tune_sr.store.files import replacing
from tune_sr.store.run import Run


def main(arguments: Namespace) -> None:
    stored = StoredRun(Run(arguments.run))
    winner = stored.winner(arguments.round)
    output = checked_output(arguments.output, list(FORMATS), [stored])
    trained = load_trained(stored, winner)
    made = export(trained, output.suffix)
    with replacing(output) as temporary:
        temporary.write_bytes(made.written.content)
    lines = [f"Wrote round {winner.experiment.round} to {output} ({len(made.written.content):,} bytes)."]
    if format_for(output.suffix).holds_graph:
        held = size(trained.graph.parameters())
        lines += [
            f"It takes {stored.summary.inputs}, and returns {stored.task.describe_outputs(stored.summary)}.",
            f"It holds {held:,} of the model's {winner.result.parameters:,} parameters.",
        ]
    lines.append(
        "Checked on real events, a batch of one and an empty event: "
        f"outputs differ by {made.deviation:.1g} of their size."
    )
    print(printable("\n".join(lines)))
