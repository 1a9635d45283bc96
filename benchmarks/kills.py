"""Kill a search 30 times at seeded random moments, and compare its end with an unbroken search's."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import ROOT, SEARCH, TINY, timed, write_space

import tune_sr

sys.path.append(str(ROOT / "tests"))
from helpers import assert_same_run

KILLS = 30
SPACE = {
    "data": TINY,
    "model": {"width": 8},
    "training": {"epochs": 8, "batch_size": 1, "flips": True},
    "search": {"trials": 5, "concurrency": 1},
    "pruning": {"sparsity": [0.5, 0.8], "trials": 3, "gradual": 0.5},
    "checkpoints": {"every_samples": 10},
}


def kill_once(command: list[object], out: Path, generator: random.Random) -> str:
    """A third of the kills come at a random time after the launch. The rest come in training."""

    def saved() -> set[Path]:
        return set(out.glob("experiments/*/checkpoints/*.pt"))

    number, early, before = (
        generator.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]),
        generator.random() < 1 / 3,
        saved(),
    )
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        while not early and process.poll() is None and saved() <= before:
            time.sleep(0.01)
        time.sleep(generator.uniform(0.2, 6) if early else generator.uniform(0, 0.9))
        if process.poll() is not None:
            raise SystemExit(
                f"the search ended by itself, with status {process.returncode}, before all the kills"
            )
        os.killpg(process.pid, number)
        assert process.wait(30) == (-9 if number == signal.SIGKILL else 128 + number)
    return f"{signal.Signals(number).name} {'early' if early else 'in training'}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["TUNE_SR_CACHE"] = f"{name}/cache"
        search, run, seeded = (
            [*SEARCH, write_space(Path(name, "space.yaml"), SPACE), "--out"],
            Path(name, "killed"),
            random.Random(0),
        )
        kills = Counter(kill_once([*search, run], run, seeded) for _ in range(KILLS))
        reached = len(tune_sr.load(run).epochs)
        for out in (run, Path(name, "unbroken")):
            timed([*search, out])
        assert_same_run(tune_sr.load(run), tune_sr.load(Path(name, "unbroken")))
        print(
            f"{dict(kills)}\n{reached} of {len(tune_sr.load(run).epochs)} epochs ran between kills. "
            "Tables and weights are equal."
        )
