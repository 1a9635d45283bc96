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
from tune_sr.training.job import Job, Report
from tune_sr.tuning.team import RemoteTeam


@dataclass(frozen=True)
class Context:
    """What workers get once for each experiment. It travels through the object store, and is never logged."""

    problem_and_plan: bytes  # still pickled, so that a team's coordinator does not import torch
    resources: Resources
    folder: str
    credentials: dict[str, str] = field(repr=False)

    def unpack(self) -> tuple[Any, Any]:
        self.enter()
        return pickle.loads(self.problem_and_plan)

    def enter(self) -> None:
        if "AWS_ACCESS_KEY_ID" not in os.environ:  # a node's own credentials stay whole
            os.environ.update(self.credentials)
        for name, value in self.credentials.items():
            if "ENDPOINT" in name or "REGION" in name:
                os.environ.setdefault(name, value)
        if os.path.isdir(self.folder):
            os.chdir(self.folder)  # relative paths in users' code mean what they meant in the driver


def node_name() -> str:
    return f"{socket.gethostname()}-{ray.get_runtime_context().get_node_id()[:6]}"


class EpochTrainable(tune.Trainable):
    """Tune sees jobs and reports as opaque bytes: checkpoints and metrics are the store's business."""

    def setup(self, config: dict[str, Any], context: Context | None = None) -> None:
        assert context is not None
        collect_rarely()
        self._context = context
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
        report: Report = self._worker.advance(self._job)
        report.node = report.node or node_name()
        return {"report": pickle.dumps(report)}
