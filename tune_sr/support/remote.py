"""Open and list data files at root://, https:// and s3:// URLs, through fsspec."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from tune_sr.errors import InputError, redacted, require
from tune_sr.support import s3
from tune_sr.support.retries import FIRST_CONTACT_SECONDS, RetriedFile, is_dropped, retried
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
        from tune_sr.support.s3_data import S3Data

        return S3Data(), url.removeprefix("s3://")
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
    except Exception as error:  # each protocol raises its own types of error
        cause = " ".join(redacted(str(error.__cause__ or error)).split())[:200]
        raise InputError(
            f"{url}: cannot be reached ({type(error).__name__}: {cause}). Check the URL."
        ) from None


def _may_pass(url: str) -> Callable[[Exception], bool]:
    """Return the test of whether a failed request is worth repeating. XRootD repeats its own."""
    if url.startswith("http"):
        return is_dropped
    return s3.may_pass if url.startswith("s3") else lambda _: False


def _asking(url: str, send: Callable[[], Any]) -> Any:
    return retried(send, _may_pass(url), FIRST_CONTACT_SECONDS)


def matching(url: str) -> list[str]:
    """Return the URLs that match a pattern with *. A web server lists no files, so * is literal there."""
    if "*" not in url.partition("?")[0] or url.startswith("http"):
        stamp(url)
        return [url]
    with _reaching(url):
        system, path = _file_system(url)
        path = path.partition("?")[0]
        names = _asking(url, lambda: system.glob(path))

    def naming(name: str, pattern: str) -> str:
        place, mark, query = pattern.partition("?")
        return place.removesuffix(path) + name + mark + query

    whole = {naming(name, url): naming(name, revealed(url)) for name in names}
    learn(whole)
    return list(whole)


def stamp(url: str) -> list[Any]:
    """Return values that change whenever a local or remote file does. A URL's hidden query counts too."""
    if not is_url(url):
        stat = os.stat(url)
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
    with _reaching(url):
        system, path = _file_system(url)
        info = _asking(url, lambda: system.info(path))
    return [*(str(info.get(key)) for key in _STAMPS), hashlib.sha256(revealed(url).encode()).hexdigest()]


@contextmanager
def open_url(url: str) -> Iterator[Any]:
    """Open a remote file for reading in parts. Download it whole if a web server cannot send parts."""
    with ExitStack() as stack:
        with _reaching(url):
            system, path = _file_system(url)
            if url.startswith("http") and not _asking(url, lambda: _sends_parts(system, path)):
                file: Any = stack.enter_context(tempfile.TemporaryFile())
                _asking(url, lambda: _copy(system, path, file))
            else:
                opened = stack.enter_context(_asking(url, lambda: system.open(path, "rb", block_size=_BLOCK)))
                file = RetriedFile(opened, _may_pass(url))
        yield file


def _copy(system: Any, path: str, target: Any) -> None:
    target.seek(0)
    target.truncate()
    with system.open(path, "rb", block_size=0) as file:
        shutil.copyfileobj(file, target, _BLOCK)
    target.seek(0)


def _sends_parts(system: Any, path: str) -> bool:
    with system.open(path, "rb", cache_type="none") as file:
        try:
            file.seek(1)
            file.read(1)
        except ValueError:
            return False
    return True
