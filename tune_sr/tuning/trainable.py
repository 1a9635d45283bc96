"""The Tune Trainable. One step is one epoch, or the stretch up to a snapshot."""

import os
import pickle
import socket
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import tune

from tune_sr.collector import collect_rarely
from tune_sr.spec.settings import Resources
from tune_sr.store.lock import holder
from tune_sr.store.run import Run
from tune_sr.training.job import Job, Report
from tune_sr.tuning.credentials import adopt
from tune_sr.tuning.team import RemoteTeam


@dataclass(frozen=True)
class Context:
    """What workers get once for each experiment. It travels through the object store, and is never logged."""

    problem_and_plan: bytes  # still pickled, so that a team's coordinator does not import torch
    resources: Resources
    folder: str
    run: Run
    credentials: dict[str, str] = field(repr=False)

    def unpack(self) -> tuple[Any, Any]:
        self.enter()
        return pickle.loads(self.problem_and_plan)

    def enter(self) -> None:
        adopt(self.credentials)
        if os.path.isdir(self.folder):
            os.chdir(self.folder)  # relative paths in users' code mean what they meant in the driver


def node_name() -> str:
    return f"{socket.gethostname()}-{ray.get_runtime_context().get_node_id()[:6]}"


class EpochTrainable(tune.Trainable):
    """Tune sees jobs and reports as opaque bytes: checkpoints and metrics are the store's business."""

    def setup(self, config: dict[str, Any], context: Context | None = None) -> None:
        assert context is not None
        collect_rarely()
        context.enter()
        # A node that joined after the launch's own check would save checkpoints where no other finds them.
        self._unshared = None if holder(context.run) else context.run.location
        if context.resources.workers > 1:
            self._worker: Any = RemoteTeam(context)
        else:
            from tune_sr.training.worker import Worker

            self._worker = Worker(*context.unpack())
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._job: Job = pickle.loads(new_config["job"])  # the worker rebuilds everything for a new job
        return True

    def step(self) -> dict[str, Any]:
        if self._unshared:
            report = Report(
                "fatal",
                f"node {node_name()} does not share {self._unshared}. "
                "Mount it there, then run the same command again.",
            )
        else:
            report = self._worker.advance(self._job)
        report.node = report.node or node_name()
        return {"report": pickle.dumps(report)}
