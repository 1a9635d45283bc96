"""Every use of Ray's private interfaces, each with its reason, and with what is done where one is missing."""

import importlib
import ipaddress
import os
import site
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import ray

from tune_sr.backends.ray.environment import environment
from tune_sr.errors import InputError
from tune_sr.support.json_values import Json
from tune_sr.support.patching import do_nothing, replaced

# What a worker process runs. The fork server imports it ahead of time, and Ray does not publish its name.
WORKER_MODULE = "ray._private.workers.default_worker"
_CONSTANTS, _CORE, _NODE = "ray._private.ray_constants", "ray._raylet", "ray._private.node"


def _find(module: str, *names: str) -> Any:
    """Return an attribute of a Ray module, or None if this version of Ray lacks it."""
    try:
        found = importlib.import_module(module)
    except ImportError:
        return None
    for name in names:
        found = getattr(found, name, None)  # type: ignore[assignment]
    return found


def _replaced(owner: Any, name: str, value: object) -> AbstractContextManager[None]:
    return replaced(owner, name, value) if hasattr(owner, name) else nullcontext()


@contextmanager
def contacting_nothing(folder: str) -> Iterator[Json]:
    """Start no dashboard process, which queries cloud metadata addresses even when it is switched off.

    There is no public switch for that. The constant keeps the node on loopback in programs that imported Ray
    before its variable was set. Yields further options for `ray.init`.
    """
    services = _find("ray._private.services")
    with ExitStack() as stack:
        stack.enter_context(_replaced(_find(_CONSTANTS), "ENABLE_RAY_CLUSTER", False))
        if hasattr(services, "start_api_server"):
            stack.enter_context(replaced(services, "start_api_server", lambda *_, **__: (None, None)))
            yield {}
        else:
            yield stack.enter_context(_on_a_known_provider(folder))
    if not ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
        raise InputError(
            f"Ray {ray.__version__} has started on {address}, and not on loopback. "
            "Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before Ray is imported."
        )


@contextmanager
def _on_a_known_provider(folder: str) -> Iterator[Json]:
    """Give the dashboard a home with a cluster configuration, so that it queries no metadata address.

    The workers get the real home.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    real = {"HOME": os.path.expanduser("~")}
    with environment({"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}):
        yield {"runtime_env": {"env_vars": real}}


@contextmanager
def without_monitors() -> Iterator[None]:
    """Skip the autoscaler and the log monitor, which import Ray for nothing. `ray.init` has no switch."""
    node = _find(_NODE, "Node")
    with _replaced(node, "start_monitor", do_nothing), _replaced(node, "start_log_monitor", do_nothing):
        yield


def without_uv_hook() -> AbstractContextManager[None]:
    """Stop Ray from uploading the working folder under `uv run`, which fails above 512 MiB.

    Workers need no upload: they run their node's own Python. Ray reads the public variable only on import. If
    the user has set that variable, it applies.
    """
    name = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    return nullcontext() if name in os.environ else _replaced(_find(_CONSTANTS), name, False)


def without_notices() -> AbstractContextManager[None]:
    """Stop Ray from printing paragraphs of guesses for each dead worker, whatever `log_to_driver` says."""
    return _replaced(_find("ray._private.worker"), "_worker_logs_enabled", False)


def worker_script() -> Path | None:
    """Return Ray's script for starting a worker, the fallback when a fork fails. None disables forking."""
    node, name = _find(_NODE, "__file__"), _find(_CONSTANTS, "SETUP_WORKER_FILENAME")
    script = Path(node).with_name("workers") / name if node and name else None
    return script if script and script.exists() else None


def can_fork() -> bool:
    """Return whether workers can be forked. Older Rays read a worker's job on import, before the fork."""
    return tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 61) and _can_read_settings()


def starting_workers_with(script: Path) -> AbstractContextManager[None]:
    """Make Ray start workers with this script. Its public hooks run after the imports that we save."""
    return _replaced(_find(_CONSTANTS), "SETUP_WORKER_FILENAME", str(script))


def plain_worker_variables(serialized_context: str) -> dict[str, str] | None:
    """Return a worker's environment variables, or None if its runtime environment may ask for more.

    The fork server replaces Ray's worker script, and so must read the argument that Ray gives that script.
    """
    kind = _find("ray._private.runtime_env.context", "RuntimeEnvContext")
    if kind is None:
        return None
    context = kind.deserialize(serialized_context)
    return context.env_vars if vars(context) == vars(kind(env_vars=context.env_vars)) else None


def _can_read_settings() -> bool:
    return _find(_CORE, "Config", "initialize") is not None


def read_settings() -> None:
    """Make Ray read its variables again, such as whether to use a token. It reads them only on import."""
    _find(_CORE, "Config").initialize("")


def can_forget_token() -> bool:
    return _can_read_settings() and _find(_CORE, "AuthenticationTokenLoader", "reset_cache") is not None


def forget_token() -> None:
    """Clear the token that Ray caches once in a process, since the next search may need another."""
    if can_forget_token():
        read_settings()
        _find(_CORE, "AuthenticationTokenLoader").instance().reset_cache()
