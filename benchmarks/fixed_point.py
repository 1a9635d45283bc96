"""Accuracy against bit operations beside HGQ2, and the cost of a quantised step.

    fixed_point.py steps
    fixed_point.py front PYTHON [OUT]

PYTHON is that of HGQ2's own environment: pip install "hgq2==0.2.*" "keras==3.15.*" "quantizers<2" jax
Our search runs first. HGQ2 then gets its split, its standardised inputs, its widths and its CPU time.
"""

import json
import runpy
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from common import ROOT, SEARCH, SPACES, problem_of, show, timed, trial_of
from ruamel.yaml import YAML

import tune_sr
from tune_sr.support.plot_style import legend, logarithmic, panel, styled

SPACE = SPACES / "trigger_fpga.yaml"


def steps():
    values = YAML(typ="safe").load(SPACE)
    for side in ("inputs", "targets"):
        values["data"][side]["files"] = str(SPACES / values["data"][side]["files"])
    del values["pruning"], values["quantization"]
    showers = {"task": "super_resolution", "model": "shares", "training": {"epochs": 10, "flips": True}}
    showers["data"] = {
        side: str(ROOT / f"tune_sr/sample/sample_{kind}.root")
        for side, kind in (("inputs", "lr"), ("targets", "hr"))
    }
    values["training"]["epochs"] = 200
    rows = []
    for name, space in (("trigger_fpga", values), ("shares", showers)):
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


def cpu_seconds_of(command):
    """Over all its processes, which are looked at every second. Returns the wall-clock seconds too."""
    used, done = {}, threading.Event()

    def watch():
        while not done.wait(1):
            for process in psutil.Process().children(recursive=True):
                try:
                    used[process] = sum(process.cpu_times()[:2])
                except psutil.NoSuchProcess:
                    continue

    threading.Thread(target=watch).start()
    try:
        seconds, _ = timed(command)
    finally:
        done.set()
    return sum(used.values()), seconds


def of_firmware(run, number, folder, branches, labels):
    from hls4ml.converters import link_existing_project

    timed([*SEARCH[:-1], "export", run, "--round", number, "--format", "hls4ml", "--output", folder])
    project = link_existing_project(folder)
    project.compile()
    logits = project.predict(runpy.run_path(str(folder / "prepare.py"))["prepare"](branches))
    return (logits.argmax(1) == labels).mean()


def front(python, out="runs/fixed_point"):
    out = Path(out)
    cpu, wall = cpu_seconds_of([*SEARCH, SPACE, "--out", out / "run"])
    print(f"tune_sr: {wall:.0f} s, {cpu:.0f} s of CPU time", flush=True)
    results, problem = tune_sr.load(out / "run"), problem_of(SPACE)
    arrays = {"widths": problem.settings.model["widths"]}
    for name, split in zip(("train", "val", "test"), problem.open_splits(), strict=True):
        inputs, codes = split.take(np.arange(len(split)))
        arrays[f"{name}_x"] = results.model().standardise(inputs.flatten(1)).float().numpy()
        arrays[f"{name}_y"] = np.searchsorted(problem.summary.classes, codes.flatten())
    np.savez(out / "arrays.npz", **arrays)
    timed([python, Path(__file__).with_name("peer_hgq.py"), out / "arrays.npz", cpu, out / "hgq.json"])

    passed = pd.DataFrame(json.loads((out / "hgq.json").read_text()))
    branches = dict(zip(problem.summary.inputs.names, inputs.flatten(1).numpy().T, strict=True))
    rows = []
    for number, limit in enumerate(problem.settings.quantization.bops, start=1):
        ours, within = results.rounds.iloc[number], passed[passed["bops"] <= limit]
        row = {"limit": limit, "bops": ours["bops"], "val": ours["val_accuracy"]}
        row["test"] = of_firmware(out / "run", number, out / f"hls_{number}", branches, arrays["test_y"])
        if len(within):
            best = within.loc[within["val_accuracy"].idxmax()]
            row |= {
                "hgq_bops": best["bops"],
                "hgq_val": best["val_accuracy"],
                "hgq_test": best["test_accuracy"],
            }
        rows.append(row)
    table = pd.DataFrame(rows)
    show(table)
    with styled():
        made, axes = panel("front", "", "bit operations [per event]", "test accuracy [%]")
        axes.plot(table["bops"], 100 * table["test"], "o-", label="tune_sr, as compiled firmware")
        axes.plot(table["hgq_bops"], 100 * table["hgq_test"], "s--", label="HGQ2")
        logarithmic(axes, "x")
        legend(axes)
        made.figure.savefig(out / "fronts.png", dpi=110)


if __name__ == "__main__":
    {"steps": steps, "front": front}[sys.argv[1]](*sys.argv[2:])
