"""Whole files below one root, on a file system or on S3."""

import json
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

from pydantic import ValidationError

from tune_sr.errors import InputError, SearchError
from tune_sr.support.json_values import Record, finite
from tune_sr.support.s3 import connect_to_s3

R = TypeVar("R", bound=Record)


class StorageError(SearchError):
    """The storage failed. That is never a trial's fault."""


class Files(ABC):
    """Names are relative, with forward slashes. A reader sees a file whole, or not at all."""

    location: str

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What is directly inside; nothing if there is no such folder."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file or a folder, if it is there."""

    @abstractmethod
    def upload(self, source: Path, name: str) -> None: ...

    @abstractmethod
    def download(self, name: str, target: Path) -> None: ...

    def append(self, name: str, content: bytes) -> None:
        self.write(name, (self.read(name) or b"") + content)

    def read_json(self, name: str) -> Any:
        content = self.read(name)
        try:
            return None if content is None else json.loads(content)
        except ValueError:
            raise self._damaged(name) from None

    def read_record(self, name: str, kind: type[R]) -> R | None:
        values = self.read_json(name)
        try:
            return kind.model_validate(values) if values else None
        except ValidationError:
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
            raise StorageError(
                f"cannot {verb} {self.location}/{name}: {error.strerror or error}. "
                "Nothing recorded is lost: mend the storage, then run the same command again."
            ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` if the block ends well."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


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
        with self._doing("write", name), self._target(name).open("ab") as file:
            file.write(content)

    def names(self, folder: str) -> list[str]:
        return sorted(os.listdir(self.root / folder)) if (self.root / folder).is_dir() else []

    def remove(self, name: str) -> None:
        with self._doing("remove", name), suppress(FileNotFoundError):
            (shutil.rmtree if (self.root / name).is_dir() else os.unlink)(self.root / name)

    def upload(self, source: Path, name: str) -> None:
        with self._doing("write", name), replacing(self._target(name)) as temporary:
            shutil.copyfile(source, temporary)

    def download(self, name: str, target: Path) -> None:
        with self._doing("copy", name):
            shutil.copyfile(self.root / name, target)


class S3Files(Files):
    """Credentials come from the environment or the AWS files alone, so that no URI or log can hold them."""

    def __init__(self, uri: str) -> None:
        self.location = uri.partition("?")[0].rstrip("/")
        self._options = dict(parse_qsl(urlsplit(uri).query))
        if (
            "@" in uri.removeprefix("s3://").partition("/")[0]
            or "@" in urlsplit(uri).query
            or ":" in self.location[5:].partition("/")[0]
        ):
            raise InputError(
                "the s3:// URI holds credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
            )
        if self._options.keys() - {"endpoint_override", "scheme", "region"}:
            raise InputError(f"{self.location}: the URI's options are endpoint_override, scheme and region.")
        self._connection: Any = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_connection": None}

    @property
    def _s3(self) -> Any:
        if self._connection is None:
            self._connection = connect_to_s3(self._options)
        return self._connection

    def _path(self, name: str) -> str:
        return f"{self.location.removeprefix('s3://')}/{name}".rstrip("/")

    def read(self, name: str) -> bytes | None:
        with (
            self._doing("read", name),
            suppress(FileNotFoundError),
            self._s3.open_input_file(self._path(name)) as file,
        ):
            return file.read()
        return None

    def write(self, name: str, content: bytes) -> None:
        with (
            self._doing("write", name),
            self._s3.open_output_stream(self._path(name), compression=None) as file,
        ):
            file.write(content)

    def names(self, folder: str) -> list[str]:
        from pyarrow import fs

        with self._doing("list", folder):
            found = self._s3.get_file_info(fs.FileSelector(self._path(folder), allow_not_found=True))
        return sorted(entry.base_name for entry in found)

    def remove(self, name: str) -> None:
        inside = self.names(name)
        for child in inside:
            self.remove(f"{name}/{child}")
        with self._doing("remove", name), suppress(FileNotFoundError):
            if self._s3.get_file_info(self._path(name)).is_file:
                self._s3.delete_file(self._path(name))
            else:
                self._s3.delete_dir(self._path(name))

    def upload(self, source: Path, name: str) -> None:
        with (
            self._doing("write", name),
            source.open("rb") as file,
            self._s3.open_output_stream(self._path(name), compression=None) as remote,
        ):
            shutil.copyfileobj(file, remote, 2**23)

    def download(self, name: str, target: Path) -> None:
        with (
            self._doing("copy", name),
            self._s3.open_input_file(self._path(name)) as remote,
            target.open("wb") as file,
        ):
            shutil.copyfileobj(remote, file, 2**23)


def open_files(location: str | os.PathLike[str]) -> Files:
    text = os.fspath(location)
    if text.startswith("s3://"):
        return S3Files(text)
    if "://" in text:
        raise InputError(
            f"{text.partition('://')[0]}:// is not supported. A run is a folder or an s3:// URI."
        )
    return LocalFiles(Path(text))
