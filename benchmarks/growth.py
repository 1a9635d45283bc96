"""What grows with a long search: the memory over 30 rounds, and the bytes written over many epochs."""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import SEARCH, TINY, search_serially, show, write_space

ROUNDS = 30


def memory_by_round(folder: Path) -> None:
    values = {
        "data": TINY,
        "training": {"epochs": 2, "lr": 0.01},
        "pruning": {"rounds": ROUNDS, "amount": 0.1},
    }
    command = [*SEARCH, write_space(folder / "space.yaml", values), "--out", folder / "rounds"]
    peaks: dict[int, float] = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            done = len(list(folder.glob("rounds/experiments/*/result.json")))
            for driver in psutil.Process(process.pid).children()[:1]:
                peaks[done] = max(peaks.get(done, 0), driver.memory_info().rss / 1e6)
            time.sleep(0.1)
    assert process.returncode == 0
    stages = {f"round {number}": peaks[number] for number in (1, 2, 10, 20, ROUNDS)}
    show([stages | {"exports and report": peaks[ROUNDS + 1]}])


def bytes_written(folder: Path, epochs: int) -> dict[str, float]:
    cells = np.random.default_rng(0).random((100, 4))
    space = {"task": "regression", "data": {"inputs": cells, "targets": cells.sum(1)}}
    space |= {"model": {"widths": [4]}, "training": {"epochs": epochs, "lr": 0.01, "batch_size": 100}}
    before, started = psutil.Process().io_counters().write_chars, time.perf_counter()
    search_serially(space, folder / f"epochs_{epochs}")
    written = psutil.Process().io_counters().write_chars - before
    return {"epochs": epochs, "MB written": written / 1e6, "seconds": time.perf_counter() - started}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        memory_by_round(Path(name))
        show([bytes_written(Path(name), epochs) for epochs in (200, 2000)])
