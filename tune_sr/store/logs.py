"""Append to a run's log files. A log that cannot be written never ends or delays a search."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tune_sr.errors import redacted
from tune_sr.store.files import Files, StorageError

_MOST_WAITING = 2**22  # bytes of one file
_LONGEST_WAIT = 30.0  # seconds
_GROWTH = 1 / 8  # a remote file is rewritten for each append, so it waits until it has grown by this share


@dataclass
class _Log:
    waiting: bytearray = field(default_factory=bytearray)
    written: int = 0
    tried: float = 0.0


class Logs:
    """Buffers what could not be written, and tries it again at the next append and in `flush`."""

    def __init__(self, files: Files, warn: Callable[[str], None] = lambda text: None) -> None:
        self._files, self._warn = files.without_retries(), warn
        self._logs: dict[str, _Log] = {}
        self._has_warned = False

    def append(self, name: str, content: bytes) -> None:
        if name.endswith(".txt"):  # users' code and libraries print URLs
            content = redacted(content.decode(errors="replace")).encode()
        log = self._logs.setdefault(name, _Log())
        if len(log.waiting) < _MOST_WAITING:
            log.waiting += content
        has_grown = len(log.waiting) >= _GROWTH * log.written
        if not self._files.is_remote or has_grown or time.monotonic() - log.tried > _LONGEST_WAIT:
            self._write(name, log)

    def flush(self) -> None:
        """Write all that is buffered. On a remote storage, where failures are slow, stop at the first."""
        for name, log in self._logs.items():
            if log.waiting and not self._write(name, log) and self._files.is_remote:
                return

    def _write(self, name: str, log: _Log) -> bool:
        log.tried = time.monotonic()
        try:
            self._files.append(name, bytes(log.waiting))
        except StorageError as error:
            self.failed(error)
            return False
        log.written += len(log.waiting)
        log.waiting.clear()
        return True

    def failed(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = str(error).partition(". Nothing recorded")[0]
            self._warn(f"{cause}. The search goes on, and its logs may lag or have gaps.")
