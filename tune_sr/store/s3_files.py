"""A run's files on S3. Each read and each write is one request, and an outage is waited out."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

from botocore import exceptions
from urllib3.exceptions import HTTPError

from tune_sr.errors import InputError
from tune_sr.store.files import Files
from tune_sr.support.retries import FIRST_CONTACT_SECONDS, retried
from tune_sr.support.s3 import error_code, may_pass, s3_client

OUTAGE_SECONDS = 900.0
_MOST_REMEMBERED = 256  # files that are being appended to

T = TypeVar("T")


class S3Files(Files):
    """Takes credentials only from the environment or the AWS files, so that no URI or log can hold them."""

    is_remote = True

    def __init__(self, uri: str) -> None:
        self.location = uri.partition("?")[0].rstrip("/")
        self._bucket, _, self._prefix = self.location.removeprefix("s3://").partition("/")
        self._options = dict(parse_qsl(urlsplit(uri).query))
        if "@" in self._bucket or ":" in self._bucket or "@" in urlsplit(uri).query:
            raise InputError(
                "the s3:// URI holds credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
            )
        if self._options.keys() - {"endpoint_override", "scheme", "region"}:
            raise InputError(f"{self.location}: the URI's options are endpoint_override, scheme and region.")
        self._client: Any = None
        self._waits, self._has_answered = True, False
        self._appended: OrderedDict[str, bytes] = OrderedDict()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_client": None, "_appended": OrderedDict()}

    def without_retries(self) -> "S3Files":
        other = copy.copy(self)
        other._client, other._waits = self._s3, False
        return other

    @property
    def _s3(self) -> Any:
        if self._client is None:
            self._client = s3_client(self._options)
        return self._client

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def _request(self, verb: str, name: str, send: Callable[[], T]) -> T:
        patience = OUTAGE_SECONDS if self._has_answered else FIRST_CONTACT_SECONDS
        try:
            answer = retried(send, may_pass, patience * self._waits)
        except (exceptions.BotoCoreError, exceptions.ClientError, HTTPError) as error:
            self._has_answered = False  # whatever tidies up after this must not wait as long again
            raise self._failure(verb, name, " ".join(str(error).split()).rstrip(".")) from None
        self._has_answered = True
        return answer

    def _body(self, name: str) -> Any:
        return self._s3.get_object(Bucket=self._bucket, Key=self._key(name))["Body"]

    def read(self, name: str) -> bytes | None:
        def get() -> bytes | None:
            try:
                return self._body(name).read()
            except exceptions.ClientError as error:
                if error_code(error) in ("NoSuchKey", "NoSuchBucket"):
                    return None
                raise

        return self._request("read", name, get)

    def write(self, name: str, content: bytes) -> None:
        self._appended.pop(name, None)
        self._request(
            "write", name, lambda: self._s3.put_object(Bucket=self._bucket, Key=self._key(name), Body=content)
        )

    def append(self, name: str, content: bytes) -> None:
        """Rewrite the file with the content added. Only the first append reads it; later ones use a copy."""
        before = self._appended[name] if name in self._appended else self.read(name) or b""
        try:
            self.write(name, before + content)
            before += content
        finally:  # after a failure, the next attempt replaces whatever has arrived
            self._appended[name] = before
            if len(self._appended) > _MOST_REMEMBERED:
                self._appended.popitem(last=False)

    def _listing(self, folder: str, **options: str) -> list[str]:
        """Return the full S3 keys in a folder."""

        def pages() -> list[Any]:
            paginator = self._s3.get_paginator("list_objects_v2")
            return list(paginator.paginate(Bucket=self._bucket, Prefix=self._inside(folder), **options))

        keys = []
        for page in self._request("list", folder, pages):
            keys += [entry["Key"] for entry in page.get("Contents", [])]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
        return keys

    def _inside(self, folder: str) -> str:
        return f"{self._key(folder)}/".lstrip("/")

    def names(self, folder: str) -> list[str]:
        """List a folder, without the empty object that some clients leave to stand for the folder itself."""
        keys = self._listing(folder, Delimiter="/")
        return sorted({key.removeprefix(self._inside(folder)).rstrip("/") for key in keys} - {""})

    def remove(self, name: str) -> None:
        self._delete(name, self._key(name))

    def remove_folder(self, name: str) -> None:
        for key in self._listing(name):
            self._delete(name, key)

    def _delete(self, name: str, key: str) -> None:
        self._request("remove", name, partial(self._s3.delete_object, Bucket=self._bucket, Key=key))

    def upload(self, source: Path, name: str) -> None:
        def put() -> None:
            with source.open("rb") as file:
                self._s3.upload_fileobj(file, self._bucket, self._key(name))  # in parts, if it is large

        with self._doing("write", name):
            self._request("write", name, put)

    def download(self, name: str, target: Path) -> None:
        def get() -> None:
            with target.open("wb") as file:
                file.writelines(self._body(name).iter_chunks(2**23))

        self._request("copy", name, get)
