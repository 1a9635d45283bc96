"""The Tune Trainable. One step trains a trial to its next epoch or snapshot, or a stack to its report."""

import pickle
import time

from ray import tune

from tune_sr.backends.ray.context import REPORT, Context, node_name
from tune_sr.backends.ray.data_parallel import DataParallelWorkers
from tune_sr.backends.ray.recorder import Recorder, Whereabouts, note_name
from tune_sr.store.files import StorageError
from tune_sr.store.lock import holder
from tune_sr.store.records import Status
from tune_sr.support.json_values import Json
from tune_sr.support.processes import collect_rarely
from tune_sr.training.job import Job, Report, StackJob, StackReport

_FIRST_NAP, _LONGEST_NAP = 0.03, 1.0  # seconds between the empty reports of a stack that has ended


class EpochTrainable(tune.Trainable):
    """Its config is a job's values, and its results are the metrics. Tune handles no checkpoints."""

    def setup(self, config: Json, context: Context | None = None) -> None:
        assert context is not None
        collect_rarely()
        context.enter()
        # A node that joined after the launch's own check would save checkpoints where no other finds them.
        self._unshared = None if holder(context.run.files) else context.run.location
        self._run = context.run
        self._workers = DataParallelWorkers(context) if context.resources.workers > 1 else _OneWorker(context)
        self.reset_config(config)

    def reset_config(self, new_config: Json) -> bool:
        # The worker rebuilds everything for a new job.
        self._job = (StackJob if "stack" in new_config else Job).from_config(new_config)
        self._is_announced, self._nap = False, _FIRST_NAP
        return True

    def step(self) -> Json:
        failure = self._announce()
        if isinstance(self._job, StackJob):
            return {
                REPORT: pickle.dumps(StackReport(failure=failure) if failure else self._advance(self._job))
            }
        report = failure or self._workers.advance(self._job)
        report.node = report.node or node_name()
        return _named(report) | {REPORT: pickle.dumps(report)}

    def _advance(self, job: StackJob) -> StackReport:
        assert isinstance(self._workers, _OneWorker)
        outcome = self._workers.advance_stack(job)
        for report in filter(None, (*outcome.reports.values(), outcome.failure)):
            report.node = node_name()
        if not (outcome.reports or outcome.failure):
            time.sleep(self._nap)
            self._nap = min(_LONGEST_NAP, 1.1 * self._nap)
        return outcome

    def _announce(self) -> Report | None:
        """Tell the driver where a new job runs. Return a failure if the run's storage cannot be used."""
        if self._unshared:
            cause = f"node {node_name()} does not share {self._unshared}."
            remedy = "Mount it there, then run the same command again."
            return Report(Status.FAILED, f"{cause} {remedy}", fatal=True, node=node_name())
        if not self._is_announced:
            workers = [one.model_dump() for one in self._workers.whereabouts()]
            try:
                self._run.files.write_json(note_name(self.trial_id), workers)
            except StorageError as error:
                return Report(Status.FAILED, str(error), fatal=True, node=node_name())
            self._is_announced = True
        return None


class _OneWorker:
    def __init__(self, context: Context) -> None:
        from tune_sr.training.worker import Worker

        self._recorder = Recorder(context.scratch)
        worker = Worker(*context.unpack(), output=self._recorder.output)
        self.advance, self.advance_stack = worker.advance, worker.advance_stack

    def whereabouts(self) -> list[Whereabouts]:
        return [self._recorder.whereabouts]


def _named(report: Report) -> Json:
    """Return a report's metrics. Tune's loggers use `timesteps_total`, which a resume must not reset."""
    named: Json = {"status": report.status.value}
    if report.row:
        return named | report.row.flat() | {"timesteps_total": report.row.epoch}
    if report.snapshot:
        return named | {"samples": report.snapshot.samples, "recent_loss": report.snapshot.loss}
    return named
