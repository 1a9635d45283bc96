"""A Ray of our own: on loopback only, contacting nothing, and leaving nothing behind."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import node, ray_constants, services

from tune_sr.supervisor import scratch_folder
from tune_sr.tuning.environment import PRIVATE_RAY, environment
from tune_sr.tuning.forks import REQUEST
from tune_sr.tuning.forks.request import RAYS_SCRIPT

_OBJECT_STORE_BYTES = 512 * 2**20  # it holds one starting network; the data is memory-mapped


def private_variables() -> dict[str, str]:
    return PRIVATE_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}  # given one, Ray writes none to ~/.ray


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Ray's dashboard process asks cloud metadata addresses even when it is switched off, so never start it.

    There is no public switch for that. This is why Ray's version is bounded. The constant is patched for
    programs that imported Ray before the variable was set.
    """
    with (
        mock.patch.object(services, "start_api_server", return_value=(None, None)),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


@contextmanager
def _lean(forks: dict[str, str]) -> Iterator[None]:
    """No autoscaler and no relay of logs, which each import Ray for nothing; and workers by fork."""
    with ExitStack() as stack:
        for name in ("start_monitor", "start_log_monitor"):
            stack.enter_context(mock.patch.object(node.Node, name))
        if forks:
            script = Path(node.__file__).with_name("workers") / ray_constants.SETUP_WORKER_FILENAME
            stack.enter_context(environment(forks | {RAYS_SCRIPT: str(script)}))
            stack.enter_context(mock.patch.object(ray_constants, "SETUP_WORKER_FILENAME", str(REQUEST)))
        yield


def forget_token() -> None:
    """Ray reads its token once in a process, and the next search may need another."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


@contextmanager
def local_ray(gpus: bool, options: dict[str, Any], forks: dict[str, str]) -> Iterator[None]:
    """`forks` comes from `fork_server`."""
    owned = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    me = psutil.Process()
    others = set(me.children(recursive=True))
    ours: set[psutil.Process] = set()
    with scratch_folder() as folder, environment(private_variables()):
        try:
            forget_token()
            with without_dashboard(), _lean(forks):
                ray.init(
                    address="local",
                    num_cpus=owned if owned != os.cpu_count() else None,  # a batch job owns only some
                    num_gpus=None if gpus else 0,
                    include_dashboard=False,
                    object_store_memory=min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 4),
                    _temp_dir=folder,
                    **options,
                )
            ours = set(me.children()) - others
            yield
        finally:
            ours = ours or set(me.children()) - others
            _shut_down(ours)
            forget_token()


def _shut_down(started: set[psutil.Process]) -> None:
    """Ray's workers and agents would outlive its own shutdown by seconds."""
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
