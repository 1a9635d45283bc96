"""Run trials one after another in one process, turning their errors into reports."""

import contextlib
import copy
import errno
import importlib
import io
import time
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import TextIO, TypeVar

import numpy as np
from torch import Tensor, nn

from tune_sr.compression.fixed_point.training import FixedPoint
from tune_sr.compression.fixed_point.widths import GatePrices
from tune_sr.compression.state import CompressedModel
from tune_sr.data.loading.batches import Loader
from tune_sr.data.splitting.splits import Splits
from tune_sr.errors import InputError, SearchError
from tune_sr.models.network import fit
from tune_sr.models.stacking import Stackable
from tune_sr.store.records import Status
from tune_sr.support import heartbeat
from tune_sr.support.generators import seeded
from tune_sr.training.checkpoint import read_checkpoint
from tune_sr.training.devices import begin_on, claim, release_memory
from tune_sr.training.job import CannotStack, Job, Report, StackJob, StackReport, Start, TensorHistogram
from tune_sr.training.parallel import ALONE, ProcessGroup
from tune_sr.training.problem import Problem
from tune_sr.training.stacks.built_in import PreparedInputs
from tune_sr.training.stacks.stack import Stack
from tune_sr.training.stacks.trial import StackedTrial
from tune_sr.training.trial import Trial

_MAX_PRINTED = 100_000

T = TypeVar("T")
AnyTrial = TypeVar("AnyTrial", bound=Trial)


@dataclass(frozen=True)
class WorkerData:
    """What a worker sets up once, since no hyperparameter affects it."""

    splits: Splits
    loader: Loader
    fitted: dict[Hashable, list[Tensor]] = field(default_factory=dict)  # see `Stackable.preparation`


def set_up(problem: Problem) -> WorkerData:
    resources = problem.settings.resources
    loader = Loader(claim(resources), gpu_share=min(resources.gpus, 1))
    importlib.import_module("torch._dynamo")  # else the first optimiser imports it, which looks like a stall
    for name in problem.code.bundles:
        if name not in problem.settings.search.callbacks:  # these run in the driver alone
            problem.code.load(name)
    return WorkerData(problem.sharing(problem.open_splits()), loader)


def begin_trial(
    problem: Problem, node: WorkerData, start: Start, job: Job, group: ProcessGroup = ALONE
) -> Trial:
    """Build a job's trial, at its start or at the position of its checkpoint."""
    return _begin(Trial, problem, node, start, group, job)


def _begin(
    kind: type[AnyTrial], problem: Problem, node: WorkerData, start: Start, group: ProcessGroup, job: Job
) -> AnyTrial:
    begin_on(node.loader.device, job.training)
    with heartbeat.excused():
        checkpoint = read_checkpoint(start.experiment.run, job.resume) if job.resume else None
    state = checkpoint.model if checkpoint else copy.deepcopy(start.state)  # the next trial needs it too
    fresh = problem.models.build(job.model, job.seed if state is None or state.seed is None else state.seed)
    device = node.loader.device
    compressed = CompressedModel.restore(fresh, state, device) if state else CompressedModel(fresh)
    with seeded(problem.settings.seed):  # a Dataset may draw its events
        if state is None and isinstance(fresh, Stackable):
            _fit_once(fresh, node)
        else:
            fit(compressed.model, node.splits.train)
    methods = start.methods
    if job.widths:
        prices, budget_used = _gate_prices(problem), start.budget_used
        methods += (
            partial(FixedPoint, widths=job.widths, bops=start.bops, prices=prices, budget_used=budget_used),
        )
    else:
        compressed.grids = None
    trial = kind(job, compressed, methods, problem.scorer, node.splits, node.loader, group)
    if checkpoint:
        trial.resume(checkpoint)
    return trial


def _gate_prices(problem: Problem) -> GatePrices | None:
    if not problem.settings.counts_gates:
        return None
    inputs = problem.summary.inputs
    whole = sum(size for size, kind in zip(inputs.sizes, inputs.kinds, strict=False) if kind == "integer")
    return GatePrices(whole / inputs.size)


def _fit_once(model: Stackable, node: WorkerData) -> None:
    """Fit a new model, or copy the buffers of an earlier one: fitting can take as long as several epochs."""
    key = type(model), model.preparation
    if key not in node.fitted:
        model.fit(node.splits.train)
        node.fitted[key] = [buffer.clone() for buffer in model.buffers()]
    for buffer, fitted in zip(model.buffers(), node.fitted[key], strict=True):
        buffer.copy_(fitted)


class UnusableDevice(RuntimeError):
    """Raised by a worker that has lost its GPU, so that another process replaces it."""


class Worker:
    def __init__(
        self, problem: Problem, start: Start, group: ProcessGroup = ALONE, output: TextIO | None = None
    ) -> None:
        """`output` collects what the trials print, which goes into their logs."""
        self._problem, self._start, self._group = problem, start, group
        self._output = output or io.StringIO()
        self._node: WorkerData | None = None
        self._trial: Trial | None = None
        self._stack: Stack | None = None
        self._prepared: PreparedInputs = {}
        self._is_usable = True

    def advance(self, job: Job) -> Report:
        """Train a job to its next epoch or snapshot, save its checkpoint, and return the report."""
        started = time.perf_counter()
        report = self._guarded(partial(self._advance, job))
        report.log = self._printed() + report.log + (report.traceback or "")
        report.seconds = time.perf_counter() - started
        return report

    def advance_stack(self, job: StackJob) -> StackReport:
        """Train a stack for one or more epochs, save its trials' checkpoints, and return their reports."""
        started = time.perf_counter()
        reports = self._guarded(partial(self._advance_stack, job))
        printed, seconds = self._printed(), time.perf_counter() - started
        if isinstance(reports, Report):
            return StackReport(failure=reports, seconds=seconds)
        for report in reports.values():
            report.log, report.seconds = printed + report.log, seconds / len(reports)
        return StackReport(reports, seconds=seconds)

    def _guarded(self, train: Callable[[], T]) -> T | Report:
        """Collect what `train` prints, and turn its error into a report."""
        if not self._is_usable:
            raise UnusableDevice("an error in the trial before left this process without its GPU")
        output = self._output
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), heartbeat.watched():
                return train()
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and _is_from_ray(error):
                raise
            self._trial = self._stack = None
            report = self._failure(error)
        self._is_usable = release_memory()
        return report

    def _printed(self) -> str:
        self._output.seek(0)
        printed = self._output.read(_MAX_PRINTED)
        self._output.seek(0)
        self._output.truncate()
        return printed

    def _make_room(self) -> WorkerData:
        """Free the memory of the last trial or stack, and set this process up if it is new."""
        self._trial = self._stack = None
        with heartbeat.excused():
            self._node = self._node or set_up(self._problem)
        return self._node

    def _advance_stack(self, job: StackJob) -> dict[int, Report]:
        if self._stack is None or self._stack.job != job:
            begin = partial(_begin, StackedTrial, self._problem, self._make_room(), self._start, self._group)
            self._stack = Stack(job, self._problem, self._start.experiment, begin, self._prepared)
        return self._stack.advance()

    def _advance(self, job: Job) -> Report:
        settings = self._problem.settings
        if self._trial is None or self._trial.job != job:
            self._trial = begin_trial(self._problem, self._make_room(), self._start, job, self._group)
        trial = self._trial
        report = trial.advance(settings.checkpoints.every_samples)
        if report.row and settings.plots.histograms:
            report.histograms = _histograms(trial.compressed.model)
        if report.status != Status.DIVERGED and self._group.rank == 0:
            content, at = trial.checkpoint().to_bytes(), trial.position
            with heartbeat.excused():
                report.checkpoint = self._start.experiment.save_checkpoint(
                    job.number, at.epoch, at.samples, content
                )
        return report

    def _failure(self, error: BaseException) -> Report:
        """Report an error. It is fatal if it would fail every trial, like a full disk or a failed setup."""
        disk_is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        fatal = disk_is_full or isinstance(error, SearchError) or self._node is None
        if isinstance(error, InputError | SearchError | CannotStack):
            return Report(Status.FAILED, str(error), fatal=fatal)
        return Report(Status.FAILED, f"{type(error).__name__}: {error}", traceback.format_exc(), fatal=fatal)


def _is_from_ray(error: SystemExit) -> bool:
    """Return whether Ray's SIGTERM handler raised this, in which case the trial resumes elsewhere."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("ray.")


def _histograms(model: nn.Module) -> dict[str, TensorHistogram]:
    found = {}
    for name, parameter in model.named_parameters():
        for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
            if tensor is not None and tensor.isfinite().all():
                counts, edges = np.histogram(tensor.detach().double().cpu().numpy(), bins=40)
                found[f"{kind}/{name}"] = TensorHistogram(counts.tolist(), edges.tolist())
    return found
