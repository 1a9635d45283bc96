"""The Ray backend of one launch. Ray starts with the first experiment that has work."""

import logging
import os
import signal
import sys
import threading
import warnings
from typing import TYPE_CHECKING, Self

from tune_sr.backends.ray.environment import room_for_ray
from tune_sr.backends.ray.forks import fork_server
from tune_sr.data.storage.cache import Cached
from tune_sr.errors import require
from tune_sr.spec.settings import Resources
from tune_sr.store.lock import Lease
from tune_sr.store.run import Run
from tune_sr.study.backend import Backend
from tune_sr.support.json_values import Json

if TYPE_CHECKING:
    from tune_sr.study.search.ledger import Ledger
    from tune_sr.training.problem import Problem


class RayBackend(Backend):
    def __init__(self, resources: Resources, run: Run, address: str | None) -> None:
        super().__init__()
        self._resources, self._run = resources, run
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"
        ray = sys.modules.get("ray")  # the calling program may have chosen a cluster, and then keeps it
        self._joined = bool(ray and ray.is_initialized())
        self._own = self._address == "local" and not self._joined
        self._started = False
        self._forks: dict[str, str] = {}
        self._callbacks: Json = {}

    def __enter__(self) -> Self:
        """Start the fork server now, so that its imports run at the same time as the driver's."""
        if self._own:
            self._forks = self.enter_context(fork_server(self._resources))
        return self

    def check(self, problem: "Problem") -> None:
        if problem.settings.search.callbacks:
            from tune_sr.backends.ray.callbacks import make_callbacks

            self._callbacks = make_callbacks(problem)

    def run_trials(self, problem: "Problem", lease: Lease, ledger: "Ledger") -> None:
        if not self._started:
            self._start(problem, lease.token)
        from tune_sr.backends.ray.experiment import run_trials

        run_trials(problem, ledger, lease.check, self._callbacks)

    def _start(self, problem: "Problem", token: str) -> None:
        require("ray", "all", "A search")
        from tune_sr.backends.ray import cluster, local, private

        self._started, resources = True, cluster.requested(problem)
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\b")
        if not self._joined:
            options: Json = {"log_to_driver": False, "logging_level": logging.CRITICAL}
            handler = signal.getsignal(signal.SIGTERM)
            self.enter_context(room_for_ray())
            self.enter_context(private.without_notices())
            self.enter_context(private.without_uv_hook())
            if self._own:
                self.enter_context(local.local_ray(resources.gpus > 0, options, self._forks))
            else:
                self.enter_context(cluster.joined(self._address, options))
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray has installed its own, which exits with 15
        cluster.check_resources(resources)
        self.callback(self._run.unstage)
        if not self._own:
            cluster.check_storage(self._run, token, resources)
            for key in {key for keys in problem.source.cache_keys.values() for key in keys.values()}:
                self._run.stage(key, Cached(key).folder)
