"""Ask the fork server for a worker. Ray runs this in place of its own script, so it imports nothing slow."""

import json
import os
import socket
import sys

ADDRESS, RAYS_SCRIPT = "TUNE_SR_FORK_SERVER", "TUNE_SR_WORKER_SCRIPT"


def _forked() -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(os.environ[ADDRESS])
            server.sendall(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]).encode())
            server.shutdown(socket.SHUT_WR)
            return server.recv(1) == b"y"
    except OSError:
        return False


if __name__ == "__main__" and not _forked():
    os.execv(sys.executable, [sys.executable, os.environ[RAYS_SCRIPT], *sys.argv[1:]])
