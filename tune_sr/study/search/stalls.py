"""Decide what happens to a trial whose worker has died or stalled.

A worker stalls when it finishes no training step and evaluates no batch.
"""

import math
import statistics
from collections.abc import Sequence

from tune_sr.store.records import Status
from tune_sr.study.search.ledger import BUDGET_SPENT, Ledger
from tune_sr.training.job import Report, WorkerDiagnostics

_MAX_DEATHS = 3  # retries after a worker's death, without a report in between
_MAX_TIMEOUTS = 1  # retries after a timeout: a stalled mount or a lost message is no fault of the trial
_WARN_AFTER_EPOCHS, _WARN_AFTER_SECONDS, _WARN_BEFORE_ANY_EPOCH = 10, 20.0, 60.0
_GRACE, _GRACE_WITHOUT_RESULT = 10.0, 30.0  # seconds that a trial may stall once the time budget is spent
_UNKNOWN_CAUSE = "it left no word, as after SIGKILL, a lack of memory, os._exit or the loss of its node"


class Supervisor:
    """Retries, stops or fails the trials whose workers have died or stalled. The ledger keeps the counts."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._search = ledger, ledger.settings.search

    def worker_died(self, number: int, diagnostics: WorkerDiagnostics) -> None:
        setbacks, cause = self._ledger.setbacks[number], diagnostics.cause or _UNKNOWN_CAUSE
        setbacks.deaths += 1
        if setbacks.deaths > _MAX_DEATHS:
            self._fail(number, f"its worker died {_MAX_DEATHS + 1} times in a row ({cause})", diagnostics)
        else:
            self._retry(number, f"lost its worker ({cause})", diagnostics)

    def stack_lost(self, numbers: Sequence[int], diagnostics: WorkerDiagnostics, *, is_killed: bool) -> None:
        """Retry a stack whose worker has died, once. After that, or after a stall, its trials go on alone."""
        ledger = self._ledger
        running = [number for number in numbers if ledger.records[number].status == Status.RUNNING]
        if not running:
            return
        setbacks, cause = ledger.setbacks[running[0]], diagnostics.cause or _UNKNOWN_CAUSE
        setbacks.deaths += 1
        if is_killed:
            ledger.dissolve(running, f"their stack made no progress for {diagnostics.stalled:.0f} s")
        elif setbacks.deaths > 1:
            ledger.dissolve(running, f"their stack lost its worker twice in a row ({cause})")
        else:
            self._retry(running[0], f"lost its worker ({cause}) with its whole stack", diagnostics)

    def patience(self, number: int) -> float:
        """Return for how many seconds a trial may stall before the backend should call `must_kill`."""
        limit = self._search.trial_timeout or self._until_warning(number)
        if self._ledger.out_of_time() or self._ledger.started is None:  # a first stall starts the clock
            return min(limit, self._grace(number))
        return limit

    def must_kill(self, number: int, diagnostics: WorkerDiagnostics) -> bool:
        """Return whether to kill a stalled trial's worker. Call `worker_killed` once it is dead."""
        stalled, timeout = diagnostics.stalled, self._search.trial_timeout
        self._ledger.start_clock(seconds_ago=stalled)
        is_past_grace = self._ledger.out_of_time() and stalled >= self._grace(number)
        if is_past_grace or (timeout and stalled >= timeout):
            return True
        if not timeout and stalled >= self._until_warning(number):
            self._ledger.setbacks[number].warned = True
            warning = (
                f"has made no progress for {stalled:.0f} s. search.trial_timeout would end it, and "
                f"may be added to a search that has begun.\n{diagnostics.details}"
            )
            self._warn(number, warning.rstrip(), "")
        return False

    def worker_killed(self, number: int, diagnostics: WorkerDiagnostics) -> None:
        ledger, stall = self._ledger, f"made no progress for {diagnostics.stalled:.0f} s"
        ledger.setbacks[number].timeouts += 1
        if ledger.out_of_time():
            reason = f"{BUDGET_SPENT}, and it {stall}"
            if ledger.could_win(ledger.records[number]):
                log = f"\n{reason}\n{diagnostics.details}"
                ledger.record(number, Report(Status.STOPPED, reason, log=log))
            else:
                self._fail(number, reason, diagnostics)
        elif ledger.setbacks[number].timeouts > _MAX_TIMEOUTS:
            self._fail(number, f"timed out: it {stall}, twice in a row (search.trial_timeout)", diagnostics)
        else:
            self._retry(number, f"{stall} (search.trial_timeout)", diagnostics)

    def _until_warning(self, number: int) -> float:
        """Return the length of a stall that is warned of, judged by the experiment's usual epoch."""
        if self._ledger.setbacks[number].warned:
            return math.inf
        seconds = [one.epochs[-1].epoch_seconds for one in self._ledger.records.values() if one.epochs]
        if not seconds:
            return _WARN_BEFORE_ANY_EPOCH
        return max(_WARN_AFTER_SECONDS, _WARN_AFTER_EPOCHS * statistics.median(seconds))

    def _grace(self, number: int) -> float:
        """Return the stall allowed past the time budget. With no result yet, the steps may just be long."""
        ledger, budget = self._ledger, self._search.time_budget
        if budget is None:
            return math.inf
        has_result = ledger.could_win(ledger.records[number]) or ledger.winner() is not None
        return _GRACE if has_result else max(budget, _GRACE_WITHOUT_RESULT)

    def _fail(self, number: int, reason: str, diagnostics: WorkerDiagnostics) -> None:
        details = diagnostics.details
        report = Report(Status.FAILED, reason, details or None, log=f"\n{reason}\n{details}")
        self._ledger.record(number, report)

    def _retry(self, number: int, trouble: str, diagnostics: WorkerDiagnostics) -> None:
        self._warn(number, f"{trouble}, and goes on from its checkpoint.", diagnostics.details)
        self._ledger.setbacks[number].warned = False
        self._ledger.reopen(self._ledger.records[number])

    def _warn(self, number: int, warning: str, log: str) -> None:
        ledger = self._ledger
        ledger.observer.trial_troubled(ledger.plan.experiment, ledger.records[number], warning, log)
