"""Accuracy against Yosys's count of look-up tables. Every search runs in this process, on one core.

    fpga.py space NAME [OUT]             search_spaces/NAME.yaml, as it is: trigger_fpga or jets_fpga
    fpga.py front PYTHON [OUT [SEEDS]]   the shower shapes, beside HGQ2

PYTHON is that of HGQ2's own environment: pip install "hgq2==0.2.*" "keras==3.15.*" "alkaid==0.8.*" jax
Our search runs first. HGQ2 then gets its split, standardised inputs, widths and CPU time.
Whatever is finished under OUT is not computed again.
"""

import json
import runpy
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import synthesis
import torch
from common import SEARCH, SPACES, problem_of, search_serially, show, timed
from ruamel.yaml import YAML

import tune_sr
from tune_sr.export.targets.verilog.design import design_of
from tune_sr.support.plot_style import legend, logarithmic, panel, styled

LIMITS = {"trigger_fpga": [900], "jets_fpga": [30_000, 12_000]}  # in look-up tables
FRONT = {  # It replaces these sections of trigger_fpga.yaml. Rounds 0 and 1 are not compared.
    "search": {"trials": 1, "metric": "loss", "early_stopping": "none"},
    "quantization": {"bits": "learned", "bops": [4000, 1400, 800, 420, 220], "target": "verilog"},
    "pruning": {"trials": 4, "training": {"epochs": 35, "weight_decay": 0.015}},
}


def events_of(split, summary):
    """Return a split's inputs as (events, cells), and the places of its classes."""
    inputs, codes = split.take(np.arange(len(split)))
    return inputs.flatten(1), np.searchsorted(summary.classes, codes.flatten())


def searched(space, out):
    """Return the results of a search, and the CPU time of the launch that finished it."""
    torch.set_num_threads(1)
    started, clock = time.process_time(), out / "seconds.txt"
    if not clock.exists():
        search_serially(space, out / "run")
        clock.write_text(str(time.process_time() - started))
    return tune_sr.load(out / "run"), float(clock.read_text())


def counted(project, top):
    cells = synthesis.cells(project / "src", top)
    return {"yosys": synthesis.luts(cells), "INV": cells.get("INV", 0)}


def space(name, out="runs"):
    """Search. Then export, simulate and synthesise the best round on validation events within each limit."""
    path, own = SPACES / f"{name}.yaml", Path(out, name)
    (results, seconds), problem = searched(path, own), problem_of(path)
    rounds, layout = results.rounds, problem.summary.inputs
    show(rounds[["round", "nonzero_weights", "bops", "luts", "latency_cycles", "val_accuracy"]])
    print(f"The search took {seconds:.0f} s of CPU time.")
    cells, labels = events_of(problem.open_splits().test, problem.summary)
    branches = dict(zip(layout.names, layout.branches(cells.numpy()), strict=True))
    for limit in LIMITS[name]:
        best = rounds.loc[rounds.loc[rounds["luts"] <= limit, "val_accuracy"].idxmax()]
        project = own / f"round_{best['round']}"
        if not project.exists():
            flags = "--round", best["round"], "--format", "verilog", "--output", project
            print(timed([*SEARCH[:-1], "export", own / "run", *flags])[1])
        logits = runpy.run_path(str(project / "simulate.py"))["simulate"](branches)
        row = {"limit": limit} | best[["round", "luts", "latency_cycles", "val_accuracy"]].to_dict()
        show([row | counted(project, project.name) | {"simulated": (logits.argmax(1) == labels).mean()}])


def ours(results, out):
    """Return a row for each size. As for HGQ2, all inputs are prepared outside, whole numbers too."""
    summary, rows = results._stored.summary, []
    of_floats = replace(summary, inputs=replace(summary.inputs, kinds=()))
    for row in results.rounds[2:].itertuples():
        project = out / f"ours_{row.round}"
        circuit = design_of(results.model(row.round), of_floats, results._stored.settings.data).circuit
        if not project.exists():
            project.mkdir()
            circuit.write_sources(project, "network", "verilog", "none", 5)
        scores = {"val": row.val_accuracy, "test": row.test_accuracy}
        rows.append({"tool": "tune_sr", "project": project, "luts": circuit.luts} | scores)
    return rows


def of_hgq(python, values, out, seconds, sizes):
    """Return a row for HGQ2's best network near each of these counts of look-up tables."""
    if not (out / "hgq.json").exists():
        problem, model = problem_of(values), tune_sr.load(out / "run").model(0)
        arrays = {"widths": values["model"]["widths"], "seed": values["seed"], "sizes": sizes}
        for name, split in zip(("train", "val", "test"), problem.open_splits(), strict=True):
            cells, arrays[f"{name}_y"] = events_of(split, problem.summary)
            arrays[f"{name}_x"] = model.standardise(cells).float().numpy()
        np.savez(out / "arrays.npz", **arrays)
        print(timed([python, Path(__file__).with_name("peer_hgq.py"), out / "arrays.npz", seconds, out])[1])
    found = json.loads((out / "hgq.json").read_text())
    return [row | {"tool": "HGQ2", "project": out / row["project"]} for row in found]


def synthesised(rows):
    return [counted(row.pop("project"), "network") | row | {"size": place} for place, row in enumerate(rows)]


def front(python, out="runs/fpga", seeds="3"):
    values = YAML(typ="safe").load(SPACES / "trigger_fpga.yaml") | FRONT
    for side in ("inputs", "targets"):
        values["data"][side]["files"] = str(SPACES / values["data"][side]["files"])
    rows = []
    for seed in range(int(seeds)):
        seeded, own = values | {"seed": seed}, Path(out, f"seed_{seed}")
        results, seconds = searched(seeded, own)
        found = synthesised(ours(results, own))
        peer = synthesised(of_hgq(python, seeded, own, seconds, [row["yosys"] for row in found]))
        rows += [row | {"seed": seed, "cpu_seconds": seconds} for row in found + peer]
    table = pd.DataFrame(rows)
    show(table)
    by_size = table.groupby(["size", "tool"])
    show(by_size[["yosys", "INV", "val", "test"]].mean().assign(spread=by_size["test"].std()).reset_index())
    with styled():
        made, axes = panel("front", "", "look-up tables in Yosys [count]", "test accuracy [%]")
        for (tool, own), style in zip(table.groupby("tool"), ("s--", "o-"), strict=True):
            means = own.groupby("size")[["yosys", "test"]].mean()
            (line,) = axes.plot(means["yosys"], 100 * means["test"], style, label=tool)
            axes.plot(
                own["yosys"], 100 * own["test"], style[0], color=line.get_color(), alpha=0.3, markersize=3
            )
        logarithmic(axes, "x")
        legend(axes)
        made.figure.savefig(Path(out, "fronts.png"), dpi=110)


if __name__ == "__main__":
    {"space": space, "front": front}[sys.argv[1]](*sys.argv[2:])
