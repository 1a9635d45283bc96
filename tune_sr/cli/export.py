"""The `export` command."""

import re
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from tune_sr.cli.output import Outputs, files_in, is_own_output
from tune_sr.data.storage.cache_folder import cache_root
from tune_sr.errors import PLACEHOLDER, InputError, listing, printable
from tune_sr.export.check import export
from tune_sr.export.targets import ENDINGS, FORMATS, target_for
from tune_sr.export.targets.base import FolderTarget
from tune_sr.export.trained import Trained, load_trained
from tune_sr.results.stored import StoredRun
from tune_sr.results.studies import space_of
from tune_sr.spec.code import object_names
from tune_sr.spec.document import to_yaml
from tune_sr.store import own
from tune_sr.store.run import Run, Winner
from tune_sr.support.drafts import draft_folder
from tune_sr.support.processes import keep_scratch_inside

_SPACE_SUFFIXES = (".yaml", ".yml")
_SPACE_SIGNATURE = "# Written by tune-sr export."
_BUILT = (".so", ".pyc")  # Reopening a project leaves such files in it.


def main(arguments: Namespace) -> None:
    with draft_folder(Path(tempfile.gettempdir())) as scratch:  # The compiler's files go there.
        keep_scratch_inside(str(scratch))
        try:
            _export(arguments)
        finally:
            keep_scratch_inside(None)


def _export(arguments: Namespace) -> None:
    stored = StoredRun(Run(arguments.run), trust_code=arguments.trust_code)
    winner, outputs = stored.winner(arguments.round), Outputs(force=arguments.force, runs=[stored])
    target, options = arguments.format and target_for(arguments.format), _options(arguments)
    if isinstance(target, FolderTarget):
        _write_folder(
            load_trained(stored, winner), target, target.options(**options), arguments.output, outputs
        )
        return
    output = outputs.file(arguments.output, [target.ending] if target else [*ENDINGS, *_SPACE_SUFFIXES])
    if output.suffix in _SPACE_SUFFIXES:
        _write_space(stored, winner, output, outputs)
    else:
        _write_file(load_trained(stored, winner), arguments.format or output.suffix, output, outputs)


def _options(arguments: Namespace) -> dict[str, object]:
    """Return the given flags of the chosen target, and refuse those that only other targets have."""
    options = {name: getattr(target_for(name), "options", None) for name in FORMATS}
    flags = {name: [field.name for field in fields(kind)] for name, kind in options.items() if kind}
    values = {flag: getattr(arguments, flag) for known in flags.values() for flag in known}
    given = {flag: value for flag, value in values.items() if value is not None}
    for flag in given.keys() - set(flags.get(arguments.format, ())):
        formats = " or ".join(name for name, known in flags.items() if flag in known)
        raise InputError(f"--{flag.replace('_', '-')} applies to --format {formats} alone.")
    return given


def _write_file(trained: Trained, kind: str, output: Path, outputs: Outputs) -> None:
    stored, winner = trained.stored, trained.winner
    made = export(trained, kind, output.stem)
    companions = {output.with_suffix(suffix): content for suffix, content in made.written.companions.items()}
    files = {output: made.written.content} | companions
    with outputs.writing_into(output.parent, output) as draft:
        for path, content in files.items():
            (draft / path.name).write_bytes(content)

    names = " and ".join(f"{path} ({len(content):,} bytes)" for path, content in files.items())
    lines = [f"Wrote round {winner.experiment.round} to {names}."]
    if target_for(kind).holds_graph:
        lines.append(
            f"It takes {stored.summary.inputs}, and returns {stored.task.describe_outputs(stored.summary)}."
        )
        if further := trained.model.further_names:
            lines.append(f"It also returns the model's further outputs: {', '.join(further)}.")
        if numbers := trained.model.noise_size:
            name = trained.model.input_names[-1]
            lines.append(
                f"It also takes {name}: {numbers:,} new random numbers for each event, uniform in [0, 1)."
            )
    if made.written.usage:
        lines.append(made.written.usage)
    if made.deviation is not None:
        lines.append(
            "Checked on real events, a batch of one, an empty event and negative cells: "
            f"outputs differ by {made.deviation:.1g} of their size."
        )
    print(printable("\n".join(lines)))
    if made.deviation is None:
        print(f"Warning: the export is unchecked, since {made.written.why_not_run}.", file=sys.stderr)


def _write_folder(
    trained: Trained, target: FolderTarget, options: object, output: str, outputs: Outputs
) -> None:
    """Write a project. It refuses a folder with a user's files, such as another network's reports."""
    if "://" in output:
        raise InputError(f"--output {output}: name a local folder.")
    home = Path(output).expanduser().resolve()
    if home.exists() and not home.is_dir():
        raise InputError(f"--output {home}: is a file, and this format writes a folder.")
    if not outputs.force and (path := next(_users_files(home), None)):
        raise InputError(
            f"--output {home}: holds {path.relative_to(home)}, which tune-sr did not write, or which was "
            "edited since. Nothing was changed. Choose a new folder, or pass --force to replace the "
            "project's files and keep the others."
        )
    with outputs.writing_into(home) as draft:
        lines = target.write(trained, draft, home, options)
        written = {home / path.relative_to(draft) for path in files_in(draft)}
        for path in written:
            own.remember(f"project {home}", str(path))
    for path in set(files_in(home)) - written:
        if own.is_remembered(f"project {home}", str(path)) and is_own_output(path):
            path.unlink()  # An earlier export wrote it, perhaps for a layer that this network lacks.
    if kept := [path.relative_to(home) for path in _users_files(home) if path not in written]:
        lines.append(f"These files are no part of this export, and were kept: {listing(kept, 5)}.")
    print(printable("\n".join([f"Wrote round {trained.winner.experiment.round} to {output}.", *lines])))


def _users_files(home: Path) -> Iterator[Path]:
    return (path for path in files_in(home) if path.suffix not in _BUILT and not is_own_output(path))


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
