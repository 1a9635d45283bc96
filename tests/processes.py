"""Run the command as a process of its own, and watch what it starts."""

import os
import subprocess
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
from helpers import COMMAND, ROOT


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, process.communicate()[0]
        time.sleep(0.02)


def offspring(mark):
    """The live processes that have inherited a launch's mark, whoever their parent is by now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("LAUNCH_MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def noting_variables(folder):
    """Variables for a search whose changes to its environment `assert_no_variable_added` will read."""
    return {"PYTHONPATH": str(ROOT / "tests/data/hook"), "VARIABLES_LOG": str(folder / "variables.log")}


def assert_no_variable_added(folder):
    """One added beside gRPC's threads can crash the driver."""
    lines = (folder / "variables.log").read_text().splitlines()
    assert [line for line in lines if line.startswith("added")] == []
    assert "changed PYTHONBREAKPOINT" in lines  # by Ray: the hook does see the threads


@contextmanager
def launched(*arguments, prefix=(), env=None, **options):
    """The process has a `mark`. Whatever still carries it at the end is killed."""
    mark = uuid.uuid4().hex
    variables = (env or dict(os.environ)) | {"LAUNCH_MARK": mark, "SPT_NOENV": "1"}  # keeps the mark readable
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [*prefix, *COMMAND, *map(str, arguments)], env=variables, start_new_session=True, **output, **options
    ) as process:
        process.mark = mark
        try:
            yield process
        finally:
            for leftover in offspring(mark):
                with suppress(psutil.Error):
                    leftover.kill()
