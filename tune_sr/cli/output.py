"""The file that a command writes."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tune_sr.errors import InputError
from tune_sr.results.stored import StoredRun


def checked_output(
    name: str, suffixes: Sequence[str], runs: Iterable[StoredRun], inputs: Iterable[str] = ()
) -> Path:
    """A permitted output, with its folder made."""
    path = permitted_output(name, suffixes, runs, inputs)
    make_folder_for(path)
    return path


def permitted_output(
    name: str, suffixes: Sequence[str], runs: Iterable[StoredRun], inputs: Iterable[str] = ()
) -> Path:
    """Refuses to replace a file that the command or a run reads."""
    path = Path(name).expanduser()
    if path.suffix not in suffixes or "://" in name:
        raise InputError(f"--output {name}: name a local file that ends in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise InputError(f"--output {name}: is a folder. Name a file.")
    precious = [*inputs, *(file for stored in runs for file in _files_read_by(stored))]
    if path.exists() and any(Path(file).exists() and path.samefile(file) for file in precious):
        raise InputError(
            f"--output {name}: that would overwrite data which the run or this command reads. "
            "Choose another name."
        )
    return path


def make_folder_for(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output {path}: cannot make its folder ({error.strerror}).") from None


def _files_read_by(stored: StoredRun) -> Iterator[str]:
    for sample in stored.settings.data.samples().values():
        for source in (sample.inputs, sample.targets):
            if source and source.files:
                yield from source.files
    if stored.settings.search.weights_file:
        yield stored.settings.search.weights_file
    for winner in stored.winners:
        yield f"{stored.run.location}/{winner.result.checkpoint.file}"
