"""Ray for the length of one launch. It starts with the first experiment that has work."""

import logging
import os
import signal
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from tune_sr.data.cache import Cached
from tune_sr.errors import require
from tune_sr.spec.settings import Resources
from tune_sr.store.lock import Lease
from tune_sr.store.run import Run
from tune_sr.tuning.environment import room_for_ray
from tune_sr.tuning.forks import fork_server

if TYPE_CHECKING:
    from tune_sr.problem import Problem
    from tune_sr.tuning.ledger import Ledger


class Runner(ExitStack, ABC):
    @abstractmethod
    def run_trials(self, problem: "Problem", lease: Lease, ledger: "Ledger") -> None:
        """Run some or all of the ledger's trials."""


class Session(Runner):
    """Make it before importing torch, so that the fork server's imports run beside the driver's."""

    def __init__(self, resources: Resources, run: Run, address: str | None) -> None:
        super().__init__()
        self._resources, self._run = resources, run
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"
        ray = sys.modules.get("ray")  # the calling program may have chosen a cluster, and then keeps it
        self._joined = bool(ray and ray.is_initialized())
        self._own, self._started = self._address == "local" and not self._joined, False
        self._forks = self.enter_context(fork_server(resources)) if self._own else {}

    def run_trials(self, problem: "Problem", lease: Lease, ledger: "Ledger") -> None:
        if not self._started:
            self._start(problem, lease.token)
        from tune_sr.tuning.experiment import run_trials

        run_trials(problem, ledger, lease.check)

    def _start(self, problem: "Problem", token: str) -> None:
        require("ray", "all", "A search")
        from tune_sr.tuning import cluster, local

        self._started, resources = True, self._resources
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\b")
        if not self._joined:
            options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
            handler = signal.getsignal(signal.SIGTERM)
            self.enter_context(room_for_ray())
            self.enter_context(
                local.local_ray(resources.gpus > 0, options, self._forks)
                if self._own
                else cluster.joined(self._address, options)
            )
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray has put in its own, which exits with 15
        cluster.check_resources(resources)
        if not self._own:
            cluster.check_storage(self._run, token, resources)
            self.callback(self._run.unstage)
            for key in {key for keys in problem.caches.values() for key in keys}:
                self._run.stage(key, Cached(key).folder)
