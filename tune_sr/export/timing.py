"""Time several ways to compute the same events."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tune_sr.export.branches import Runtime
from tune_sr.export.targets.c.library import Library

_FEWEST_REPEATS, _MOST_REPEATS = 7, 101
_SHORTEST_TURN = 1e-3  # A job that takes fewer seconds is run several times in its turn.

Batch = Sequence[np.ndarray]  # A batch has one array for each input.


@dataclass(frozen=True)
class TimedJob:
    calls: Sequence[Callable[[], object]]
    events: int  # All calls together compute this many.

    def seconds(self, times: int = 1) -> float:
        started = time.perf_counter()
        for _ in range(times):
            for call in self.calls:
                call()
        return (time.perf_counter() - started) / times


def one_by_one(batch: Batch, events: int) -> list[Batch]:
    """Return events from all over the batch, which may be sorted by energy, as batches of one."""
    total, count = len(batch[0]), min(events, len(batch[0]))
    middles = ((2 * n + 1) * total // (2 * count) for n in range(count))
    return [[branch[n : n + 1] for branch in batch] for n in middles]


def runtime_job(runtime: Runtime, batches: Sequence[Batch]) -> TimedJob:
    return TimedJob([functools.partial(runtime, batch) for batch in batches], _events(batches))


def c_job(library: Library, batches: Sequence[Batch], outputs: Sequence[np.ndarray]) -> TimedJob:
    """Return a job whose calls write to the start of `outputs`, as a caller that keeps its buffers would."""
    return TimedJob([library.bind(batch, outputs) for batch in batches], _events(batches))


def _events(batches: Sequence[Batch]) -> int:
    return sum(len(batch[0]) for batch in batches)


def taking_turns(jobs: Sequence[TimedJob], seconds: float) -> np.ndarray:
    """Return the microseconds for each event, as (repeats, jobs). Turns let noise hit all jobs alike."""
    deadline = time.perf_counter() + seconds
    times = [1 + int(_SHORTEST_TURN / job.seconds()) for job in jobs]  # This also warms them up.
    passes: list[list[float]] = []
    while len(passes) < _FEWEST_REPEATS or (len(passes) < _MOST_REPEATS and time.perf_counter() < deadline):
        passes.append([job.seconds(count) / job.events for job, count in zip(jobs, times, strict=True)])
    return np.array(passes) * 1e6
