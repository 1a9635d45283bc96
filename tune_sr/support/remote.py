"""Data files on a server: root://, https:// and s3://, through fsspec."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from tune_sr.errors import InputError, redacted, require
from tune_sr.support.s3 import s3_file_system
from tune_sr.support.urls import has_placeholder, learn, revealed

_BLOCK = 2**20  # bytes in one request
_STAMPS = ("size", "ETag", "mtime", "Last-Modified", "Content-MD5")


def is_url(path: str) -> bool:
    return re.match(r"(root|https?|s3)://", path) is not None


def _file_system(url: str) -> tuple[Any, str]:
    """Return the URL's file system, and the file's path in it, with any token."""
    import fsspec

    if has_placeholder(url := revealed(url)):
        raise InputError(f"{url}: its token was not stored. Write the whole URL in the space.")
    parts = urlsplit(url)
    if parts.password is not None:
        raise InputError("a file's URL holds a password. Use a signed URL, or a token as the user name.")
    if parts.scheme == "s3":
        from fsspec.implementations.arrow import ArrowFSWrapper

        return ArrowFSWrapper(s3_file_system(), skip_instance_cache=True), url.removeprefix("s3://")
    for module in ("XRootD", "fsspec_xrootd") if parts.scheme == "root" else ("aiohttp",):
        require(module, "xrootd" if parts.scheme == "root" else "https", f"Reading {parts.scheme}:// files")
    # An instance that fsspec keeps would also keep its listings, and miss that a file has changed.
    return fsspec.url_to_fs(url, skip_instance_cache=True)


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each protocol has its own
        cause = " ".join(redacted(str(error.__cause__ or error)).split())[:200]
        raise InputError(
            f"{url}: cannot be reached ({type(error).__name__}: {cause}). Check the URL."
        ) from None


def matching(url: str) -> list[str]:
    """The URLs that a pattern with * stands for. A web server lists no files."""
    if "*" not in url.partition("?")[0] or url.startswith("http"):
        stamp(url)
        return [url]
    with _reaching(url):
        system, path = _file_system(url)
        names = system.glob(path := path.partition("?")[0])

    def naming(name: str, pattern: str) -> str:
        place, mark, query = pattern.partition("?")
        return place.removesuffix(path) + name + mark + query

    whole = {naming(name, url): naming(name, revealed(url)) for name in names}
    learn(whole)
    return list(whole)


def stamp(url: str) -> list[str]:
    """Return what changes with the file. A hidden query may choose the file, so it counts too."""
    with _reaching(url):
        system, path = _file_system(url)
        info = system.info(path)
    return [*(str(info.get(key)) for key in _STAMPS), hashlib.sha256(revealed(url).encode()).hexdigest()]


@contextmanager
def open_url(url: str) -> Iterator[Any]:
    """Only what is read is fetched, unless a web server cannot send parts of a file."""
    with _reaching(url):
        system, path = _file_system(url)
        in_parts = not url.startswith("http") or _sends_parts(system, path)
        file = system.open(path, "rb", block_size=_BLOCK if in_parts else 0)
    with file, tempfile.TemporaryFile() as copy:
        if not in_parts:
            shutil.copyfileobj(file, copy, _BLOCK)
            copy.seek(0)
        yield file if in_parts else copy


def _sends_parts(system: Any, path: str) -> bool:
    with system.open(path, "rb", cache_type="none") as file:
        try:
            file.seek(1)
            file.read(1)
        except ValueError:
            return False
    return True
