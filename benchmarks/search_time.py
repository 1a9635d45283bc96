"""Whole searches with pruning rounds, from an empty cache to the report, beside peer_search.py."""

import json
import os
import sys
import tempfile
from pathlib import Path

from common import PAIRS, SEARCH, show, timed, write_space

import tune_sr

# The dense round's trials and epochs, the later rounds' sparsities, and the epochs of their two trials.
JOBS = {"small": (2, 5, [0.75, 0.875], 3), "larger": (4, 6, [0.5, 0.75, 0.875], 4)}


def main(name: str, folder: Path) -> None:
    trials, epochs, sparsity, later = JOBS[name]
    space = {
        "data": PAIRS,
        "model": {"name": "shares", "width": 64},
        "training": {"epochs": epochs, "lr": {"loguniform": [3e-3, 3e-2]}},
        "search": {"trials": trials},
        "pruning": {"sparsity": sparsity, "method": "global", "trials": 2, "training": {"epochs": later}},
    }
    path = write_space(folder / "space.yaml", space)
    ours, _ = timed(
        [*SEARCH, path, "--out", folder / "run"], env=os.environ | {"TUNE_SR_CACHE": str(folder / "cache")}
    )
    theirs, printed = timed([sys.executable, Path(__file__).with_name("peer_search.py"), path])
    results = tune_sr.load(folder / "run")
    peer = json.loads(printed.splitlines()[-1])
    show(results.rounds[["sparsity", "val_misplaced_energy"]].assign(peer=peer))
    training = results.epochs["train_seconds"].sum() / 2
    print(f"{name}: tune_sr {ours:.0f} s ({training:.0f} s of training on each core), peer {theirs:.0f} s")
    print(f"{theirs / ours:.1f} times sooner", flush=True)


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(JOBS):
        raise SystemExit(f"name any of: {', '.join(JOBS)}")
    for job in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            main(job, Path(scratch))
