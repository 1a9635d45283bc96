"""`export`."""

import re
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from tune_sr.cli.export_project import DEFAULT, export_project
from tune_sr.cli.output import Outputs
from tune_sr.compression.weights import size
from tune_sr.data.storage.cache_folder import cache_root
from tune_sr.errors import PLACEHOLDER, InputError, printable
from tune_sr.export.checked import export
from tune_sr.export.formats import FORMATS, NAMED_FORMATS, format_for
from tune_sr.export.trained import load_trained
from tune_sr.results.stored import StoredRun
from tune_sr.results.studies import space_of
from tune_sr.spec.code import object_names
from tune_sr.spec.document import to_yaml
from tune_sr.store.run import Run, Winner
from tune_sr.support.drafts import draft_folder
from tune_sr.support.processes import keep_scratch_inside

_SPACE_SUFFIXES = (".yaml", ".yml")
_SPACE_SIGNATURE = "# Written by tune-sr export."


def main(arguments: Namespace) -> None:
    with draft_folder(Path(tempfile.gettempdir())) as scratch:  # for the compiler's files
        keep_scratch_inside(str(scratch))
        try:
            _export(arguments)
        finally:
            keep_scratch_inside(None)


def _export(arguments: Namespace) -> None:
    stored = StoredRun(Run(arguments.run), trust_code=arguments.trust_code)
    winner, outputs = stored.winner(arguments.round), Outputs(force=arguments.force, runs=[stored])
    if arguments.format == "hls4ml":
        export_project(load_trained(stored, winner), arguments, outputs)
        return
    if any(getattr(arguments, name) is not None for name in vars(DEFAULT)):
        raise InputError("--part, --clock-period and --reuse-factor apply to --format hls4ml alone.")
    suffixes = [NAMED_FORMATS[arguments.format]] if arguments.format else [*FORMATS, *_SPACE_SUFFIXES]
    output = outputs.file(arguments.output, suffixes)
    if output.suffix in _SPACE_SUFFIXES:
        _write_space(stored, winner, output, outputs)
        return
    kind = arguments.format or output.suffix
    trained = load_trained(stored, winner)
    made = export(trained, kind, output.stem)
    companions = {output.with_suffix(suffix): content for suffix, content in made.written.companions.items()}
    files = {output: made.written.content} | companions
    with outputs.writing_into(output.parent, output) as draft:
        for path, content in files.items():
            (draft / path.name).write_bytes(content)

    names = " and ".join(f"{path} ({len(content):,} bytes)" for path, content in files.items())
    lines = [f"Wrote round {winner.experiment.round} to {names}."]
    if format_for(kind).holds_graph:
        lines.append(
            f"It takes {stored.summary.inputs}, and returns {stored.task.describe_outputs(stored.summary)}."
        )
        if numbers := trained.graph.noise_size:
            name = trained.graph.input_names[-1]
            lines.append(
                f"It also takes {name}: {numbers:,} new random numbers for each event, uniform in [0, 1)."
            )
        held = size(trained.graph.parameters())
        lines.append(
            made.written.usage or f"It holds {held:,} of the model's {winner.result.parameters:,} parameters."
        )
    elif made.written.usage:
        lines.append(made.written.usage)
    if made.deviation is not None:
        lines.append(
            "Checked on real events, a batch of one, an empty event and negative cells: "
            f"outputs differ by {made.deviation:.1g} of their size."
        )
    print(printable("\n".join(lines)))
    if made.deviation is None:
        print(f"Warning: the export is unchecked, since {made.written.why_not_run}.", file=sys.stderr)


def _write_space(stored: StoredRun, winner: Winner, output: Path, outputs: Outputs) -> None:
    values = space_of(stored, winner)
    if any(object_names(values)):
        raise InputError("this run was given Python objects, which no file can name. Use results.space().")
    round_ = winner.experiment.round
    text = f"{_SPACE_SIGNATURE}\n# The settings of the winner of round {round_}.\n{to_yaml(values)}"
    with outputs.writing(output) as temporary:
        temporary.write_bytes(text.encode())
    print(printable(f"Wrote the settings of round {round_} to {output}. `search` trains them anew."))
    if re.search(rf"://{PLACEHOLDER}|\?{PLACEHOLDER}", text):
        print(f"Its URLs say '{PLACEHOLDER}' in place of their tokens. Write those in before you search.")
    if str(cache_root()) in text:
        print("Warning: its data are arrays in the cache, which may be deleted. Name files in their place.")
