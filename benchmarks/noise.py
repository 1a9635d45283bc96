"""What noise costs `shares` in time: noise.py NOISY_RUN CLEAN_RUN [--flags=-march=x86-64-v3].

`quality.py calorimeter_noisy calorimeter` makes the runs. Their dense networks train in turns, and their
rounds of about 2,000 weights run as C in turns.
"""

import argparse
import shlex
import tempfile
import time
from pathlib import Path

import numpy as np
from c_export import validation_cells
from common import problem_of, show, trial_of

from tune_sr.export.costs import BATCH
from tune_sr.export.targets.c import sources_of
from tune_sr.export.targets.c.compiler import find_compiler, native_flags
from tune_sr.export.targets.c.library import build
from tune_sr.export.timing import c_job, one_by_one, taking_turns
from tune_sr.export.trained import load_trained
from tune_sr.results.stored import StoredRun
from tune_sr.store.run import Run

EPOCHS, SECONDS = 5, 4


def epoch_seconds(runs):
    """Return the CPU time of each run's first epoch, which prepares its batches, and of its later ones."""
    spaces = [
        {"task": "super_resolution", "data": one.settings.data.model_dump(exclude_none=True)} for one in runs
    ]
    seconds = np.zeros((EPOCHS, len(runs)))
    with tempfile.TemporaryDirectory() as folder:
        training = {"epochs": EPOCHS, "lr": 0.01, "flips": True}
        trials = [trial_of(problem_of(space), Path(folder), **training) for space in spaces]
        for epoch, place in np.ndindex(seconds.shape):
            started = time.process_time()
            trials[place].advance()
            seconds[epoch, place] = time.process_time() - started
    return {"first epoch [s]": seconds[:1], "later epochs [s]": seconds[1:]}


def c_microseconds(runs, compiler, flags):
    jobs, outputs = {"C in batches [µs]": [], "C singly [µs]": []}, None
    for stored in runs:
        pruned = load_trained(
            stored, min(stored.chain(), key=lambda one: abs(one.result.nonzero_weights - 2000))
        )
        library, batch = (
            build(sources_of(pruned), compiler, flags),
            pruned.model.branches(validation_cells(stored)),
        )
        outputs = outputs or library.new_outputs(BATCH)
        for own, batches in zip(jobs.values(), ([batch], one_by_one(batch, BATCH)), strict=True):
            own.append(c_job(library, batches, outputs))
    return {name: taking_turns(own, SECONDS / 2) for name, own in jobs.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2)
    parser.add_argument("--flags", help="in place of -march=native")
    arguments = parser.parse_args()
    both, found = [StoredRun(Run(location)) for location in arguments.runs], find_compiler()
    chosen = ["-O2", *shlex.split(arguments.flags)] if arguments.flags else native_flags(found)
    times = c_microseconds(both, found, chosen) | epoch_seconds(both)
    show(
        {
            "time": name,
            "noisy": np.median(noisy),
            "clean": np.median(clean),
            "ratio": np.median(noisy / clean),
        }
        for name, (noisy, clean) in ((name, own.T) for name, own in times.items())
    )
