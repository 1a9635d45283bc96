"""Run the command's search in a child process, so that stopping it does not depend on Ray.

A batch system signals Ray's processes along with ours, and a driver that has lost them hangs, crashes or
exits with a status of its own. The store is safe against a kill at any moment, so the parent simply kills
everything that the search started, tidies up, and exits with the right status.
"""

import ctypes
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

_STOPS = (signal.SIGINT, signal.SIGTERM)
_MAX_SCRATCH_PATH = 32  # Ray adds some 75 characters for its sockets, whose paths may have 107
_scratch: list[str] = []


@contextmanager
def scratch_folder() -> Iterator[str]:
    """A folder with a short path. Under a supervisor it goes even if this process is killed."""
    short = len(tempfile.gettempdir()) + len("/tune_sr-12345678") <= _MAX_SCRATCH_PATH
    inside = _scratch[0] if _scratch else None if short else "/tmp"
    folder = tempfile.mkdtemp(prefix="" if _scratch else "tune_sr-", dir=inside)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def supervised(work: Callable[[], int], tidy: Callable[[int], None]) -> int:
    """The status of `work`. If it was killed, `tidy` is called with its process id."""
    if sys.platform == "linux":
        # PR_SET_CHILD_SUBREAPER: orphans become ours, and can be found.
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
    received: list[int] = []
    with scratch_folder() as folder:
        watched, held = os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # until both sides have their handlers
        child = os.fork()
        if not child:
            os.close(held)
            _scratch.append(folder)
            _work_as_child(work, watched)

        def stop(number: int, _: object) -> None:
            received.append(number)
            kill_descendants()

        _handle_stops(stop)
        while (ended := os.wait())[0] != child:
            pass
        kill_descendants()
    status = os.waitstatus_to_exitcode(ended[1])
    if received or status < 0:
        if sys.stdout.isatty():
            print("\x1b[?25h", end="", flush=True)  # the progress bars had hidden the cursor
        cause = (
            "Interrupted" if received else f"error: the search was killed by {signal.Signals(-status).name}"
        )
        print(f"\n{cause}. Run the same command again to go on.", file=sys.stderr)
        tidy(child)
    return 128 + received[0] if received else status if status >= 0 else 1


def _handle_stops(handler: Callable[[int, object], None]) -> None:
    for number in _STOPS:
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)


def _work_as_child(work: Callable[[], int], watched: int) -> None:
    def end_with_the_parent() -> None:
        os.read(watched, 1)
        os._exit(1)

    status = 1
    try:
        threading.Thread(target=end_with_the_parent, daemon=True).start()
        _handle_stops(lambda number, frame: None)
        status = work()
        sys.stderr.flush()
    finally:
        os._exit(status)  # also spares the seconds that unloading torch and Ray would take


def kill_descendants(of: int | None = None) -> None:
    """Until none is left: one may start another just before it dies."""
    for _ in range(100):
        alive = []
        for process in psutil.Process(of).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    alive.append(process)
        if not alive:
            return
