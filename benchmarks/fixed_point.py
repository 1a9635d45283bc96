"""The cost of a quantised step, as a multiple of the same in float: fixed_point.py"""

import tempfile
from pathlib import Path

import numpy as np
from common import ROOT, SPACES, problem_of, show, trial_of
from ruamel.yaml import YAML

SPACE = SPACES / "trigger_fpga.yaml"


def steps():
    values = YAML(typ="safe").load(SPACE)
    for side in ("inputs", "targets"):
        values["data"][side]["files"] = str(SPACES / values["data"][side]["files"])
    del values["pruning"], values["quantization"], values["search"]
    showers = {"task": "super_resolution", "model": "shares", "training": {"epochs": 10, "flips": True}}
    showers["data"] = {
        side: str(ROOT / f"tune_sr/sample/sample_{kind}.root")
        for side, kind in (("inputs", "lr"), ("targets", "hr"))
    }
    values["model"]["widths"], values["training"]["epochs"] = [64, 32], 200
    rows = []
    for name, space in (("perceptron", values), ("shares", showers)):
        with tempfile.TemporaryDirectory() as out:
            trials = {
                bits: trial_of(problem_of(space | {"quantization": bits}), Path(out))
                for bits in (None, 6, "learned")
            }
            turns = [
                [trial.advance().row.train_seconds for trial in trials.values()]
                for _ in range(space["training"]["epochs"])
            ]
        in_float, *others = np.sum(turns[1:], axis=0)  # the first epoch prepares the batches
        rows.append({"model": name, "6 bits": others[0] / in_float, "learned": others[1] / in_float})
    show(rows)


if __name__ == "__main__":
    steps()
