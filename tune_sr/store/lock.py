"""One launch at a time. The lock is a lease that its holder renews."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from tune_sr.errors import InputError
from tune_sr.store.files import LocalFiles, StorageError
from tune_sr.store.records import LockHolder
from tune_sr.store.run import LOCK, Run

LEASE_SECONDS = 60


def _process_table() -> str:
    """Equal for two processes only if they see the same process ids: containers share host names."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def holder(run: Run) -> LockHolder | None:
    with suppress(ValueError):
        return LockHolder.model_validate_json(run.files.read(LOCK) or b"")
    return None


def _is_here(other: LockHolder) -> bool:
    return (other.host, other.process_table) == (socket.gethostname(), _process_table())


def _is_alive(other: LockHolder) -> bool:
    try:
        process = psutil.Process(other.pid)
        return abs(process.create_time() - other.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def release_dead(run: Run, process: int) -> None:
    """Remove the lock, if this process, which has been killed, holds it."""
    other = holder(run)
    if other and _is_here(other) and other.pid == process:
        if run.header():
            run.log("Interrupted.")
        run.files.remove(LOCK)


def _refuse_if_live(run: Run) -> None:
    other = holder(run)
    if other is None:
        return
    if _is_here(other):
        if _is_alive(other) and _same_place(other.location, run.location):
            raise InputError(
                f"{run.location} is in use by a running search (process {other.pid}). "
                "Wait for it, stop it, or choose another --out."
            )
        return
    left = other.renewed + LEASE_SECONDS - time.time()
    if left > 0:
        raise InputError(
            f"{run.location} is in use by a running search on {other.host} (process {other.pid}). "
            f"If that has died, its lease ends in {left:.0f} s: try again then."
        )


def _same_place(first: str, second: str) -> bool:
    """False for the lock that came along in a copy of a live run."""
    return first == second or (
        os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
    )


class Lease:
    def __init__(self, run: Run) -> None:
        self.token, self._run, self._lost = uuid.uuid4().hex, run, False
        self._ended = threading.Event()

    def check(self) -> None:
        if self._lost:
            raise StorageError(f"another launch has taken over {self._run.location}, so this one stops.")

    def _is_mine(self) -> bool:
        other = holder(self._run)
        return other is None or other.token == self.token

    def _write(self) -> None:
        me = LockHolder(
            token=self.token,
            host=socket.gethostname(),
            process_table=_process_table(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            renewed=time.time(),
            location=self._run.location,
        )
        self._run.files.write_record(LOCK, me)

    def _renew(self) -> None:
        while not self._lost and not self._ended.wait(LEASE_SECONDS / 6):
            with suppress(StorageError):  # the search's own next write reports it
                self._lost = not self._is_mine()
                if not self._lost:
                    self._write()


@contextmanager
def locked(run: Run) -> Iterator[Lease]:
    lease, files = Lease(run), run.files
    alone: AbstractContextManager[Any] = nullcontext()
    if isinstance(files, LocalFiles):
        try:
            files.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot make the folder {run.location}: {error.strerror}. Choose another --out."
            ) from None
        alone = FileLock(files.root / ".lock")
    with alone:
        _refuse_if_live(run)
        lease._write()
    if not isinstance(files, LocalFiles):
        time.sleep(1)  # S3 has no locks: of two launches that both wrote, the later one has won by now
    if not lease._is_mine():
        raise InputError(f"{run.location} is in use by a search that has just started. Choose another --out.")
    thread = threading.Thread(target=lease._renew, daemon=True)
    thread.start()
    try:
        yield lease
    finally:
        lease._ended.set()
        thread.join()
        with suppress(StorageError):
            if lease._is_mine():
                files.remove(LOCK)
