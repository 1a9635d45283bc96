"""Decode 6,000 and 60,000 pairs from an empty cache and train for an epoch: time, and the largest process."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import PAIRS, SEARCH, show, write_space

import tune_sr


def evaluation(folder: Path) -> dict[str, float]:
    """`evaluate` on the same files. Mapped pages of the cache, which the kernel may drop, do not count."""
    arguments = ["evaluate", "run", "--input", "inputs_*.root", "--target", "targets_*.root"]
    started, peak = time.perf_counter(), 0
    options = {"cwd": folder, "env": os.environ | {"TUNE_SR_CACHE": str(folder / "cache")}}
    with psutil.Popen([*SEARCH[:-1], *arguments], stdout=subprocess.DEVNULL, **options) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.05)
    assert process.returncode == 0
    return {"evaluate s": time.perf_counter() - started, "evaluate MB": peak / 1e6}


def measure(folder: Path, copies: int) -> dict[str, float]:
    for side, source in PAIRS.items():
        for number in range(copies):
            shutil.copy(source, folder / f"{side}_{number}.root")
    data = {side: f"{side}_*.root" for side in PAIRS}
    path = write_space(
        folder / "space.yaml", {"data": data, "training": {"epochs": 1}, "search": {"trials": 1}}
    )
    started, peak, decoded = time.perf_counter(), 0, 0.0
    command = [*SEARCH, path, "--out", folder / "run"]
    with psutil.Popen(
        command, env=os.environ | {"TUNE_SR_CACHE": str(folder / "cache")}, stdout=subprocess.DEVNULL
    ) as search:
        while search.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for process in search.children(recursive=True):  # the kernel's own high-water marks, in kB
                    peak = max(
                        peak,
                        int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]),
                    )
            if (
                not decoded
                and len([meta for meta in folder.glob("cache/*/meta.json") if not meta.parent.suffix]) == 2
            ):
                decoded = time.perf_counter() - started
            time.sleep(0.2)
    epoch = tune_sr.load(folder / "run").epochs["train_seconds"][0]
    return {
        "pairs": 6000 * copies,
        "decode s": decoded,
        "epoch s": epoch,
        "command s": time.perf_counter() - started,
        "peak MB": peak / 1000,
    } | evaluation(folder)


if __name__ == "__main__":
    rows = []
    for count in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            rows.append(measure(Path(name), count))
    show(rows)
