"""Run trials one after another in this process. The tests and some benchmarks use this in place of Ray."""

from collections.abc import Callable

from tune_sr.store.lock import Lease
from tune_sr.study.backend import Backend
from tune_sr.study.search.ledger import Ledger
from tune_sr.training.job import Report
from tune_sr.training.problem import Problem
from tune_sr.training.worker import Worker


class SerialBackend(Backend):
    def __init__(self, on_report: Callable[[Report], None] = lambda report: None) -> None:
        """`on_report` sees each report before it is recorded."""
        super().__init__()
        self._on_report = on_report

    def run_trials(self, problem: Problem, lease: Lease, ledger: Ledger) -> None:
        worker = Worker(problem, ledger.plan.start)
        while job := ledger.next_job():
            goes_on = True
            while goes_on:
                report = worker.advance(job)
                self._on_report(report)
                goes_on = ledger.record(job.number, report)
