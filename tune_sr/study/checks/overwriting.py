"""Refuse a search that would overwrite its own inputs, or files of the user's in the run's folder."""

from pathlib import Path

from tune_sr.errors import InputError, listing
from tune_sr.spec.space import Space
from tune_sr.store import readable
from tune_sr.store.code import UserCode
from tune_sr.store.inputs import files_read, is_among
from tune_sr.store.run import LOG, Run

_SPACE = "space.yaml"


def refuse_for_new_run(run: Run, space: Space, code: UserCode, *, force: bool) -> None:
    """Refuse a folder with files in the way. --force covers only those that cannot pass for records."""
    names = run.in_the_way()
    _refuse_inputs(run, space, code, names)
    can_be_forced = all(readable.NAMES.fullmatch(name) or name == LOG for name in names)
    if names and not (force and can_be_forced):
        raise InputError(
            f"{run.location} is not a run, and a search would overwrite its {listing(names)}. "
            f"Choose another --out{', or pass --force' if can_be_forced else ''}."
        )


def refuse_for_resume(run: Run, space: Space, code: UserCode, *, force: bool) -> None:
    spared = _SPACE if reads_runs_space(run, space) else None
    _refuse_inputs(run, space, code, [name for name in run.in_the_way() if name != spared])
    if not force:
        readable.refuse_edited(run.files, but=spared)


def reads_runs_space(run: Run, space: Space) -> bool:
    """Return whether the search was given the run's own space.yaml, which it then leaves as it is."""
    return is_among(Path(run.location, _SPACE), [str(space.document.path or "")])


def _refuse_inputs(run: Run, space: Space, code: UserCode, names: list[str]) -> None:
    inputs = [*files_read(space.settings, code.bundles), str(space.document.path or "")]
    paths = [path for name in names if (path := Path(run.location, name)).is_file()]
    if read := [path.name for path in paths if is_among(path, inputs)]:
        raise InputError(
            f"a search in {run.location} would overwrite its {listing(read)}, which it reads. "
            "Choose another --out."
        )
