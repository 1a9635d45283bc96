"""Take one search through 200 seeded faults, and compare its end with an unbroken search's.

Its first half runs on a small disk, and its second on S3. Needs the test extra, and root for the mounts.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from common import ROOT, SEARCH, timed, write_space

import tune_sr
from tune_sr.store.run import Run

sys.path.append(str(ROOT / "tests"))
from flaky_s3 import FlakyS3
from helpers import assert_same_run, blobs

FAULTS = 200
SIGNALS = ["SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"]
IN_A_WORKER = ["hang", "freeze", "segfault", "abort", "kill", "terminate"]
ANYWHERE = [*SIGNALS * 2, "SIGKILL while it starts", "damaged checkpoint", "closed stdout", *IN_A_WORKER * 7]
ON_DISK = [
    *ANYWHERE,
    *["full disk", "read-only cache", "no flock", "damaged checkpoint"] * 2,
    *IN_A_WORKER * 5,
]
ON_S3 = [*ANYWHERE, *["S3 answers 503", "S3 drops connections", "logs refused"] * 13, "S3 down for 40 s"]
NO_FLOCK = "import fcntl\ndef flock(*_): raise OSError(38, 'Function not implemented')\nfcntl.flock = flock\n"


class Search:
    def __init__(self, folder: Path, command: list[object], s3: FlakyS3) -> None:
        self.folder, self.command, self.s3 = folder, command, s3
        self.out, self.launches, self.random = str(folder / "disk/run"), 0, random.Random(0)
        self.launch()

    def launch(self, stdout: int | None = None, **variables: object) -> None:
        self.launches += 1
        with (self.folder / "printed").open("a") as printed:
            self.process = subprocess.Popen(
                ["env", "--default-signal", *map(str, self.command), "--out", self.out],
                env=os.environ | {"ORDERS": str(self.folder)} | variables,
                stdout=stdout or printed,
                stderr=printed,
                start_new_session=True,
            )

    def stop(self, number: int = signal.SIGTERM) -> None:
        os.killpg(self.process.pid, number)
        assert self.process.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)

    def epochs(self) -> int:
        return sum(len(trial.epochs) for one in Run(self.out).experiments() for trial in one.trials())

    def wait_until(self, condition, seconds: float = 200) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(
                    (self.folder / "printed").read_text()[-5000:] + "\nIt has ended or is stuck."
                )
            time.sleep(0.15)

    def go_on(self, at_least: int = 0) -> None:
        """Until it has recorded something new."""
        wanted = max(at_least, self.epochs() + 2)
        self.wait_until(lambda: self.epochs() >= wanted)
        time.sleep(self.random.uniform(0, 0.2))

    def move_to_s3(self) -> None:
        self.stop()
        for path in Path(self.out).rglob("*"):
            if path.is_file():
                self.s3.bucket.upload_file(str(path), f"run/{path.relative_to(self.out)}")
        self.out = "s3://runs/run"
        self.launch()

    def suffer(self, fault: str) -> None:
        if fault in IN_A_WORKER:
            (self.folder / "order").write_text(fault)
            (self.folder / "order").rename(self.folder / "next")
            self.wait_until(lambda: not (self.folder / "next").exists())
        elif fault.startswith("S3"):
            seconds = 40 if "40" in fault else self.random.uniform(0.3, 2)
            self.s3.down(seconds, drops="503" not in fault)
            time.sleep(seconds)
        elif fault == "logs refused":
            self.s3.denied = r"\.txt$|tensorboard"
            self.wait_until(lambda before=self.epochs(): self.epochs() > before)  # noqa: B008
            self.s3.denied = None
        elif fault == "full disk":
            self._fill_the_disk()
        else:
            self.stop(signal.Signals[fault] if fault in SIGNALS else signal.SIGKILL)
            self._launch_with(fault)

    def _fill_the_disk(self) -> None:
        with (self.folder / "disk/ballast").open("wb", buffering=0) as ballast:
            while self.process.poll() is None:
                with suppress(OSError):
                    ballast.write(bytes(2**20))
        (self.folder / "disk/ballast").unlink()
        assert self.process.returncode == 1
        self.launch()

    def _launch_with(self, fault: str) -> None:
        if fault == "closed stdout":
            self.launch(subprocess.PIPE)
            return self.process.stdout.close()
        if fault == "no flock":
            return self.launch(PYTHONPATH=str(self.folder / "no_flock"))
        if fault == "damaged checkpoint":
            run = Run(self.out)
            saved = [
                one for e in run.experiments() if not e.winner() for t in e.trials() for one in t.checkpoints
            ]
            for checkpoint in saved[-1:]:
                run.files.write(checkpoint.file, b"damaged")
        elif fault == "read-only cache":
            self.launch(TUNE_SR_CACHE=str(self.folder / "read_only"))
            assert self.process.wait(60) == 1
        elif fault == "SIGKILL while it starts":
            self.launch()
            time.sleep(self.random.uniform(0.2, 6))
            self.stop(signal.SIGKILL)
        return self.launch()


def main(folder: Path, stack: ExitStack) -> None:
    for name, options in (("disk", "size=32m"), ("read_only", "ro")):
        (folder / name).mkdir()
        timed(["mount", "-t", "tmpfs", "-o", options, "none", folder / name])
        stack.callback(timed, ["umount", "--lazy", folder / name])
    (folder / "no_flock").mkdir()
    (folder / "no_flock/sitecustomize.py").write_text(NO_FLOCK)
    s3 = FlakyS3()
    os.environ.update(s3.variables, TUNE_SR_CACHE=f"{folder}/cache")
    s3.new_bucket()
    space = blobs(
        folder,
        model={"name": f"{ROOT}/tests/data/own/faulty.py:Faulty"},
        training={"epochs": 100, "lr": {"loguniform": [1e-4, 1e-2]}, "flips": True},
        search={"trials": 6, "trial_timeout": 2, "metric": "loss"},
        pruning={"sparsity": [0.5, 0.8, 0.9], "trials": 4, "gradual": 0.5},
        checkpoints={"every_samples": 130},
    )
    command = [*SEARCH, write_space(folder / "space.yaml", space)]
    timed([*command, "--out", folder / "unbroken"])
    unbroken, generator = tune_sr.load(folder / "unbroken"), random.Random(0)
    halves = [
        kinds + generator.choices(IN_A_WORKER, k=FAULTS // 2 - len(kinds)) for kinds in (ON_DISK, ON_S3)
    ]
    faults = [fault for half in halves for fault in generator.sample(half, len(half))]
    started, search = time.monotonic(), Search(folder, command, s3)
    stack.callback(lambda: search.process.poll() is None and search.stop())
    for number, fault in enumerate(faults):
        if number == FAULTS // 2:
            search.move_to_s3()
        search.go_on(at_least=round(0.9 * len(unbroken.epochs) * number / FAULTS))
        print(f"{number + 1}: {fault}, after {search.epochs()} of {len(unbroken.epochs)} epochs", flush=True)
        search.suffer(fault)
    assert search.process.wait(900) == 0
    assert_same_run(tune_sr.load(search.out), unbroken)
    print(
        f"{dict(Counter(faults))}\n{len(faults)} faults and {search.launches} launches in "
        f"{time.monotonic() - started:.0f} s. Tables and weights are equal."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, ExitStack() as cleanups:
        main(Path(name), cleanups)
