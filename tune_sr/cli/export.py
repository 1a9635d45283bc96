"""`export`."""

import os
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from tune_sr.cli.export_project import DEFAULT, export_project
from tune_sr.cli.output import make_folder_for, permitted_output
from tune_sr.compression.weights import size
from tune_sr.data.cache_folder import cache_root
from tune_sr.errors import InputError, printable
from tune_sr.export.checked import export
from tune_sr.export.formats import FORMATS, NAMED_FORMATS, format_for
from tune_sr.export.trained import load_trained
from tune_sr.results.stored import StoredRun
from tune_sr.results.studies import space_of
from tune_sr.spec.code import object_names
from tune_sr.spec.document import to_yaml
from tune_sr.store.files import replacing
from tune_sr.store.run import Run, Winner

_SPACE_SUFFIXES = (".yaml", ".yml")
_SPACE_SIGNATURE = "# Written by tune-sr export."


def main(arguments: Namespace) -> None:
    stored = StoredRun(Run(arguments.run))
    winner = stored.winner(arguments.round)
    if arguments.format == "hls4ml":
        export_project(load_trained(stored, winner), arguments)
        return
    if any(getattr(arguments, name) is not None for name in vars(DEFAULT)):
        raise InputError("--part, --clock-period and --reuse-factor apply to --format hls4ml alone.")
    suffixes = [NAMED_FORMATS[arguments.format]] if arguments.format else [*FORMATS, *_SPACE_SUFFIXES]
    output = permitted_output(arguments.output, suffixes, [stored])
    if output.suffix in _SPACE_SUFFIXES:
        _write_space(stored, winner, output)
        return
    kind = arguments.format or output.suffix
    trained = load_trained(stored, winner)
    made = export(trained, kind, output.stem)
    companions = {output.with_suffix(suffix): content for suffix, content in made.written.companions.items()}
    for path, content in companions.items():
        _refuse_to_replace_a_stranger(path, content)
    files = {output: made.written.content} | companions
    make_folder_for(output)
    _write_together(files)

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


def _write_space(stored: StoredRun, winner: Winner, output: Path) -> None:
    values = space_of(stored, winner)
    if any(object_names(values)):
        raise InputError("this run was given Python objects, which no file can name. Use results.space().")
    round_ = winner.experiment.round
    text = f"{_SPACE_SIGNATURE}\n# The settings of the winner of round {round_}.\n{to_yaml(values)}"
    _refuse_to_replace_a_stranger(output, text.encode())
    make_folder_for(output)
    _write_together({output: text.encode()})
    print(printable(f"Wrote the settings of round {round_} to {output}. `search` trains them anew."))
    if str(cache_root()) in text:
        print("Warning: its data are arrays in the cache, which may be deleted. Name files in their place.")


def _refuse_to_replace_a_stranger(path: Path, content: bytes) -> None:
    """An earlier export's is known by its first line."""
    if not os.path.lexists(path):
        return
    if not (path.is_file() and path.read_bytes().splitlines()[:1] == content.splitlines()[:1]):
        raise InputError(
            f"--output: the export would replace {path}, which tune-sr did not write. "
            "Move that file, or choose another name."
        )


def _write_together(files: dict[Path, bytes]) -> None:
    """No earlier file is replaced until all new ones are whole."""
    with ExitStack() as stack:
        for path, content in files.items():
            stack.enter_context(replacing(path)).write_bytes(content)
