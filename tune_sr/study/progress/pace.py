"""Measure how fast an experiment's trials advance, and estimate how long some workload takes at that pace.

Trials may run alone or in stacks, which report several epochs of many trials at once. So nothing is counted
by trials or by reports, and the epochs that running trials have not reported yet are estimated.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tune_sr.store.records import Status, TrialRecord
from tune_sr.study.progress.workload import Workload

_BURST_SECONDS = 1.0  # in which the reports of one stack are recorded


class _Mark(NamedTuple):
    time: float
    epochs: float


class Pace:
    def __init__(self, workload: Workload, resumed: Collection[int] = ()) -> None:
        """`resumed` are the numbers of the trials that go on from an earlier launch."""
        self.workload, self._resumed = workload, resumed
        self.first_report = self.last_report = math.nan
        self._running: dict[int, _Mark] = {}  # each trial's latest report
        self._has_ended_any = False
        self._epochs = self._stacked_epochs = 0.0  # trained since the first report, and their cost in stacks
        self._most_running = 1
        # Sums over the intervals between two reports of one trial. In a stack, it has a share of that time.
        self._interval_epochs = self._interval_seconds = self._share_seconds = 0.0
        self._first_epoch_seconds = 0.0

    def report(self, record: TrialRecord, epochs: float, seconds: float, now: float) -> None:
        """Count a report of a trial that has reached `epochs`, after `seconds` of its worker's time."""
        if math.isnan(self.first_report):
            self.first_report = now
        self.last_report = now
        previous = self._running.get(record.number)
        if previous and epochs > previous.epochs:
            self._count(record, previous.epochs, epochs)
            self._interval_epochs += epochs - previous.epochs
            self._interval_seconds += now - previous.time
            self._share_seconds += seconds
        elif not previous and self._has_ended_any and record.number not in self._resumed:
            self._count(record, 0, epochs)  # unlike the first trials, this one began after the first report
            self._first_epoch_seconds = seconds / max(epochs, 1)
        self._running[record.number] = _Mark(now, epochs)
        self._most_running = max(self._most_running, len(self._running))
        if record.status != Status.RUNNING:
            self._has_ended_any = True
            del self._running[record.number]

    def _count(self, record: TrialRecord, first: float, last: float) -> None:
        self._epochs += last - first
        self._stacked_epochs += self.workload.in_a_stack(record.config.epochs, first, last)

    @property
    def is_known(self) -> bool:
        is_past_first_reports = self.last_report - self.first_report > _BURST_SECONDS
        return self._interval_epochs > 0 or (self._epochs > 0 and is_past_first_reports)

    @property
    def _latency(self) -> float:
        """The seconds in which a running trial advances by one epoch."""
        measured = self._interval_seconds / self._interval_epochs if self._interval_epochs else 0.0
        return max(1e-9, measured or self._first_epoch_seconds)

    @property
    def _stack_size(self) -> float:
        return max(1.0, self._interval_seconds / self._share_seconds) if self._share_seconds else 1.0

    @property
    def _is_stacked(self) -> bool:
        """Whether trials share their steps. A lone one has all of the time between its reports, or nearly."""
        return self._stack_size > 2

    def seconds_for(self, workload: Workload, records: Sequence[TrialRecord], now: float) -> float:
        """Return the time left for an experiment that has these trials so far."""
        marks, new = dict(self._running), workload.trials - len(records)
        epochs = workload.of_new_trials(new, stacked=self._is_stacked)
        longest = float(workload.epochs if new > 0 else 0)
        for record in records:
            if record.status == Status.RUNNING:
                mark, length = (
                    marks.get(record.number, _Mark(now, record.trained_epochs)),
                    record.config.epochs,
                )
                unreported = (now - mark.time) / self._latency
                epochs += max(
                    0.0, workload.expected(length, mark.epochs, stacked=self._is_stacked) - unreported
                )
                longest = max(longest, length - mark.epochs - unreported)
        return self._seconds(epochs, longest, workload.trials)

    def _seconds(self, epochs: float, longest: float, trials: int) -> float:
        """Return the time for these epochs, of which `longest` belong to one trial and cannot be shared."""
        unreported = (
            sum(self.last_report - mark.time for mark in list(self._running.values())) / self._latency
        )
        trained = self._stacked_epochs if self._is_stacked else self._epochs
        per_epoch = (self.last_report - self.first_report) / (trained + unreported)
        smaller_stacks = min(self._stack_size, max(1.0, self._most_running / trials))
        lone_latency = self._latency / math.sqrt(self._stack_size)
        return max(epochs * per_epoch * math.sqrt(smaller_stacks), longest * lone_latency)
