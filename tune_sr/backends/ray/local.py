"""Start a private Ray, which listens on loopback only, contacts nothing and leaves nothing behind."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil
import ray

from tune_sr.backends.ray import private
from tune_sr.backends.ray.environment import PRIVATE_RAY, environment
from tune_sr.backends.ray.forks import REQUEST
from tune_sr.backends.ray.forks.request import RAYS_SCRIPT
from tune_sr.support.json_values import Json
from tune_sr.support.processes import scratch_folder

_OBJECT_STORE_BYTES = 512 * 2**20  # it holds one starting network; the data is memory-mapped
_ONLY_TOKEN = secrets.token_hex(32)


def private_variables() -> dict[str, str]:
    """Return the variables of a private Ray. They include a token, so Ray writes none to ~/.ray.

    If this Ray cannot forget a token, a process keeps its first one, and the mode in which Ray was imported.
    """
    if private.can_forget_token():
        return PRIVATE_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    others = {name: value for name, value in PRIVATE_RAY.items() if name != "RAY_AUTH_MODE"}
    return others | {"RAY_AUTH_TOKEN": _ONLY_TOKEN}


@contextmanager
def _private_environment(folder: str) -> Iterator[None]:
    try:
        with environment(private_variables() | {"RAY_TMPDIR": folder}):
            private.forget_token()
            yield
    finally:
        private.forget_token()


@contextmanager
def _forking_workers(forks: dict[str, str]) -> Iterator[None]:
    with ExitStack() as stack:
        if forks and (script := private.worker_script()):
            stack.enter_context(environment(forks | {RAYS_SCRIPT: str(script)}))
            stack.enter_context(private.starting_workers_with(REQUEST))
        yield


@contextmanager
def local_ray(gpus: bool, options: Json, forks: dict[str, str]) -> Iterator[None]:
    """Run a private Ray within this context. `forks` comes from `fork_server`."""
    owned = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    me = psutil.Process()
    others = set(me.children(recursive=True))
    ours: set[psutil.Process] = set()
    with scratch_folder() as folder, _private_environment(folder):
        try:
            with (
                private.contacting_nothing(folder) as quiet,
                private.without_monitors(),
                _forking_workers(forks),
            ):
                ray.init(
                    address="local",
                    num_cpus=owned if owned != os.cpu_count() else None,  # a batch job owns only some
                    num_gpus=None if gpus else 0,
                    include_dashboard=False,
                    object_store_memory=min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 4),
                    **options | quiet,
                )
            ours = set(me.children()) - others
            yield
        finally:
            ours = ours or set(me.children()) - others
            _shut_down(ours)


def _shut_down(started: set[psutil.Process]) -> None:
    """Shut Ray down and kill its workers and agents, which would otherwise outlive it by seconds."""
    processes = set(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            processes.update(process.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
