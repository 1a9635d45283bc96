"""Keep a worker's heartbeat, last output and stack in files, to be read when it is stuck or dead.

`look`, `end` and `examine` run in another process on the worker's node.
"""

import faulthandler
import io
import os
import re
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import ray

from tune_sr.support import heartbeat
from tune_sr.support.json_values import Record
from tune_sr.support.processes import live_process
from tune_sr.training.job import WorkerDiagnostics

_SHOW_STACK = signal.SIGURG  # it does nothing to a process that does not expect it
_KEPT_SECONDS = 24 * 3600
_LAST_BYTES = 30_000
_LAST_OUTPUT = 3_000
_DUMP = re.compile(r"^(Fatal Python error: |(Current thread|Thread) 0x\w+ .*most recent call first)", re.M)
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n((?:  .*\n)+)", re.M)
_OUR_FRAME = re.compile(r'^  File ".*training/worker\.py".* in _advance(?:_stack)?$', re.M)
_FATAL = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}


class Whereabouts(Record):
    node: str  # Ray's id
    process: int
    started: float
    folder: str


class Recorder:
    """Redirects a worker process's standard output and error to a file, including native code's."""

    def __init__(self, scratch: str | None) -> None:
        """Use `scratch` if this node has it. Else use a temporary folder, and delete abandoned ones."""
        parent = Path(scratch if scratch and os.path.isdir(scratch) else tempfile.gettempdir())
        _remove_abandoned(parent)
        folder = Path(tempfile.mkdtemp(prefix=f"tune_sr-worker-{os.getpid()}-", dir=parent))
        unbuffered = (folder / "output").open("a+b", buffering=0)
        self.output = io.TextIOWrapper(unbuffered, "utf-8", "replace", write_through=True)
        for descriptor in (1, 2):
            os.dup2(self.output.fileno(), descriptor)
        faulthandler.disable()  # Ray's handlers were installed after Python's, and would come first
        faulthandler.enable(self.output)
        faulthandler.register(_SHOW_STACK, self.output)
        heartbeat.beat_into(folder / "heartbeat")
        self.whereabouts = Whereabouts(
            node=ray.get_runtime_context().get_node_id(),
            process=os.getpid(),
            started=psutil.Process().create_time(),
            folder=str(folder),
        )


def note_name(trial_id: str) -> str:
    """Return the name of the run's file that lists a running trial's workers."""
    return f"staging/workers/{trial_id}.json"


def look(worker: Whereabouts, patience: float) -> WorkerDiagnostics | None:
    """Measure a worker's stall, with its stack after `patience` seconds. Return None if it has ended."""
    process = live_process(worker.process, worker.started)
    if process is None:
        return None
    stalled = heartbeat.silence(Path(worker.folder, "heartbeat"))
    if stalled < patience:
        return WorkerDiagnostics(stalled)
    process.send_signal(_SHOW_STACK)
    time.sleep(0.2)
    printed, stack = _split(_output_tail(worker))
    stack = stack or f"It shows no stack. Its process is {process.status()}.\n"
    return WorkerDiagnostics(stalled, stack, printed)


def end(worker: Whereabouts) -> None:
    if process := live_process(worker.process, worker.started):
        process.kill()


def examine(worker: Whereabouts) -> WorkerDiagnostics:
    """Return the diagnostics of a dead worker, and delete its files."""
    text = _output_tail(worker)
    shutil.rmtree(worker.folder, ignore_errors=True)
    printed, stack = _split(text)
    fatal = re.search(r"^Fatal Python error: (.*)", text, re.M)
    if fatal is None:
        return WorkerDiagnostics(printed=printed)
    name = next((name for start, name in _FATAL.items() if fatal[1].startswith(start)), "SIGABRT")
    return WorkerDiagnostics(stack=stack, printed=printed, cause=f"{name}, {fatal[1]}")


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob("tune_sr-worker-*-*"):
        with suppress(OSError, ValueError):
            is_old = time.time() - (folder / "output").stat().st_mtime > _KEPT_SECONDS
            if is_old and not psutil.pid_exists(int(folder.name.split("-")[2])):
                shutil.rmtree(folder)


def _output_tail(worker: Whereabouts) -> str:
    with suppress(OSError), open(f"{worker.folder}/output", "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LAST_BYTES))
        return file.read().decode(errors="replace")
    return ""


def _split(text: str) -> tuple[str, str]:
    """Split output into printed text and the trial's stack in the latest dump, ordered as a traceback."""
    dump = _DUMP.search(text)
    printed = text[: dump.start() if dump else None][-_LAST_OUTPUT:]
    ours = [frames for frames in _THREAD.findall(text) if _OUR_FRAME.search(frames)]
    if not ours:
        return printed, text[dump.start() :][:_LAST_OUTPUT] if dump else ""
    frames = _OUR_FRAME.split(ours[-1])[0].splitlines(keepends=True)
    return printed, "Stack (most recent call last):\n" + "".join(reversed(frames))
