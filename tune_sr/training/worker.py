"""Run trials one after another in one process, turning their errors into reports."""

import contextlib
import errno
import gc
import io
import time
import traceback

import torch

from tune_sr.errors import InputError, SearchError
from tune_sr.problem import Problem
from tune_sr.training.devices import Team, claim
from tune_sr.training.evaluation import ALONE
from tune_sr.training.job import Job, Plan, Report
from tune_sr.training.trial import Trial

_MAX_PRINTED = 100_000


class Worker:
    def __init__(self, problem: Problem, plan: Plan, team: Team = ALONE) -> None:
        self._problem, self._plan, self._team = problem, plan, team
        self._trial: Trial | None = None
        self._device: torch.device | None = None  # once the node is set up

    def advance(self, job: Job) -> Report:
        """The next stretch of this job. A fault of the storage or the node gives the status "fatal"."""
        started, printed = time.perf_counter(), io.StringIO()
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                if self._trial is None or self._trial.job != job:
                    self._trial = None  # free the last trial's memory first
                    self._device = self._device or self._set_up()
                    if self._device.type == "cuda":
                        torch.cuda.reset_peak_memory_stats()
                    self._trial = Trial(self._problem, self._plan, job, self._device, self._team)
                report = self._trial.advance()
        except Exception as error:  # not SystemExit: that is how Ray ends a worker, whose trial must go on
            self._trial = None
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            fatal = full or isinstance(error, SearchError) or self._device is None
            worded = isinstance(error, InputError | SearchError)
            reason = str(error) if worded else f"{type(error).__name__}: {error}"
            report = Report(
                "fatal" if fatal else "failed", reason, None if worded else traceback.format_exc()
            )
        if self._trial is None and torch.cuda.is_initialized():
            gc.collect()  # a traceback's cycles hold the failed trial's tensors
            torch.cuda.empty_cache()
        report.log = printed.getvalue()[:_MAX_PRINTED] + report.log + (report.traceback or "")
        report.seconds = time.perf_counter() - started
        return report

    def _set_up(self) -> torch.device:
        """What no hyperparameter affects. A node that fails here would fail every trial that it was given."""
        device = claim(self._problem.settings.resources)
        for name in self._problem.code.bundles:
            self._problem.code[name]
        _ = self._problem.parts
        return device
