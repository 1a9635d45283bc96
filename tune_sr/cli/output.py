"""Write every command's files, and refuse to overwrite those of the user.

A file is replaced only if it is tune_sr's own, unedited output, or with --force. An input is never replaced.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tune_sr.errors import InputError, is_full
from tune_sr.results.stored import StoredRun
from tune_sr.spec.usercode import sha256_of
from tune_sr.store import own
from tune_sr.store.inputs import files_read, is_among, is_space_of
from tune_sr.store.run import HEADER, LOCK, Run
from tune_sr.support.drafts import draft_folder, is_draft

# An output carries its digest as an extended attribute, for a machine that lacks the user's record.
_ATTRIBUTE = "user.tune_sr"
_NO_ATTRIBUTES = (OSError, AttributeError)  # some file systems lack them, as does Python outside Linux


class Outputs:
    """Checks and writes the outputs of a command that reads these runs and these input files."""

    def __init__(self, *, force: bool, runs: Iterable[StoredRun] = (), inputs: Iterable[str] = ()) -> None:
        self.force, self._runs, self._inputs = force, list(runs), list(inputs)
        for stored in self._runs:
            self._inputs += files_read(stored.settings, stored.header.code)

    def file(self, name: str, suffixes: Sequence[str]) -> Path:
        """Return the path that --output names. Call it before the work, so that a refusal comes early."""
        path = Path(name).expanduser()
        if path.suffix not in suffixes or "://" in name:
            raise InputError(f"--output {name}: name a local file that ends in {' or '.join(suffixes)}.")
        self.check(path)
        return path

    def check(self, path: Path) -> None:
        """Raise InputError unless a file may be written at `path`."""
        if not os.path.lexists(path):
            return
        if path.is_dir():
            raise InputError(f"{path} is a folder, where a file is to be written. Choose another name.")
        if self.is_input(path):
            raise InputError(
                f"writing {path} would overwrite a file which this command or the run reads. "
                "Choose another name; --force does not replace an input."
            )
        if not self.force and not is_own_output(path):
            raise InputError(
                f"{path} exists already, and tune-sr did not write it, or it was edited since. "
                "Nothing was changed. Move it, write elsewhere, or pass --force to replace it."
            )

    def is_input(self, path: Path) -> bool:
        runs = [stored.run for stored in self._runs]
        return is_among(path, self._inputs) or any(
            is_space_of(run, path) or _is_in(run, path) for run in runs
        )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path with the same name, which becomes `path` if the block ends well."""
        with self.writing_into(path.parent, path) as draft:
            yield draft / path.name

    @contextmanager
    def writing_into(self, folder: Path, named: Path | None = None) -> Iterator[Path]:
        """Yield an empty folder, whose files move to `folder` if the block ends well and all of them may.

        `named` is the output that an error names, if that is not the folder.
        """
        named = named or folder
        with ExitStack() as stack:
            try:
                existing = next(one for one in (folder, *folder.absolute().parents) if os.path.lexists(one))
                draft = stack.enter_context(draft_folder(existing.absolute()))
            except OSError as error:
                if is_full(error):
                    raise OSError(error.errno, error.strerror, str(named)) from None
                raise InputError(
                    f"{named}: cannot make its folder, or write there ({error.strerror})."
                ) from None
            try:
                yield draft
                self._move(draft, folder)
            except OSError as error:
                if error.errno and (error.filename is None or str(error.filename).startswith(str(draft))):
                    error.filename = str(named)
                raise

    def _move(self, draft: Path, folder: Path) -> None:
        """Record the files before moving any, so that a command that is killed here can be run again."""
        places = {file: folder / file.relative_to(draft) for file in files_in(draft)}
        for place in places.values():
            self.check(place)
        for file, place in places.items():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
            own.remember(_subject(place), digest := sha256_of(file))
            with suppress(*_NO_ATTRIBUTES):
                os.setxattr(file, _ATTRIBUTE, _seal(place, digest))
        for file, place in places.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            file.replace(place)


def is_own_output(path: Path) -> bool:
    """Return whether a command of this user wrote the file there, with the content that it has now."""
    if path.is_symlink() or not path.is_file():
        return False
    seal = None
    with suppress(*_NO_ATTRIBUTES):
        seal = os.getxattr(path, _ATTRIBUTE) if path.stat().st_uid == os.getuid() else None
    if not (seal or own.is_known(_subject(path))):  # spare reading a large file of the user's
        return False
    digest = sha256_of(path)
    return seal == _seal(path, digest) or own.is_remembered(_subject(path), digest)


def files_in(folder: Path) -> Iterator[Path]:
    """Yield the files and links at any depth, less other commands' unfinished output."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        if path.is_symlink() or not path.is_dir():
            yield path
        elif not is_draft(path):
            yield from files_in(path)


def _subject(path: Path) -> str:
    return f"output {path.parent.resolve() / path.name}"


def _seal(path: Path, digest: str) -> bytes:
    """Hash a file's digest with its path, so that a copy which keeps the attribute counts as the user's."""
    return hashlib.sha256(os.fsencode(f"{_subject(path)} {digest}")).hexdigest().encode()


def _is_in(run: Run, path: Path) -> bool:
    """Return whether this is one of the run's own files, and not an export that was put beside them."""
    own_names = (HEADER, LOCK, *run.in_the_way())
    return any(path.resolve().is_relative_to(Path(run.location, name).resolve()) for name in own_names)
