"""Ray is configured through environment variables. They are set for as long as needed, and no longer.

Before glibc 2.41, adding a variable frees the array that `getenv` may be reading on another thread, and the
process crashes. gRPC's threads call `getenv` for each new connection, so the driver adds nothing while Ray
runs. Giving a variable another value is safe.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from tune_sr.support.patching import do_nothing, replaced

Variables = Mapping[str, str | None]  # None removes a variable

PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the node's address at 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # a dashboard would report that they are off
    "RAY_AUTH_MODE": "token",
}


def environment(variables: Variables) -> AbstractContextManager[None]:
    """Set variables for native code and child processes too. Enter this before Ray starts."""
    return _changed(variables, _set)


def room_for_ray() -> AbstractContextManager[None]:
    """Create the variable that `ray.init` would otherwise add while its threads run."""
    return environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")})


def python_environment(variables: Variables) -> AbstractContextManager[None]:
    """Set variables in `os.environ` only, which is safe while Ray runs."""
    return _changed(variables, _set_in_python)


@contextmanager
def _changed(variables: Variables, apply: Callable[[Variables], None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)


def _set(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _set_in_python(variables: Variables) -> None:
    with replaced(os, "putenv", do_nothing), replaced(os, "unsetenv", do_nothing):
        _set(variables)
