"""Run a ledger's trials as a Ray Tune experiment.

Tune schedules and reuses the actors. It decides nothing and stores nothing that matters: each launch makes
a new Tuner in a scratch folder.
"""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.exceptions import OutOfMemoryError, RayError
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from tune_sr.backends.ray.callbacks import Relay
from tune_sr.backends.ray.cluster import Capacity, requested
from tune_sr.backends.ray.context import REPORT, Context
from tune_sr.backends.ray.credentials import credentials
from tune_sr.backends.ray.environment import python_environment
from tune_sr.backends.ray.trainable import EpochTrainable
from tune_sr.backends.ray.watch import Watch
from tune_sr.study.search.ledger import Ledger
from tune_sr.support.json_values import Json
from tune_sr.support.processes import scratch_folder
from tune_sr.support.s3 import S3_SECRETS
from tune_sr.training.job import Job, StackJob
from tune_sr.training.problem import Problem

# Tune's own work on each step grows with the trials that it has seen, so a long round takes several Tuners.
TRIALS_PER_TUNER = 400

_QUIET = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


class _Bridge:
    """The state that Tune's three hooks share. Tune swallows some errors, so `check` raises them."""

    def __init__(self, ledger: Ledger, capacity: Callable[[], int], keep_going: Callable[[], None]) -> None:
        self.ledger, self.capacity, self._keep_going = ledger, capacity, keep_going
        self.running = Watch(ledger)
        self.issued = 0
        self.error: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Tune pickles its hooks for a restore that is never asked for

    def guarded(self, action: Callable[[], Any]) -> Any:
        try:
            return None if self.error else action()
        except Exception as error:
            self.error = error
            return None

    def check(self) -> None:
        self.guarded(self._keep_going)
        if self.error:
            raise self.error


class _LedgerSearcher(Searcher):
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self._bridge = bridge

    def suggest(self, trial_id: str) -> Any:
        bridge = self._bridge
        if len(bridge.running) >= bridge.capacity():
            return None
        if bridge.issued >= TRIALS_PER_TUNER:
            return Searcher.FINISHED
        job = bridge.guarded(lambda: bridge.ledger.next_work(bridge.capacity()))
        if job is None:  # a running stack may yet be queued again, with fewer trials
            return None if bridge.running else Searcher.FINISHED
        bridge.running.started(trial_id, job)
        bridge.issued += 1
        experiment = bridge.ledger.plan.experiment
        place = {"round": experiment.round, "replicate": experiment.replicate, "control": experiment.control}
        return {key: value for key, value in place.items() if value or key == "round"} | job.config()

    def on_trial_complete(self, trial_id: str, result: Json | None = None, error: bool = False) -> None:
        """Do nothing: the scheduler has recorded the result."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: the run's records hold all of the state."""


class _LedgerScheduler(FIFOScheduler):
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self._bridge = bridge

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Json) -> str:
        bridge = self._bridge
        job, report = bridge.running.reported(trial.trial_id), pickle.loads(result[REPORT])
        if bridge.guarded(lambda: self._record(job, report)):
            return TrialScheduler.CONTINUE
        bridge.guarded(lambda: bridge.running.ended(trial.trial_id))
        return TrialScheduler.STOP

    def _record(self, job: Job | StackJob, report: Any) -> bool:
        """Record a report, and return whether its Tune trial goes on."""
        ledger = self._bridge.ledger
        if isinstance(job, Job):
            return ledger.record(job.number, report)
        if ledger.record_stack(job, report):
            return True
        # A stack that has ended idles until the next wave is drawn, since Tune would end its process.
        return report.has_ended and ledger.awaits_running_trials()

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        bridge = self._bridge
        bridge.guarded(lambda: bridge.running.died(trial.trial_id, _cause(trial.get_error())))


def _cause(error: BaseException | None) -> str | None:
    """Describe why a worker died. Return None where Ray has only guesses."""
    error = getattr(error, "cause", None) or error
    if isinstance(error, OutOfMemoryError):
        return "Ray killed it, since its node was short of memory"
    if error is None or isinstance(error, RayError):
        return None
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


class _Silent(tune.ProgressReporter):
    """Suppresses the table that Tune draws in a notebook, whatever the verbosity."""

    def should_report(self, trials: Any, done: bool = False) -> bool:
        return False

    def report(self, trials: Any, done: bool, *sys_info: str) -> None:
        pass


class _Checker(tune.Callback):
    def __init__(self, bridge: _Bridge) -> None:
        self._bridge, self._on_usr1 = bridge, signal.getsignal(signal.SIGUSR1)

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        """Restore our SIGUSR1 handler, which Tune has replaced with its own."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not iteration and callable(self._on_usr1) and is_main_thread:
            signal.signal(signal.SIGUSR1, self._on_usr1)

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._bridge.guarded(self._bridge.running.look)
        self._bridge.check()


def run_trials(
    problem: Problem, ledger: Ledger, keep_going: Callable[[], None], callbacks: dict[str, tune.Callback]
) -> None:
    """Run the ledger's trials in one Tuner. `keep_going` is called often, and may raise to end it."""
    resources = requested(problem)
    capacity = Capacity(resources, problem.settings.search.concurrency)
    run, name = ledger.plan.experiment.run, ledger.plan.experiment.name
    bundle = {"CPU": resources.cpus, "GPU": resources.gpus}
    bundles = [bundle] if resources.workers == 1 else [{}, *[bundle] * resources.workers]
    problem_and_start = pickle.dumps((problem, ledger.plan.start))
    context = Context(problem_and_start, resources, os.getcwd(), problem.scratch, run, credentials(run))
    trainable = tune.with_resources(
        tune.with_parameters(EpochTrainable, context=context), tune.PlacementGroupFactory(bundles)
    )
    bridge = _Bridge(ledger, capacity, keep_going)
    pending = {"TUNE_MAX_PENDING_TRIALS_PG": str(ledger.plan.trials)}  # the searcher sets the limit
    # Tune would copy these into each actor's runtime environment, which Ray writes to its logs.
    hidden = dict.fromkeys([*S3_SECRETS.values(), "AWS_SECURITY_TOKEN"])
    with scratch_folder() as scratch, python_environment(_QUIET | pending | hidden):
        tuner = tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                search_alg=_LedgerSearcher(bridge),
                scheduler=_LedgerScheduler(bridge),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
                trial_name_creator=lambda trial: f"{name}.trial_{trial.config['trial']}",
            ),
            run_config=tune.RunConfig(
                name=name,
                storage_path=scratch,
                verbose=0,
                progress_reporter=_Silent() if "IPython" in sys.modules else None,
                callbacks=[Relay(callbacks, bridge.guarded), _Checker(bridge)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        try:
            tuner.fit()
        finally:
            bridge.check()
    # In a program without a handler for SIGUSR1, Tune has its own, and returns as if all were well.
    if bridge.running:
        raise KeyboardInterrupt
