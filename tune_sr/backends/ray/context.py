"""The context that a worker process is given, and the name of its node."""

import os
import pickle
import socket
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import ray

from tune_sr.backends.ray.credentials import adopt
from tune_sr.spec.settings import Resources
from tune_sr.store.run import Run
from tune_sr.training.job import Start

if TYPE_CHECKING:
    from tune_sr.training.problem import Problem

REPORT = "_report"  # the key of a result under which the ledger's own report travels


@dataclass(frozen=True)
class Context:
    """What workers get once for each experiment. It travels through the object store, and is never logged."""

    problem_and_start: bytes  # still pickled, so that a data-parallel coordinator does not import torch
    resources: Resources
    folder: str
    scratch: str | None
    run: Run
    credentials: dict[str, str] = field(repr=False)

    def unpack(self) -> tuple["Problem", Start]:
        self.enter()
        return pickle.loads(self.problem_and_start)

    def enter(self) -> None:
        adopt(self.credentials)
        if os.path.isdir(self.folder):
            os.chdir(self.folder)  # relative paths in users' code mean what they meant in the driver


def node_name() -> str:
    return f"{socket.gethostname()}-{ray.get_runtime_context().get_node_id()[:6]}"
