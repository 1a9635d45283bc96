"""Allow one launch at a time on a run. The lock is a lease that its holder keeps renewing."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tune_sr.errors import InputError
from tune_sr.store.files import Files, LocalFiles, StorageError
from tune_sr.store.records import LockHolder
from tune_sr.store.run import HEADER, LOCK, LOG, Run, log_line
from tune_sr.support.locks import exclusively
from tune_sr.support.processes import live_process, process_table

LEASE_SECONDS = 60


def holder(files: Files) -> LockHolder | None:
    with suppress(ValueError):
        return LockHolder.model_validate_json(files.read(LOCK) or b"")
    return None


def _is_here(other: LockHolder) -> bool:
    return (other.host, other.process_table) == (socket.gethostname(), process_table())


def release_dead(run: Run, process: int) -> None:
    """Remove the lock if it is held by `process`, which the caller has killed."""
    files = run.files.without_retries()  # a batch system gives a job seconds to end
    other = holder(files)
    if other and _is_here(other) and other.pid == process:
        with suppress(StorageError):
            if files.read(HEADER):
                files.append(LOG, log_line("Interrupted."))
        files.remove(LOCK)


def _refuse_if_live(run: Run) -> None:
    other = holder(run.files)
    if other is None:
        return
    if _is_here(other):
        if live_process(other.pid, other.started) and _same_place(other.location, run.location):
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
    """Return whether two locations are one run. A copy of a live run has its lock, but is another run."""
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

    def _is_mine(self, files: Files) -> bool:
        other = holder(files)
        return other is None or other.token == self.token

    def _write(self, files: Files) -> None:
        me = LockHolder(
            token=self.token,
            host=socket.gethostname(),
            process_table=process_table(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            renewed=time.time(),
            location=self._run.location,
        )
        files.write_record(LOCK, me)

    def _renew(self, files: Files) -> None:
        """Keep renewing the lease. `files` must not retry, or a late write could displace the next holder."""
        while not self._lost and not self._ended.wait(LEASE_SECONDS / 6):
            with suppress(StorageError):  # the search's own next write reports it
                self._lost = not self._is_mine(files)
                if not self._lost:
                    self._write(files)


@contextmanager
def locked(run: Run) -> Iterator[Lease]:
    lease, files = Lease(run), run.files
    with _one_at_a_time(files):
        _refuse_if_live(run)
        lease._write(files)
    if files.is_remote:
        time.sleep(1)  # S3 has no locks: of two launches that both wrote, the later one has won by now
    if not lease._is_mine(files):
        raise InputError(f"{run.location} is in use by a search that has just started. Choose another --out.")
    thread = threading.Thread(target=lease._renew, args=[files.without_retries()], daemon=True)
    thread.start()
    try:
        yield lease
    finally:
        lease._ended.set()
        thread.join()
        with suppress(StorageError):
            if lease._is_mine(files):
                files.remove(LOCK)


@contextmanager
def _one_at_a_time(files: Files) -> Iterator[None]:
    with ExitStack() as stack:
        if isinstance(files, LocalFiles):
            try:
                files.root.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(
                    f"cannot make the folder {files.location}: {error.strerror}. Choose another --out."
                ) from None
            with files._doing("write", LOCK):
                stack.enter_context(exclusively(files.root / "lock"))
        yield
