"""Read data files on S3 through fsspec's interface. Only the parts that are read are fetched."""

from typing import Any

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from tune_sr.support.s3 import s3_client


class S3Data(AbstractFileSystem):
    """A file system with paths BUCKET/KEY. It follows the same AWS settings as a run's own files."""

    cachable = False  # an instance that fsspec kept would miss a change of the settings

    def __init__(self) -> None:
        super().__init__()
        self.client = s3_client({}, may_be_anonymous=True)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        head = self.client.head_object(**_address(path))
        return {"name": path, "type": "file", "size": head["ContentLength"], "ETag": head["ETag"]}

    def find(self, path: str, *_: Any, **__: Any) -> dict[str, dict[str, Any]]:
        """Return the files in a folder and below it, among which `glob` looks."""
        bucket, _slash, folder = path.partition("/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=folder)
        names = (f"{bucket}/{entry['Key']}" for page in pages for entry in page.get("Contents", []))
        return {name: {"name": name, "type": "file"} for name in names if not name.endswith("/")}

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **_: Any) -> "_Object":
        return _Object(self, path, mode, block_size)


class _Object(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        """Return these bytes. A file that has been replaced since it was opened raises an error."""
        if start >= min(end, self.size):
            return b""
        wanted = {"Range": f"bytes={start}-{end - 1}", "IfMatch": self.details["ETag"]}
        return self.fs.client.get_object(**_address(self.path), **wanted)["Body"].read()


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}
