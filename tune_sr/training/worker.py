"""Run trials one after another in one process, turning their errors into reports."""

import contextlib
import copy
import errno
import gc
import io
import time
import traceback
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from tune_sr.compression.fixed_point.training import FixedPoint
from tune_sr.compression.state import CompressedModel
from tune_sr.data.batches import Loader
from tune_sr.data.splits import Splits
from tune_sr.errors import InputError, SearchError
from tune_sr.models.network import fit
from tune_sr.store.records import Status
from tune_sr.support.generators import seeded
from tune_sr.training.checkpoint import read_checkpoint
from tune_sr.training.devices import claim
from tune_sr.training.job import Histogram, Job, Report, Start
from tune_sr.training.parallel import ALONE, ProcessGroup
from tune_sr.training.problem import Problem
from tune_sr.training.trial import Trial

_MAX_PRINTED = 100_000


@dataclass(frozen=True)
class Node:
    """What a worker sets up once, since no hyperparameter affects it."""

    splits: Splits
    loader: Loader


def set_up(problem: Problem) -> Node:
    resources = problem.settings.resources
    loader = Loader(claim(resources), gpu_share=min(resources.gpus, 1))
    for name in problem.code.bundles:
        if name not in problem.settings.search.callbacks:  # these run in the driver alone
            problem.code.load(name)
    return Node(problem.sharing(problem.open_splits()), loader)


def begin_trial(problem: Problem, node: Node, start: Start, job: Job, group: ProcessGroup = ALONE) -> Trial:
    """At its start, or where its checkpoint left off."""
    checkpoint = read_checkpoint(start.experiment.run, job.resume) if job.resume else None
    state = checkpoint.model if checkpoint else copy.deepcopy(start.state)  # the next trial needs it too
    fresh = problem.models.build(job.model, job.seed)
    compressed = CompressedModel.restore(fresh, state) if state else CompressedModel(fresh)
    with seeded(problem.settings.seed):  # a Dataset may draw its events
        fit(compressed.model, node.splits.train)
    methods = start.methods
    if job.widths:
        methods += (partial(FixedPoint, widths=job.widths, bops=start.bops),)
    else:
        compressed.grids = None
    trial = Trial(job, compressed, methods, problem.scorer, node.splits, node.loader, group)
    if checkpoint:
        trial.resume(checkpoint)
    return trial


class Worker:
    def __init__(self, problem: Problem, start: Start, group: ProcessGroup = ALONE) -> None:
        self._problem, self._start, self._group = problem, start, group
        self._node: Node | None = None
        self._trial: Trial | None = None

    def advance(self, job: Job) -> Report:
        """The next stretch of this job, with its checkpoint saved."""
        started, printed = time.perf_counter(), io.StringIO()
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                report = self._advance(job)
        except Exception as error:  # not SystemExit: that is how Ray ends a worker, whose trial must go on
            self._trial = None
            report = self._failure(error)
        if self._trial is None and torch.cuda.is_initialized():
            gc.collect()  # a traceback's cycles hold the failed trial's tensors
            torch.cuda.empty_cache()
        report.log = printed.getvalue()[:_MAX_PRINTED] + report.log + (report.traceback or "")
        report.seconds = time.perf_counter() - started
        return report

    def _advance(self, job: Job) -> Report:
        settings = self._problem.settings
        if self._trial is None or self._trial.job != job:
            self._trial = None  # free the last trial's memory first
            self._node = self._node or set_up(self._problem)
            if self._node.loader.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            self._trial = begin_trial(self._problem, self._node, self._start, job, self._group)
        trial = self._trial
        report = trial.advance(settings.checkpoints.every_samples)
        if report.row and settings.plots.histograms:
            report.histograms = _histograms(trial.compressed.model)
        if report.status != Status.DIVERGED and self._group.rank == 0:
            report.checkpoint = self._start.experiment.save_checkpoint(
                job.number, trial.position.epoch, trial.position.samples, trial.checkpoint().to_bytes()
            )
        return report

    def _failure(self, error: Exception) -> Report:
        """A node that could not be set up would fail every trial that it was given."""
        disk_is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        fatal = disk_is_full or isinstance(error, SearchError) or self._node is None
        if isinstance(error, InputError | SearchError):
            return Report(Status.FAILED, str(error), fatal=fatal)
        return Report(Status.FAILED, f"{type(error).__name__}: {error}", traceback.format_exc(), fatal=fatal)


def _histograms(model: nn.Module) -> dict[str, Histogram]:
    found = {}
    for name, parameter in model.named_parameters():
        for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
            if tensor is not None and tensor.isfinite().all():
                counts, edges = np.histogram(tensor.detach().double().cpu().numpy(), bins=40)
                found[f"{kind}/{name}"] = Histogram(counts.tolist(), edges.tolist())
    return found
