"""Run the command's search in a child process, so that stopping it does not depend on Ray.

A batch system signals Ray's processes along with ours, and a driver that has lost them hangs, crashes or
exits with a status of its own. The store is safe against a kill at any moment, so the parent simply kills
everything that the search started, tidies up, and exits with the right status.
"""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable

from tune_sr.support.processes import keep_scratch_inside, kill_descendants, scratch_folder, stop_signals


def supervised(work: Callable[[], int], tidy: Callable[[int], None]) -> int:
    """Run `work` in a child and return its exit status. If it is killed, call `tidy` with its pid."""
    if sys.platform == "linux":
        # PR_SET_CHILD_SUBREAPER: orphans become ours, and can be found.
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
    stops, received = stop_signals(), list[int]()
    with scratch_folder() as folder:
        watched, held = os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # until both sides have their handlers
        child = os.fork()
        if not child:
            os.close(held)
            keep_scratch_inside(folder)
            _work_as_child(work, watched, stops)

        def stop(number: int, _: object) -> None:
            received.append(number)
            kill_descendants()

        _handle(stops, stop)
        status = _wait_for(child)
        kill_descendants()
    if not received and status >= 0:
        return status
    if sys.stdout.isatty():
        print("\x1b[?25h", end="", flush=True)  # the progress bars had hidden the cursor
    cause = "Interrupted" if received else f"error: the search was killed by {signal.Signals(-status).name}"
    print(f"\n{cause}. Run the same command again to go on.", file=sys.stderr)
    tidy(child)
    return 128 + received[0] if received else 1


def _wait_for(child: int) -> int:
    """Return the child's exit status, negative for a signal. Reap any orphans that end meanwhile."""
    while True:
        ended, status = os.wait()
        if ended == child:
            return os.waitstatus_to_exitcode(status)


def _handle(stops: list[int], handler: Callable[[int, object], None]) -> None:
    for number in stops:
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)


def _work_as_child(work: Callable[[], int], watched: int, stops: list[int]) -> None:
    parent = os.getppid()

    def end_with_the_parent() -> None:
        os.read(watched, 1)
        os._exit(1)

    status = 1
    try:
        threading.Thread(target=end_with_the_parent, daemon=True).start()
        # The kernel sends SIGXCPU to this process alone, and the lock names it to whoever wants to stop it.
        _handle(stops, lambda number, _: os.kill(parent, number))
        status = work()
        sys.stderr.flush()
    finally:
        os._exit(status)  # also spares the seconds that unloading torch and Ray would take
