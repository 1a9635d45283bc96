"""A fork server for the workers of our own Ray.

Each Tune experiment starts new worker processes, and each would spend seconds importing Ray Tune and torch.
The server imports them once, while the driver is still reading the data, and forks a worker when Ray asks.
Whenever it cannot, Ray starts the worker in its own way.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tune_sr.backends.ray.environment import PRIVATE_RAY
from tune_sr.backends.ray.forks.request import ADDRESS
from tune_sr.spec.settings import Resources
from tune_sr.support.processes import kill_descendants, scratch_folder

REQUEST = Path(__file__).with_name("request.py")
_SERVE = """import json, sys
sys.path[:] = json.loads(sys.argv[1])
from tune_sr.support.processes import collect_rarely
collect_rarely()
from tune_sr.backends.ray.forks.server import serve
serve(int(sys.argv[2]))"""


@contextmanager
def fork_server(resources: Resources) -> Iterator[dict[str, str]]:
    """Start the server, and yield the variables that lead Ray to it: none where forking is unsafe."""
    if sys.platform != "linux" or resources.gpus:
        yield {}
        return
    with scratch_folder() as folder:  # only its owner may enter
        address, threads = f"{folder}/forks", str(max(1, int(resources.cpus)))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)  # requests wait here until the imports are done
            search_path = json.dumps(list(map(str, sys.path)))
            server = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, search_path, str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                process_group=0,
                env=os.environ | PRIVATE_RAY | {"OMP_NUM_THREADS": threads},  # these are read on import
            )
        with server:  # if this process is killed, the server sees its input close
            try:
                yield {ADDRESS: address}
            finally:
                kill_descendants(server.pid)
                server.kill()
