"""Every use of Ray's private interfaces, each with its reason. This is why Ray's version is bounded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import node, ray_constants, services
from ray._private.runtime_env.context import RuntimeEnvContext

from tune_sr.support.patching import do_nothing, replaced

# What a worker process runs. The fork server imports it ahead of time, and Ray does not publish its name.
WORKER_MODULE = "ray._private.workers.default_worker"


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Ray's dashboard process asks cloud metadata addresses even when it is switched off, so never start it.

    There is no public switch for that. The constant keeps the node on loopback in programs that imported Ray
    before its variable was set.
    """
    with (
        replaced(services, "start_api_server", lambda *arguments, **keywords: (None, None)),
        replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


@contextmanager
def without_monitors() -> Iterator[None]:
    """The autoscaler and the relay of logs each import Ray for nothing. `ray.init` cannot leave them out."""
    with (
        replaced(node.Node, "start_monitor", do_nothing),
        replaced(node.Node, "start_log_monitor", do_nothing),
    ):
        yield


def worker_script() -> Path:
    """What a node runs to start a worker. We fall back on it whenever a worker cannot be forked."""
    return Path(node.__file__).with_name("workers") / ray_constants.SETUP_WORKER_FILENAME


@contextmanager
def starting_workers_with(script: Path) -> Iterator[None]:
    """Ray's public hooks run inside a worker, after the imports that forking is meant to save."""
    with replaced(ray_constants, "SETUP_WORKER_FILENAME", str(script)):
        yield


def plain_worker_variables(serialized_context: str) -> dict[str, str] | None:
    """A worker's environment variables, or None if its runtime environment asks for more than those.

    The fork server stands in for Ray's worker script, and so must read the argument that Ray gives that.
    """
    context = RuntimeEnvContext.deserialize(serialized_context)
    if vars(context) != vars(RuntimeEnvContext(env_vars=context.env_vars)):
        return None
    return context.env_vars


def forget_token() -> None:
    """Ray reads its token once in a process, and the next search may need another."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


def init_in(folder: str, **options: object) -> None:
    """Only a private argument moves Ray's files and sockets without touching the environment."""
    ray.init(_temp_dir=folder, **options)  # type: ignore[arg-type]
