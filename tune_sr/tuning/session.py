"""Ray for the length of one launch. It starts with the first experiment that has work."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tune_sr.data.cache import Cached
from tune_sr.errors import require
from tune_sr.problem import Problem
from tune_sr.store.run import Run
from tune_sr.tuning.ledger import Ledger


class Session(ExitStack):
    """Call it with a ledger to run that ledger's trials."""

    def __init__(
        self, problem: Problem, run: Run, address: str | None, token: str, keep_going: Callable[[], None]
    ) -> None:
        super().__init__()
        self._problem, self._run, self._token, self._keep_going = problem, run, token, keep_going
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"
        self._started = False

    def __call__(self, ledger: Ledger) -> None:
        if not self._started:
            self._start()
        from tune_sr.tuning.experiment import run_trials

        run_trials(self._problem, ledger, self._keep_going)

    def _start(self) -> None:
        ray = require("ray", "all", "A search")
        from tune_sr.tuning import cluster, local

        self._started, resources = True, self._problem.settings.resources
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\b")
        own = self._address == "local" and not ray.is_initialized()
        if not ray.is_initialized():  # otherwise the calling program has chosen a cluster, and keeps it
            options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
            handler = signal.getsignal(signal.SIGTERM)
            self.enter_context(
                local.local_ray(resources.gpus > 0, options)
                if own
                else cluster.joined(self._address, options)
            )
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray has put in its own, which exits with 15
        cluster.check_resources(resources)
        if not own:
            cluster.check_storage(self._run, self._token, resources)
            self.callback(self._run.unstage)
            for key in {key for keys in self._problem.caches.values() for key in keys}:
                self._run.stage(key, Cached(key).folder)
