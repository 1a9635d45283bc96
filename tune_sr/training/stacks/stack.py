"""The epoch loop of a stack.

A report costs a checkpoint and a record for each trial, which is more than one of their epochs does. So a
report covers several epochs, and the checkpoint of a trial's best epoch among them waits in memory.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from tune_sr.models.stacking import Stackable
from tune_sr.store.records import CheckpointFile, Status
from tune_sr.store.run import Experiment
from tune_sr.support import heartbeat
from tune_sr.training.job import Job, Report, StackJob
from tune_sr.training.problem import Problem
from tune_sr.training.stacks.built_in import PreparedInputs
from tune_sr.training.stacks.proof import prove
from tune_sr.training.stacks.stepper import StackStepper
from tune_sr.training.stacks.trial import StackedTrial

_REPORT_SECONDS = 4.0  # about the most work that a killed search loses
_WRITERS = 8  # threads, since saving a small file is mostly waiting


class Stack:
    def __init__(
        self,
        job: StackJob,
        problem: Problem,
        experiment: Experiment,
        begin: Callable[[Job], StackedTrial],
        cache: PreparedInputs,
    ) -> None:
        self.job, self._experiment, self._problem, self._cache = job, experiment, problem, cache
        self._keeps_every_epoch = problem.settings.checkpoints.every_epoch
        self._members = sorted(map(begin, job.jobs), key=_module_kinds)
        if not job.jobs[0].resume:  # a user's model may hold constants that differ with its seed
            is_built_in = isinstance(self._members[0].compressed.model, Stackable)
            prove(StackStepper([*map(begin, job.jobs[: 1 if is_built_in else None])], self._problem, cache))
        self._stepper = StackStepper(self._members, self._problem, cache)

    def advance(self) -> dict[int, Report]:
        """Train to the next pause or for a few seconds, and return the reports by trial number."""
        members, started = self._members, time.perf_counter()
        while self._members:
            epoch = self._members[0].position.epoch + 1
            self._train_epoch()
            if epoch in self.job.pauses or time.perf_counter() - started > _REPORT_SECONDS:
                break
        with heartbeat.excused(), ThreadPoolExecutor(_WRITERS) as threads:
            return dict(threads.map(self._saved_report, members))

    def _train_epoch(self) -> None:
        started, count = time.perf_counter(), len(self._members)
        for member in self._members:
            member.begin_epoch()
        while self._members and (first := self._members[0]).position.samples < len(first.order):
            self._stepper.train(first.steps_between_checks)
            self._drop_ended()
        if not self._members:
            return
        self._stepper.hand_back()
        for member in self._members:
            for method in member.methods:
                method.end()
        with torch.no_grad():
            validated = self._stepper.passes.validate()
        seconds = (time.perf_counter() - started) / count
        for row, member in enumerate(self._members):
            member.end_epoch(validated[row] if validated else None, seconds, is_kept=self._keeps_every_epoch)
        self._drop_ended()

    def _drop_ended(self) -> None:
        running = [member for member in self._members if member.report.status == Status.RUNNING]
        if running and len(running) < len(self._members):
            self._stepper.hand_back()
            self._stepper = StackStepper(running, self._problem, self._cache)
        self._members = running

    def _saved_report(self, member: StackedTrial) -> tuple[int, Report]:
        number, (report, checkpoints) = member.job.number, member.take_report()
        saved: list[CheckpointFile] = [
            self._experiment.save_checkpoint(number, one.position.epoch, 0, one.to_bytes())
            for one in checkpoints
        ]
        report.checkpoint = saved.pop() if report.row else None
        report.earlier_checkpoints = saved
        return number, report


def _module_kinds(member: StackedTrial) -> list[str]:
    """Return a key that puts the trials with the same activation side by side."""
    return [type(module).__name__ for module in member.compressed.model.modules()]
