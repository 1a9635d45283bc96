"""Join a Ray cluster, and detect early the faults that would otherwise make a search hang."""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tune_sr.backends.ray.credentials import adopt, credentials
from tune_sr.backends.ray.environment import environment
from tune_sr.backends.ray.private import forget_token
from tune_sr.errors import InputError
from tune_sr.spec.settings import Resources
from tune_sr.store.files import StorageError
from tune_sr.store.lock import holder
from tune_sr.store.run import Run
from tune_sr.support.json_values import Json

if TYPE_CHECKING:
    from tune_sr.training.problem import Problem

_PACKAGE = Path(__file__).parents[2]
_PROBE_SECONDS = 40


@contextmanager
def joined(address: str, options: Json) -> Iterator[None]:
    _check_reachable(address)
    # Under `ray job submit`, the job's own modules stay, and this package is added to them.
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    modules = [*job.get("py_modules", []), str(_PACKAGE)]
    runtime = {"py_modules": modules, "excludes": [*job.get("excludes", []), "__pycache__"]}
    variables = {"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1", "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1"}
    try:
        forget_token()
        try:
            with environment(variables):
                ray.init(address=address, runtime_env=runtime, **options)
        except AuthenticationError:
            raise InputError(
                f"the Ray cluster at {address} refuses this token, or there is none. "
                "Give the cluster's own in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."
            ) from None
        except (ConnectionError, RuntimeError, RayError) as error:  # in older Rays, a wrong token too
            raise InputError(
                f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())[:300]} "
                "Run the command on one of its nodes, with the same Ray and Python, and with its token."
            ) from None
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Refuse an address at which no Ray answers. Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.hostname or not parts.port:
            raise ValueError
    except ValueError:
        raise InputError(
            "--address: write the HOST:PORT that `ray start --head` prints, or 'auto'. "
            "From outside the cluster, use `ray job submit`."
        ) from None
    try:
        with socket.create_connection((parts.hostname, parts.port), timeout=10) as connection:
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")  # a gRPC server answers with its settings
            if not os.environ.get("RAY_USE_TLS") and connection.recv(9)[3:4] != b"\x04":
                raise ConnectionError("something else answers there")
    except OSError as error:
        raise InputError(
            f"cannot reach a Ray cluster at {address} ({error.strerror or error}). "
            "Check --address or RAY_ADDRESS against `ray status`."
        ) from None


def requested(problem: "Problem") -> Resources:
    """Return the resources to ask for. A worker gets over one GPU only if user code could use them."""
    resources = problem.settings.resources
    is_wasted = resources.gpus > 1 and not problem.code.bundles
    return resources.model_copy(update={"gpus": 1}) if is_wasted else resources


def _slots(node: Json, resources: Resources) -> int:
    asked = {"CPU": resources.cpus, "GPU": resources.gpus}
    room = [node["Resources"].get(name, 0) / amount for name, amount in asked.items() if amount]
    return int(min(room) + 1e-6) if node["Alive"] else 0


class Capacity:
    """Returns how many trials may run now, as nodes join and leave."""

    def __init__(self, resources: Resources, limit: int | None) -> None:
        self._resources, self._limit = resources, limit
        self._asked, self._trials = -float("inf"), 0

    def __call__(self) -> int:
        resources, limit = self._resources, self._limit
        if time.monotonic() - self._asked > 2:
            self._asked = time.monotonic()
            self._trials = sum(_slots(node, resources) for node in ray.nodes()) // resources.workers
        if resources.autoscaling:  # a waiting trial is what makes the autoscaler add a node
            return limit or self._trials + 1
        return max(1, min(self._trials, limit or self._trials))


def check_resources(resources: Resources) -> None:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if not resources.autoscaling and sum(_slots(node, resources) for node in nodes) < resources.workers:
        offers = {
            f"{n['Resources'].get('CPU', 0):g} CPUs and {n['Resources'].get('GPU', 0):g} GPUs" for n in nodes
        }
        raise InputError(
            f"resources: a trial needs {resources.workers} × (cpus: {resources.cpus:g}, "
            f"gpus: {resources.gpus:g}), but the {len(nodes)} node(s) have {'; '.join(sorted(offers))}. "
            "Ask for less (fractions are allowed), or set resources.autoscaling: true to wait for nodes."
        )


def check_storage(run: Run, token: str, resources: Resources) -> None:
    """Refuse a run folder unless every node that can take a trial sees this launch's lock in it."""
    variables = credentials(run)

    def token_seen() -> str:
        adopt(variables)
        try:
            launch = holder(run.files)
        except StorageError as error:
            return str(error)
        return launch.token if launch else "it finds no run there"

    probe = ray.remote(num_cpus=0, max_retries=0)(token_seen)
    asked = {}
    for node in ray.nodes():
        if _slots(node, resources):
            place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            asked[probe.options(scheduling_strategy=place).remote()] = node
    if not asked:
        return
    ready, _ = ray.wait(list(asked), num_returns=len(asked), timeout=_PROBE_SECONDS)
    for answer in ready:
        try:
            seen = ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            raise InputError(
                f"node {asked[answer]['NodeManagerAddress']} cannot run tune_sr: {error.cause!r}. "
                "Install its dependencies there."
            ) from None
        except RayError:
            continue  # the node has just died, and will get no trial
        if seen != token:
            raise InputError(
                f"node {asked[answer]['NodeManagerAddress']} does not share {run.location} ({seen}). "
                "Give --out a folder that all nodes mount, or an s3:// URI."
            )
