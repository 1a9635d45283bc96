"""Whole searches of 64 small trials: in stacks, with `stack: 1`, and as peer_stacks.py writes one by hand."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import SEARCH, SPACES, show, timed, write_space
from ruamel.yaml import YAML

import tune_sr

# The changes to the space. The peer takes it as it is.
SEARCHES: dict[str, list[str]] = {
    "float": [],
    "float_alone": ["--set=search.stack=1"],
    "peer": [],
    "learned": ["--set=quantization.bits=learned"],
    "learned_alone": ["--set=quantization.bits=learned", "--set=search.stack=1"],
}
RATIOS = [("float", "float_alone"), ("learned", "learned_alone"), ("float", "peer")]


def space_of(trials: int, batch_size: int) -> dict[str, Any]:
    data = YAML(typ="safe").load(SPACES / "trigger.yaml")["data"]
    for side in ("inputs", "targets"):
        data[side]["files"] = str(SPACES / data[side]["files"])
    searched = {"lr": {"loguniform": [1e-3, 3e-2]}, "weight_decay": {"loguniform": [1e-3, 0.2]}}
    return {
        "task": "classification",
        "data": data,
        "model": {"name": "mlp", "widths": [64, 32]},
        "training": {"epochs": 40, "batch_size": batch_size} | searched,
        "search": {"trials": trials, "early_stopping": "none"},
    }


def measure(name: str, space: dict[str, Any], folder: Path) -> dict[str, Any]:
    """From an empty cache to the report."""
    path = write_space(folder / "space.yaml", space)
    if name == "peer":
        seconds, printed = timed([sys.executable, Path(__file__).with_name("peer_stacks.py"), path])
        return {"seconds": seconds, "val_accuracy": float(printed.splitlines()[-1])}
    command = [*SEARCH, path, "--out", folder / "run", *SEARCHES[name]]
    seconds, _ = timed(command, env=os.environ | {"TUNE_SR_CACHE": str(folder / "cache")})
    results = tune_sr.load(folder / "run")
    in_trials = results.trials["seconds"].sum()
    return {"seconds": seconds, "val_accuracy": results.rounds["val_accuracy"][0], "in_trials": in_trials}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SEARCHES)}; by default all")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=256)
    arguments, found = parser.parse_args(), {}
    if not set(arguments.names) <= set(SEARCHES):
        parser.error(f"name any of: {', '.join(SEARCHES)}")
    for name in arguments.names or SEARCHES:
        with tempfile.TemporaryDirectory() as scratch:
            found[name] = measure(name, space_of(arguments.trials, arguments.batch_size), Path(scratch))
        show([{"search": name} | found[name]])
    for ours, other in RATIOS:
        if {ours, other} <= set(found):
            ratio = found[other]["seconds"] / found[ours]["seconds"]
            print(f"{ours} ends {ratio:.1f} times sooner than {other}")


if __name__ == "__main__":
    main()
