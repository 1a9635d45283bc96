"""The interface to a run's storage, and its implementation for a local folder."""

import json
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tune_sr.errors import InputError, SearchError
from tune_sr.support.json_values import Json, Record, finite
from tune_sr.support.urls import hidden_in_record

R = TypeVar("R", bound=Record)


class StorageError(SearchError):
    """The storage failed. That is never a trial's fault."""


class Files(ABC):
    """The files below one root. Names are relative, with forward slashes, and every write is atomic."""

    location: str
    is_remote = False  # on a remote storage, an append rewrites the file and nothing can be locked

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return the file's content, or None if it does not exist."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """List the folder's files and subfolders. A missing folder gives an empty list."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete the file if it exists."""

    @abstractmethod
    def remove_folder(self, name: str) -> None:
        """Delete the folder if it exists."""

    @abstractmethod
    def upload(self, source: Path, name: str) -> None: ...

    @abstractmethod
    def download(self, name: str, target: Path) -> None:
        """Copy a file to a local path. Raise OSError if that path cannot be written."""

    @abstractmethod
    def append(self, name: str, content: bytes) -> None:
        """Append all of the content or none. Only one process at a time may append to a file."""

    def without_retries(self) -> "Files":
        """Return a view of these files that fails at once during an outage, where this one would wait."""
        return self

    def read_json(self, name: str) -> Any:
        content = self.read(name)
        try:
            values = None if content is None else json.loads(content)
        except ValueError:
            raise self._damaged(name) from None
        return hidden_in_record(values) if content and b"://" in content else values

    def read_record(self, name: str, kind: type[R], upgrade: Callable[[Json], Json] = dict) -> R | None:
        """Return a JSON file as a record, or None if it is absent. `upgrade` converts an earlier format."""
        values = self.read_json(name)
        try:
            return kind.model_validate(upgrade(values)) if values else None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._damaged(name) from None

    def write_record(self, name: str, record: Record) -> None:
        self.write_json(name, record.model_dump())

    def _damaged(self, name: str) -> InputError:
        return InputError(f"{self.location}/{name} is damaged. Restore it from a copy, or remove it.")

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(finite(value), allow_nan=False).encode())

    @contextmanager
    def _doing(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(verb, name, error.strerror or error) from None

    def _failure(self, verb: str, name: str, cause: object) -> StorageError:
        return StorageError(
            f"cannot {verb} {self.location}/{name}: {cause}. "
            "Nothing recorded is lost: mend the storage, then run the same command again."
        )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no error."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.filename in (None, str(temporary)):  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


class LocalFiles(Files):
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.location = str(self.root)

    def _target(self, name: str) -> Path:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def read(self, name: str) -> bytes | None:
        with self._doing("read", name), suppress(FileNotFoundError, NotADirectoryError):
            return (self.root / name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._doing("write", name), replacing(self._target(name)) as temporary:
            temporary.write_bytes(content)

    def append(self, name: str, content: bytes) -> None:
        with self._doing("write", name):
            path = self._target(name)
            before = path.stat().st_size if path.exists() else 0
            try:
                with path.open("ab") as file:
                    file.write(content)
            except OSError:
                with suppress(OSError):
                    os.truncate(path, before)
                raise

    def names(self, folder: str) -> list[str]:
        with self._doing("list", folder), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.root / folder))
        return []

    def remove(self, name: str) -> None:
        with self._doing("remove", name), suppress(FileNotFoundError):
            os.unlink(self.root / name)

    def remove_folder(self, name: str) -> None:
        with self._doing("remove", name), suppress(FileNotFoundError):
            shutil.rmtree(self.root / name)

    def upload(self, source: Path, name: str) -> None:
        with self._doing("write", name), replacing(self._target(name)) as temporary:
            shutil.copyfile(source, temporary)

    def download(self, name: str, target: Path) -> None:
        with self._doing("copy", name):
            source = (self.root / name).open("rb")
        with source, target.open("wb") as file:
            shutil.copyfileobj(source, file, 2**23)
