"""The file that a command writes."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tune_sr.errors import InputError
from tune_sr.results import Results


def checked_output(
    name: str, suffixes: Sequence[str], runs: Iterable[Results], inputs: Iterable[str] = ()
) -> Path:
    """Refuses to replace a file that the command or a run reads. Makes the folder."""
    path = Path(name).expanduser()
    if path.suffix not in suffixes or "://" in name:
        raise InputError(f"--output {name}: name a local file that ends in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise InputError(f"--output {name}: is a folder. Name a file.")
    precious = list(inputs)
    for results in runs:
        sides = [
            side
            for sample in results._settings.data.samples().values()
            for side in (sample.inputs, sample.targets)
        ]
        precious += [file for side in sides if side for file in side.files or []]
        precious += filter(None, [results._settings.search.initial_weights])
        precious += [
            f"{results._run.location}/{result['checkpoint']['file']}" for _, result in results._winners
        ]
    if path.exists() and any(Path(file).exists() and path.samefile(file) for file in precious):
        raise InputError(
            f"--output {name}: that would overwrite data which the run or this command reads. "
            "Choose another name."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output {name}: cannot make its folder ({error.strerror}).") from None
    return path
