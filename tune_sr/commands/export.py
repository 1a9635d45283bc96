"""`export`."""

from argparse import Namespace

import tune_sr
from tune_sr.commands.output import checked_output
from tune_sr.errors import printable
from tune_sr.export.formats import SUFFIXES, export
from tune_sr.pruning.weights import size
from tune_sr.store.files import replacing


def main(arguments: Namespace) -> None:
    results = tune_sr.load(arguments.run)
    experiment, result = results._winner(arguments.round)
    output = checked_output(arguments.output, SUFFIXES, [results])
    made = export(results._problem, experiment, result, output.suffix)
    with replacing(output) as temporary:
        temporary.write_bytes(made.content)
    lines = [f"Wrote round {experiment.round} to {output} ({len(made.content):,} bytes)."]
    if output.suffix != ".pt":
        facts = results._facts
        classes = f" of the classes {facts.classes}" if facts.classes else ""
        lines += [
            f"It takes {facts.inputs}, and returns {', '.join(made.graph.output_names)}{classes}.",
            f"It holds {size(made.graph.parameters()):,} of the model's {result['parameters']:,} parameters.",
        ]
    lines.append(
        "Checked on real events, a batch of one and an empty event: "
        f"outputs differ by {made.deviation:.1g} of their size."
    )
    print(printable("\n".join(lines)))
