"""Find the workers that have stalled or died, through tasks that run on their nodes.

Tune does not say where a trial runs, so each trial writes that to the run's storage as it starts.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tune_sr.backends.ray import recorder
from tune_sr.backends.ray.recorder import Whereabouts
from tune_sr.store.run import Run
from tune_sr.study.search.ledger import Ledger
from tune_sr.study.search.stalls import Supervisor
from tune_sr.training.job import Job, StackJob, WorkerDiagnostics

_ANSWER_SECONDS = 20
_LOOKS_EVERY = 1.0  # seconds, at most

T = TypeVar("T")


@dataclass
class _Running:
    job: Job | StackJob
    progressed: float = field(default_factory=time.monotonic)  # the latest known progress
    killed_as: WorkerDiagnostics | None = None

    @property
    def number(self) -> int:
        """The trial's number. A stack goes by that of its first trial."""
        return self.job.number if isinstance(self.job, Job) else self.job.jobs[0].number


class Watch:
    """Tracks the running trials, by Tune's trial ids."""

    def __init__(self, ledger: Ledger) -> None:
        self._supervisor, self._run = Supervisor(ledger), ledger.plan.experiment.run
        self._running: dict[str, _Running] = {}
        self._looked = time.monotonic()

    def __len__(self) -> int:
        return len(self._running)

    def started(self, trial_id: str, job: Job | StackJob) -> None:
        self._running[trial_id] = _Running(job)

    def reported(self, trial_id: str) -> Job | StackJob:
        """Note the progress of a trial or a stack, and return its job."""
        self._running[trial_id].progressed = time.monotonic()
        return self._running[trial_id].job

    def ended(self, trial_id: str) -> None:
        del self._running[trial_id]
        self._run.files.remove(recorder.note_name(trial_id))

    def died(self, trial_id: str, cause: str | None) -> None:
        """Tell the supervisor of a dead worker. `cause` is Ray's explanation, if it has one."""
        if trial_id not in self._running:
            return
        trial = self._running[trial_id]
        found = [_on_its_node(recorder.examine, worker) for worker in _workers(self._run, trial_id)]
        self.ended(trial_id)
        telling = max(filter(None, found), key=lambda one: bool(one.cause), default=WorkerDiagnostics())
        diagnostics = trial.killed_as or replace(telling, cause=telling.cause or cause)
        if isinstance(trial.job, StackJob):
            numbers = [job.number for job in trial.job.jobs]
            self._supervisor.stack_lost(numbers, diagnostics, is_killed=trial.killed_as is not None)
        elif trial.killed_as:
            self._supervisor.worker_killed(trial.number, diagnostics)
        else:
            self._supervisor.worker_died(trial.number, diagnostics)

    def look(self) -> None:
        if time.monotonic() - self._looked < _LOOKS_EVERY:
            return
        for trial_id, trial in self._running.items():
            quiet = time.monotonic() - trial.progressed
            if quiet >= _LOOKS_EVERY and quiet >= (patience := self._supervisor.patience(trial.number)):
                self._look_at(trial, _workers(self._run, trial_id), patience)
        self._looked = time.monotonic()

    def _look_at(self, trial: _Running, workers: list[Whereabouts], patience: float) -> None:
        """Kill a trial's workers if it has stalled too long. The longest stall holds up the others."""
        all_diagnostics = [_on_its_node(recorder.look, worker, patience) for worker in workers]
        seen = max(filter(None, all_diagnostics), key=lambda one: one.stalled, default=WorkerDiagnostics())
        trial.progressed = time.monotonic() - seen.stalled
        if seen.stalled >= patience and self._supervisor.must_kill(trial.number, seen):
            trial.killed_as = trial.killed_as or seen
            for worker in workers:
                _on_its_node(recorder.end, worker)


def _workers(run: Run, trial_id: str) -> list[Whereabouts]:
    """Return a trial's workers, or an empty list while it waits for resources."""
    return [Whereabouts(**one) for one in run.files.read_json(recorder.note_name(trial_id)) or []]


def _on_its_node(action: Callable[..., T], worker: Whereabouts, *arguments: Any) -> T | None:
    """Call `action` on a worker's node. Return None if the node does not answer."""
    try:
        if worker.node == ray.get_runtime_context().get_node_id() and os.path.isdir(worker.folder):
            return action(worker, *arguments)
        place = NodeAffinitySchedulingStrategy(worker.node, soft=False)
        task: Any = ray.remote(num_cpus=0, max_retries=0)(action)
        answer = task.options(scheduling_strategy=place).remote(worker, *arguments)
        return ray.get(answer, timeout=_ANSWER_SECONDS)
    except (RayError, OSError, psutil.Error):
        return None
