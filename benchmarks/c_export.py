"""The C export beside onnxruntime, on one thread: c_export.py RUN... [--flags=-march=x86-64-v3].

`quality.py calorimeter fashion_mnist` makes the runs. Each run's round of about 2,300 weights is held against
its dense round.
"""

import argparse
import ctypes
import functools
import shlex
import tempfile
from pathlib import Path

import numpy as np
from common import show

from tune_sr.data.selection.pairs import open_pairs
from tune_sr.data.splitting.splits import Split, open_samples
from tune_sr.export.check import deviation, export
from tune_sr.export.costs import BATCH, timing_batch
from tune_sr.export.targets.c import sources_of
from tune_sr.export.targets.c.compiler import find_compiler, native_flags, run_compiler
from tune_sr.export.targets.c.library import build
from tune_sr.export.timing import TimedJob, c_job, one_by_one, runtime_job, taking_turns
from tune_sr.export.trained import load_trained
from tune_sr.results.stored import StoredRun
from tune_sr.store.run import Run

SECONDS = 10
FLOOR = """
#include <stdint.h>
#include <string.h>
typedef uint32_t words __attribute__((vector_size(32), aligned(4)));
words seen;
void touch(const words *input, size_t input_bytes, void *output, size_t output_bytes) {
    words any = {0};
    for (size_t n = 0; n < input_bytes / sizeof any; n++) any |= input[n];
    seen = any;
    memset(output, 0, output_bytes);
}
"""


def floor_job(compiler, flags, batches, outputs):
    """Reads as many bytes as the inputs have, and zeroes as many as the outputs have."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(folder, "floor.c"), Path(folder, "floor.so")
        source.write_text(FLOOR)
        run_compiler(compiler, [*flags, "-shared", "-fPIC", str(source), "-o", str(built)])
        touch = ctypes.CDLL(str(built)).touch
    output = np.concatenate([output.ravel() for output in outputs])
    calls = []
    for batch in batches:
        cells = np.concatenate([branch.ravel() for branch in batch])
        written = output[: output.size * len(batch[0]) // BATCH]
        arguments = [
            value
            for array in (cells, written)
            for value in (array.ctypes.data_as(ctypes.c_void_p), ctypes.c_size_t(array.nbytes))
        ]
        calls.append(functools.partial(touch, *arguments))
    return TimedJob(calls, BATCH)


def validation_cells(stored):
    settings = stored.settings
    pairs = open_pairs(settings.data, stored.task.roles, settings.seed)
    events = open_samples(settings.data, settings.seed, pairs, None)["main"]
    return timing_batch(Split(events, stored.entries_by_split()["validation"], sample_seed=0), settings.seed)


def show_speeds(times: dict[tuple[str, str], np.ndarray], dense_c: str = "dense, C") -> None:
    """Print the median times and speed-ups. `times` has each turn's, by network and way of calling."""
    show(
        {
            "network": name,
            "way": way,
            "µs": np.median(own),
            "over dense onnxruntime": np.median(times["dense, onnxruntime", way] / own),
            "over dense C": np.median(times[dense_c, way] / own),
        }
        for (name, way), own in times.items()
    )


def measure(location, compiler, flags):
    stored = StoredRun(Run(location))
    pruned = min(stored.chain(), key=lambda winner: abs(winner.result.nonzero_weights - 2300))
    dense, sparse = (load_trained(stored, winner) for winner in (stored.winner(0), pruned))
    batch = dense.model.branches(validation_cells(stored))
    runtimes = [export(trained, ".onnx").written.runtime for trained in (dense, sparse)]
    sources = [sources_of(trained) for trained in (dense, sparse)]
    libraries = [build(one, compiler, flags) for one in sources]
    worst = max(deviation(*pair) for pair in zip((dense, sparse), libraries, strict=True))
    outputs, jobs = libraries[0].new_outputs(BATCH), {}
    for way, batches in (("batches", [batch]), ("singly", one_by_one(batch, BATCH))):
        for name, runtime, library in zip(("dense", "pruned"), runtimes, libraries, strict=True):
            jobs[f"{name}, onnxruntime", way] = runtime_job(runtime, batches)
            jobs[f"{name}, C", way] = c_job(library, batches, outputs)
        jobs["floor", way] = floor_job(compiler, flags, batches, outputs)
    if sources[1].lists_cells:
        room = libraries[1].new_list()
        calls = [libraries[1].bind_list(event, *room) for event in one_by_one(batch, BATCH)]
        jobs["pruned, C, as a list", "singly"] = TimedJob(calls, BATCH)
    times = dict(zip(jobs, taking_turns(list(jobs.values()), SECONDS).T, strict=True))

    weights = [trained.winner.result.nonzero_weights for trained in (dense, sparse)]
    print(
        f"\n{location}: {weights[0]:,} and {weights[1]:,} weights, {' '.join(flags)}, deviation {worst:.1g}"
    )
    show_speeds(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--flags", help="in place of -march=native")
    arguments = parser.parse_args()
    found = find_compiler()
    chosen = ["-O2", *shlex.split(arguments.flags)] if arguments.flags else native_flags(found)
    for run in arguments.runs:
        measure(run, found, chosen)
