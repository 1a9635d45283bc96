"""Freeze small runs of this commit as fixtures: python tests/store_runs.py FOLDER [NAME...]

Run it once for each new format version. An archive is never made again, since it stands for what users hold.
Beside the run, it has the space, the data, the user's code, and what this commit made of them.
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from helpers import ROOT, Interrupted, blobs, merged, search_serially

import tune_sr

TABLES = ("rounds", "trials", "epochs", "controls", "replicates", "extra_trials")
MLP = {"name": "mlp", "widths": [12, 6], "dropout": 0.1}
OWN = {"name": "mine.py:Net", "channels": 6}
SEARCHED = {"lr": {"loguniform": [0.003, 0.03]}}
# Each run's changes to the space of `blobs`, and the reports after which it is cut off.
RUNS = {
    "weight_rewind": (
        {
            "model": MLP,
            "training": SEARCHED | {"epochs": 3},
            "search": {"trials": 2},
            "pruning": {"sparsity": [0.5], "trials": 1, "carryover": "weight_rewind"},
        },
        None,
    ),
    "own_structured": ({"model": OWN, "pruning": {"sparsity": [0.4], "structured": True}}, None),
    "controls_and_replicates": (
        {
            "model": MLP,
            "pruning": {"sparsity": [0.5]},
            "controls": {
                "kinds": ["dense_longer", "one_shot", "random_mask", "reinit", "narrow"],
                "rounds": [1],
            },
            "replicates": 2,
        },
        None,
    ),
    "inside_a_gradual_round": (
        {
            "model": MLP,
            "training": {"epochs": 4, "weight_decay": 0.01},
            "pruning": {"sparsity": [0.85], "gradual": 0.7},
            "checkpoints": {"every_samples": 40},
        },
        16,
    ),
    "inside_learned_widths": (
        {
            "model": OWN,
            "quantization": {"bits": [6, "learned"]},
            "training": {"epochs": 3},
            "pruning": {"sparsity": [0.5]},
        },
        4,
    ),
    "inside_an_sgd_trial": (
        {"model": OWN, "training": {"epochs": 3, "optimizer": "sgd"}, "pruning": {"sparsity": [0.5]}},
        4,
    ),
    "inside_a_long_trial": ({"model": MLP, "training": {"epochs": 20}, "pruning": {"sparsity": [0.5]}}, 39),
    "drawn_showers": (
        {
            "task": "super_resolution",
            "data": {"inputs": {"coarsen": [2, 3]}, "targets": {"files": "blobs.npz", "branch": "images"}},
            "model": {"name": "splits", "width": 8},
            "pruning": {"sparsity": [0.5]},
        },
        None,
    ),
}


def extended(space):
    """The space with one more round."""
    return merged(space, {"pruning": {"sparsity": [*space["pruning"]["sparsity"], 0.9]}})


def logits(results):
    """Or the showers that are drawn with fixed random numbers."""
    images = torch.from_numpy(np.load("blobs.npz")["images"][:20])
    inputs = [images]
    if "test_misplaced_energy" in results.rounds:
        inputs = [images.view(20, 1, 3, 2, 2, 3).sum((3, 5)), images.flatten(1) % 1]
    with torch.no_grad():
        return np.stack([results.model(number)(*inputs).numpy() for number in results.rounds["round"]])


def _freeze(changes, stop_after):
    space = blobs(Path(), **changes) | {"plots": {"events": 0}}
    space = merged(space, {"search": {"metric": "loss"}})
    Path("space.json").write_text(json.dumps(space, indent=1))
    for name in ("mine.py", "parts.py") if changes["model"] == OWN else ():
        shutil.copy(ROOT / "tests/data/own" / name, name)
    with contextlib.suppress(Interrupted):
        search_serially(space, "run", stop_after=stop_after, publish=True)
    Path("run/report.html").unlink(missing_ok=True)  # the largest file, and nothing reads it
    stored = tune_sr.load("run")
    Path("expected").mkdir()
    for name in TABLES:
        getattr(stored, name).to_csv(f"expected/{name}.csv", index=False)
    with tempfile.TemporaryDirectory() as scratch:
        longer = search_serially(extended(space), shutil.copytree("run", f"{scratch}/run"))
        np.savez("expected/logits.npz", stored=logits(stored), extended=logits(longer))
        longer.epochs.to_csv("expected/extended_epochs.csv", index=False)


def main(target, names):
    for name in names or RUNS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            _freeze(*RUNS[name])
            shutil.rmtree("__pycache__", ignore_errors=True)
            with tarfile.open(target / f"{name}.tar.gz", "x:gz") as archive:
                for entry in sorted(os.listdir()):
                    archive.add(entry)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
