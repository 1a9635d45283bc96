"""Retry a request to a server after a transient failure."""

import io
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

FIRST_CONTACT_SECONDS = 4.0  # a server that has never answered is likelier mistyped than down
_READ_SECONDS = 60.0


def retried(send: Callable[[], T], may_pass: Callable[[Exception], bool], seconds: float) -> T:
    """Return what `send` returns. While its errors are transient, call it again for up to `seconds`."""
    deadline, pause = 0.0, 0.1
    while True:
        try:
            return send()
        except Exception as error:
            deadline = deadline or time.monotonic() + seconds
            if not may_pass(error) or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 5)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_untrusted(error: Exception) -> bool:
    """Return whether a server's certificate was refused, which no repetition would mend."""
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error))


def is_dropped(error: Exception) -> bool:
    """Return whether a web server broke off a connection that it had accepted."""
    from aiohttp import ClientPayloadError, ServerDisconnectedError

    kinds = (ssl.SSLError, ConnectionResetError, BrokenPipeError, ClientPayloadError, ServerDisconnectedError)
    return any(isinstance(cause, kinds) for cause in _causes(error)) and not is_untrusted(error)


class RetriedFile(io.RawIOBase):
    """A file on a server, whose reads are retried after a transient failure."""

    def __init__(self, file: Any, may_pass: Callable[[Exception], bool]) -> None:
        self._file, self._may_pass = file, may_pass

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        start = self._file.tell()

        def attempt() -> bytes:
            self._file.seek(start)
            return self._file.read(-1 if size is None else size)

        return retried(attempt, self._may_pass, _READ_SECONDS)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)
