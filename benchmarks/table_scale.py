"""One epoch on half a million and on five million rows of 16 features, from an empty cache."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import uproot
from common import SEARCH, show, write_space

import tune_sr

STEP = 100_000


def write_table(path, rows):
    generator = np.random.default_rng(0)
    with uproot.recreate(path) as file:
        file.mktree("events", {f"x_{n}": "float32" for n in range(16)} | {"label": "int32"})
        for _ in range(rows // STEP):
            values = generator.normal(size=(16, STEP)).astype(np.float32)
            label = (values[0] * values[1] > 0).astype(np.int32)
            file["events"].extend({f"x_{n}": own for n, own in enumerate(values)} | {"label": label})


def peak_of(command, environment):
    """The largest resident size of any process, in bytes."""
    process, peak = psutil.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        try:
            peak = max(peak, *(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    if process.returncode:
        sys.exit("the search failed")
    return peak


def measure(rows):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_table(folder / "table.root", rows)
        data = {"inputs": {"files": "table.root", "branch": "x_*"}, "targets": "table.root"}
        training = {"epochs": 1, "batch_size": 512, "lr": 0.003}
        space = write_space(
            folder / "space.yaml", {"task": "classification", "data": data, "training": training}
        )
        started = time.perf_counter()
        peak = peak_of([*SEARCH, space, "--out", folder / "run"], os.environ | {"TUNE_SR_CACHE": name})
        seconds = time.perf_counter() - started
        epoch = tune_sr.load(folder / "run").epochs["train_seconds"][0]
    return {"rows": rows, "the epoch, s": epoch, "the whole command, s": seconds, "peak, GB": peak / 1e9}


show(measure(rows) for rows in (500_000, 5_000_000))
