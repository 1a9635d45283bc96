"""The Tune Trainable. One step trains to the end of an epoch, or to a snapshot."""

import pickle

from ray import tune

from tune_sr.backends.ray.context import REPORT, Context, node_name
from tune_sr.backends.ray.data_parallel import DataParallelWorkers
from tune_sr.backends.ray.recorder import Recorder, Whereabouts, note_name
from tune_sr.store.files import StorageError
from tune_sr.store.lock import holder
from tune_sr.store.records import Status
from tune_sr.support.json_values import Json
from tune_sr.support.processes import collect_rarely
from tune_sr.training.job import Job, Report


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
        self._job = Job.from_config(new_config)  # the worker rebuilds everything for a new job
        self._is_announced = False
        return True

    def step(self) -> Json:
        if self._unshared:
            cause = f"node {node_name()} does not share {self._unshared}."
            remedy = "Mount it there, then run the same command again."
            report = Report(Status.FAILED, f"{cause} {remedy}", fatal=True)
        else:
            report = self._advance()
        report.node = report.node or node_name()
        return _named(report) | {REPORT: pickle.dumps(report)}

    def _advance(self) -> Report:
        if not self._is_announced:
            workers = [one.model_dump() for one in self._workers.whereabouts()]
            try:
                self._run.files.write_json(note_name(self.trial_id), workers)
            except StorageError as error:
                return Report(Status.FAILED, str(error), fatal=True)
            self._is_announced = True
        return self._workers.advance(self._job)


class _OneWorker:
    def __init__(self, context: Context) -> None:
        from tune_sr.training.worker import Worker

        self._recorder = Recorder(context.scratch)
        self.advance = Worker(*context.unpack(), output=self._recorder.output).advance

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
