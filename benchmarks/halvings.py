"""How the training of `splits` scales: halvings.py. It trains on the 6,000 pairs, and on ten copies of them.

Each case has a process and an empty cache of its own. Times are CPU seconds on one thread.
"""

import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import PAIRS, problem_of, show, trial_of


def measure(folder: Path, copies: int, flips: bool) -> dict[str, float]:
    os.environ["TUNE_SR_CACHE"] = str(folder / "cache")
    for side, source in PAIRS.items():
        for number in range(copies):
            shutil.copy(source, folder / f"{side}_{number}.root")
    data = {side: str(folder / f"{side}_*.root") for side in PAIRS} | {"split": {"validation": 0.05}}
    problem = problem_of({"task": "super_resolution", "data": data, "model": {"name": "splits"}})
    trial = trial_of(problem, folder / "run", epochs=1, batch_size=8, lr=0.014, flips=flips)
    train, validation, _ = trial.splits
    started = time.process_time()
    for split, flip in ((validation, 0), *((train, flip) for flip in range(4 if flips else 1))):
        for position in range(0, len(split), 1000):  # The first epoch would do this on its way.
            trial.trainee.batch(split, np.array([position]), flip)
        trial.trainee.batch(split, np.array([len(split) - 1]), flip)
    prepared = time.process_time()
    trial.advance()
    memory = psutil.Process().memory_info()
    return {
        "training showers": len(train),
        "flips": flips,
        "preparing s": prepared - started,
        "epoch s": time.process_time() - prepared,
        "MB of its own": (memory.rss - memory.shared) / 1e6,
        "MB with mapped files": memory.rss / 1e6,
        "MB on disk": sum(path.stat().st_size for path in folder.glob("cache/*/bytes")) / 1e6,
    }


if __name__ == "__main__":
    rows = []
    for case in ((1, False), (1, True), (10, False)):
        with tempfile.TemporaryDirectory() as name, multiprocessing.get_context("spawn").Pool(1) as process:
            rows.append(process.apply(measure, (Path(name), *case)))
    show(rows)
