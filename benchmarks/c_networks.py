"""Networks for particles and for images as C, beside onnxruntime and SOFIE: c_networks.py RUN[:ROUND]...

Search ../search_spaces/jets.yaml and resnet8.yaml to make the runs. Each run's last round, or the one that is
named, is held against its dense round, on one thread.
"""

import argparse
import functools
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from c_export import show_speeds, validation_cells
from peer_sofie import sofie_calls

from tune_sr.export.check import deviation, export
from tune_sr.export.targets.c import sources_of
from tune_sr.export.targets.c.compiler import find_compiler, native_flags
from tune_sr.export.targets.c.library import build
from tune_sr.export.targets.c.sources import generate
from tune_sr.export.timing import TimedJob, c_job, one_by_one, runtime_job, taking_turns
from tune_sr.export.trained import load_trained
from tune_sr.graph.capture import capture_any_batch
from tune_sr.results.stored import StoredRun
from tune_sr.store.run import Run

SECONDS, SINGLE_EVENTS, LONGER = 5, 64, 128


def with_longer_lists(trained, batch, builder):
    """Return the export of deep_sets for lists that are padded further, and the batch padded alike."""
    longer = [np.pad(branch, [(0, 0), (0, LONGER - branch.shape[1])]) for branch in batch]
    ports = tuple(replace(port, shape=(LONGER,)) for port in trained.description.inputs)
    graph = capture_any_batch(trained.model, [torch.tensor(branch[:3]) for branch in longer])
    library = builder(generate(lambda: graph, replace(trained.description, inputs=ports), "longer"))
    np.testing.assert_allclose(library(longer)[0], trained.reference.run(batch)[0], atol=1e-4)
    return library, longer


def measure(location, number, flag_sets, root):
    stored, compiler = StoredRun(Run(location)), find_compiler()
    dense, pruned = (load_trained(stored, stored.chain()[place]) for place in (0, number))
    batch = dense.model.branches(validation_cells(stored))
    ways = {"batches": [batch], "singly": one_by_one(batch, SINGLE_EVENTS)}
    jobs = {}
    for name, trained in (("dense", dense), ("pruned", pruned)):
        written = export(trained, ".onnx").written
        for way, batches in ways.items():
            jobs[f"{name}, onnxruntime", way] = runtime_job(written.runtime, batches)
            if root and trained is dense:
                calls, is_whole = sofie_calls(root, written.content, batches, flag_sets[0])
                label = "dense, SOFIE" + ("" if is_whole else ", without the inputs' preparation")
                jobs[label, way] = TimedJob(calls, len(batches) * len(batches[0][0]))
        for flags in flag_sets:
            library = build(sources_of(trained), compiler, flags)
            deviation(trained, library)
            for way, batches in ways.items():
                jobs[f"{name}, C, {flags[-1]}", way] = c_job(
                    library, batches, library.new_outputs(len(batch[0]))
                )
    if pruned.winner.result.config.model["name"] == "deep_sets":
        builder = functools.partial(build, compiler=compiler, flags=flag_sets[0])
        library, longer = with_longer_lists(pruned, batch, builder)
        outputs = library.new_outputs(len(batch[0]))
        jobs[f"pruned, C, padded to {LONGER}", "batches"] = c_job(library, [longer], outputs)
    times = dict(zip(jobs, taking_turns(list(jobs.values()), SECONDS).T, strict=True))
    print(f"\n{location}:", *(f"{one.winner.result.nonzero_weights:,} weights" for one in (dense, pruned)))
    show_speeds(times, f"dense, C, {flag_sets[0][-1]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--also", help="further flags to build with, such as -march=x86-64-v3")
    parser.add_argument("--root", type=Path, help="an environment with conda-forge's root_base")
    arguments = parser.parse_args()
    sets = [
        native_flags(find_compiler()),
        *([["-O2", *shlex.split(arguments.also)]] if arguments.also else []),
    ]
    for run in arguments.runs:
        folder, _, chosen = run.partition(":")
        measure(folder, int(chosen or -1), sets, arguments.root)
