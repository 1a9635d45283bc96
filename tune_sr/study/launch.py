"""Start or resume a run, and carry it through to its report."""

import platform
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tune_sr.errors import InputError
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables
from tune_sr.spec.document import to_yaml
from tune_sr.spec.space import Space, trial_counts
from tune_sr.store.code import UserCode, find_code
from tune_sr.store.files import StorageError
from tune_sr.store.inputs import remember_space
from tune_sr.store.lock import Lease, locked
from tune_sr.store.records import Header
from tune_sr.store.run import Run
from tune_sr.store.trust import StoredCode, remember_as_own, resumable_code
from tune_sr.study import resume
from tune_sr.study.backend import Backend
from tune_sr.study.checks import overwriting
from tune_sr.study.journal import Journal, ProgressListener
from tune_sr.study.opening import open_data
from tune_sr.study.space import completed
from tune_sr.support.archives import packed
from tune_sr.support.processes import scratch_folder

if TYPE_CHECKING:
    from tune_sr.training.problem import Problem

_PACKAGES = ("tune-sr", "torch", "ray", "optuna", "numpy", "pandas", "uproot", "onnxruntime")


@dataclass(frozen=True)
class Consent:
    """What the user has allowed with --force and --trust-code."""

    force: bool = False
    trust_code: bool = False


def launch(
    space: Space,
    run: Run,
    backend: Backend,
    display: ProgressListener,
    *,
    publish: bool = True,
    consent: Consent | None = None,
) -> None:
    """Run a search to its end. Without `publish`, no export is timed and no report is written."""
    with scratch_folder() as scratch, backend:
        _launch(space, run, backend, display, scratch, publish, consent or Consent())


def _launch(
    space: Space,
    run: Run,
    backend: Backend,
    display: ProgressListener,
    scratch: str,
    publish: bool,
    consent: Consent,
) -> None:
    stored = StoredRun(run) if run.header() else None
    stored_code = StoredCode(stored.header.code, run, consent.trust_code) if stored else None
    resumable = resumable_code(space, stored_code) if stored_code else None
    code = UserCode(find_code(space, resumable), run, space.document.urls.whole)
    if stored:
        space = resume.continuing(space, stored)
    else:
        overwriting.refuse_for_new_run(run, space, code, force=consent.force)
    data = open_data(space, code)
    digests = resume.content_digests(space.settings, data)
    if stored:
        settings = space.settings
        if settings.task == stored.settings.task:
            settings = completed(space, stored.task.default_model(stored.summary))
        resume.refuse_changes(stored, settings, digests, code.bundles)
        if resume.is_finished(stored, settings):
            display.say("This search is finished already.")
            return
        overwriting.refuse_for_resume(run, space, code, force=consent.force)
    earlier = stored.header if stored else None

    from tune_sr.export.costs import timing_batch  # these import torch, which is slow
    from tune_sr.study.chain.rounds import Rounds
    from tune_sr.study.checks.preflight import preflight, preparing_batches
    from tune_sr.study.checks.prepare import prepare

    problem, splits = prepare(space, data, code, earlier.summary if earlier else None)
    problem = replace(problem, scratch=scratch)
    backend.check(problem)
    tried = preflight(problem, splits, is_first_launch=not (stored and stored.winners))
    journal = Journal(run, problem.settings, problem.summary, display)
    with locked(run) as lease:
        if run.header() != earlier:
            raise InputError(f"another launch has just changed {run.location}. Run the command again.")
        _record_start(run, space, earlier, problem, data.trees, digests)
        run.save_split(packed(data.split_record(splits)))
        journal.note(f"Launched with {', '.join(map(' '.join, _versions().items()))}.")
        journal.launched(data.cutflow(splits), tried.warnings, resumed=earlier is not None)
        run_trials = partial(backend.run_trials, problem, lease)
        with _noting_an_early_end(run, lease, journal):
            # Both end before the lock is released, and before latencies are measured.
            with closing(backend), preparing_batches(problem, splits, tried.config):
                Rounds(problem, splits, run, journal, run_trials).complete()
            lease.check()
            if publish:
                batch = timing_batch(splits.validation, problem.settings.seed)
                del splits  # free the memory for timing the exports
                _publish(run, batch, journal)
            # This comes last, so that a launch that is killed before it still gets its report.
            run.mark_finished(trial_counts(problem.settings))
            journal.note("Finished.")
            journal.flush()


@contextmanager
def _noting_an_early_end(run: Run, lease: Lease, journal: Journal) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(StorageError):
            lease.check()
            journal.note(f"Ended early: {str(error) or type(error).__name__}")
            journal.flush()
            Tables(StoredRun(run)).save()
        raise


def _publish(run: Run, batch: np.ndarray, journal: Journal) -> None:
    from tune_sr.export.costs import costs_of_run
    from tune_sr.reporting.report import render

    journal.say("Measuring the rounds' size and latency, and writing the report.")
    run.save_costs(costs_of_run(StoredRun(run), batch, journal.warn))
    stored = StoredRun(run)
    stored.finished = True  # as it will be by the time that anyone reads the report
    tables = Tables(stored)
    tables.save()
    run.save_report(render([tables]))


def _record_start(
    run: Run,
    space: Space,
    earlier: Header | None,
    problem: "Problem",
    trees: dict[str, str],
    digests: dict[str, str],
) -> None:
    header = Header(
        space=problem.settings,
        summary=problem.summary,
        digests=digests,
        trees=trees,
        written=space.written,
        code=problem.code.bundles,
        versions=earlier.versions if earlier else _versions(),
    )
    remember_as_own(header.code)
    run.reopen()
    if space.document.path:
        remember_space(run, space.document.path)
    text = to_yaml(problem.settings.model_dump(mode="json", exclude_none=True))
    run.save_header(header, None if overwriting.reads_runs_space(run, space) else text)
    for bundle in header.code.values():
        if bundle.root and bundle.is_at(Path(bundle.root)):  # else it has come from the run
            run.save_code(bundle.digest, Path(bundle.root), bundle.files)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
