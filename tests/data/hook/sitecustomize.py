"""On PYTHONPATH, it notes the variables that a search's driver sets while gRPC's threads run."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def _grpc_runs():
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (thread / "comm").read_text().strip() == "event_engine":
                return True
    return False


def _note(event, arguments):
    if event == "os.putenv" and "search" in sys.argv:
        name, kind = arguments[0].decode(), "changed" if arguments[0] in os.environb else "added"
        if _grpc_runs():
            with open(os.environ["VARIABLES_LOG"], "a") as log:
                print(kind, name, file=log)


sys.addaudithook(_note)
