"""The fork server's process. It imports, but never computes: a fork would not survive torch's threads."""

import argparse
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys

from tune_sr.backends.ray import private

_PRELOADED = (
    private.WORKER_MODULE,
    "tune_sr.backends.ray.trainable",
    "tune_sr.training.worker",
    "torch._dynamo",  # making any of torch's optimisers imports it
)


def serve(descriptor: int) -> None:
    """Fork a worker for each request, until the driver closes the standard input."""
    if not private.can_fork():
        return
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # so that a worker's collector leaves the shared pages alone
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
    listener = socket.socket(fileno=descriptor)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            _work(connection)
            return
        connection.close()


def _work(connection: socket.socket) -> None:
    """Do what Ray's own script would, unless the worker needs another interpreter or other modules."""
    with connection, connection.makefile() as request:
        arguments, variables, folder = json.load(request)
        parser = argparse.ArgumentParser()
        parser.add_argument("--serialized-runtime-env-context", dest="context")
        parser.add_argument("--language")
        own, command = parser.parse_known_args(arguments)
        added = private.plain_worker_variables(own.context or "{}")
        if added is None or any(name.startswith(("PYTHON", "LD_")) for name in added):
            return
        connection.sendall(b"y")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray ends a worker's whole process group
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables | added)
    private.read_settings()
    sys.argv = command[next(n for n, word in enumerate(command) if not word.startswith("-")) :]
    runpy.run_path(sys.argv[0], run_name="__main__")
