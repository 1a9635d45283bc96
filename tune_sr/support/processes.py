"""Identify, signal and clean up after the processes that a search starts."""

import gc
import hashlib
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_MAX_SCRATCH_PATH = 32  # Ray adds some 75 characters for its sockets, whose paths may have 107
_scratch_parent: str | None = None


def collect_rarely() -> None:
    """Slow down Python's cycle collector, which otherwise takes a quarter of torch's import time."""
    gc.set_threshold(50_000, 20, 20)


def stop_signals() -> list[int]:
    """Return the signals by which users and batch systems end a job, except any that `nohup` ignores."""
    optional = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
    heeded = [number for number in optional if signal.getsignal(number) != signal.SIG_IGN]
    return [signal.SIGINT, signal.SIGTERM, *heeded]


def process_table() -> str:
    """Return an id of this boot and PID namespace. A host name is not enough: containers share it."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def host_id() -> str:
    """Return a short name for this host, or for this container if it has its own process ids."""
    return hashlib.sha256((socket.gethostname() + process_table()).encode()).hexdigest()[:8]


def live_process(pid: int, started: float) -> psutil.Process | None:
    """Return the process with this id and start time, or None if it has ended."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def keep_scratch_inside(folder: str | None) -> None:
    """Make all further scratch folders here, where another process removes them if this one is killed."""
    global _scratch_parent
    _scratch_parent = folder


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Make a temporary folder for the block, with a path that is short enough for Ray's sockets."""
    if _scratch_parent:
        folder = tempfile.mkdtemp(prefix="", dir=_scratch_parent)
    else:
        is_short = len(tempfile.gettempdir()) + len("/tune_sr-12345678") <= _MAX_SCRATCH_PATH
        folder = tempfile.mkdtemp(prefix="tune_sr-", dir=None if is_short else "/tmp")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def kill_descendants(of: int | None = None) -> None:
    """Kill all descendants of a process. Repeat, since one may start another just before it dies."""
    for _ in range(100):
        alive = []
        for process in psutil.Process(of).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    alive.append(process)
        if not alive:
            return
