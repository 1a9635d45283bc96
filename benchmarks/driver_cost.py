"""The driver's cost for each trivial trial, in a search of 100 and of 1,000."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from common import show

import tune_sr
from tune_sr.study.journal import Journal


def measure(folder: Path, trials: int) -> dict[str, float]:
    """From the first trial's end to the last one's, which leaves out Ray's start."""
    stamps, original = [], Journal.trial_reported

    def stamped(*arguments: object) -> None:
        original(*arguments)
        usage = resource.getrusage(resource.RUSAGE_SELF)
        stamps.append((time.perf_counter(), usage.ru_utime + usage.ru_stime))

    data = {"inputs": str(folder / "x.npz"), "targets": str(folder / "x.npz")}
    space = {
        "task": "classification",
        "data": data,
        "model": {"widths": []},
        "training": {"epochs": 1},
        "search": {"trials": trials},
    }
    Journal.trial_reported = stamped
    try:
        tune_sr.search(space, folder / str(trials))
    finally:
        Journal.trial_reported = original
    wall, cpu = 1000 * np.subtract(stamps[-1], stamps[0]) / (trials - 1)
    return {"trials": trials, "wall ms/trial": wall, "driver CPU ms/trial": cpu}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        np.savez(
            f"{name}/x.npz", images=np.random.default_rng(0).random((20, 2, 2)), labels=np.arange(20) % 2
        )
        show([measure(Path(name), trials) for trials in (100, 1000)])
