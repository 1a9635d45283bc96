"""Run trials one after another in this process. The tests and some benchmarks use this in place of Ray."""

from collections.abc import Callable

from tune_sr.store.lock import Lease
from tune_sr.study.backend import Backend
from tune_sr.study.search.ledger import Ledger
from tune_sr.training.job import Job, Report, StackJob
from tune_sr.training.problem import Problem
from tune_sr.training.worker import Worker


class SerialBackend(Backend):
    def __init__(self, on_report: Callable[[Report], None] = lambda report: None) -> None:
        """`on_report` sees each report before it is recorded."""
        super().__init__()
        self._on_report = on_report

    def run_trials(self, problem: Problem, lease: Lease, ledger: Ledger) -> None:
        worker = Worker(problem, ledger.plan.start)
        while job := ledger.next_work(slots=1):
            while self._advance(worker, job, ledger):
                pass

    def _advance(self, worker: Worker, job: Job | StackJob, ledger: Ledger) -> bool:
        """Record the job's next report, and return whether the job goes on."""
        if isinstance(job, Job):
            report = worker.advance(job)
            self._on_report(report)
            return ledger.record(job.number, report)
        of_stack = worker.advance_stack(job)
        for report in of_stack.reports.values():
            self._on_report(report)
        return ledger.record_stack(job, of_stack)
