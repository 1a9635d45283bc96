"""The column `luts` beside Yosys's count, on twenty briefly trained networks: luts.py [OUT [SEED]]

It also prints the weights for `LUTS_FOR_EACH` in export/targets/verilog/estimate.py that would fit them best.
Those in use were fitted on twelve networks of seed 0 and five further perceptrons, so the default seed is 1.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import synthesis
from common import SPACES, search_serially, show
from scipy.optimize import nnls

from tune_sr.export.targets.verilog.design import design_of
from tune_sr.export.targets.verilog.estimate import LUTS_FOR_EACH, gate_counts

SHAPES, JETS = (str(SPACES / "data" / name) for name in ("shapes.root", "jets.root"))
OWN = Path(__file__).with_name("lut_models.py")


def shapes(model, quantization, target="pdg", **changes):
    inputs = {"files": SHAPES, "branch": ["e_L*", "width_*", "cells_*", "ratio_*", "peak_L2", "core_L2"]}
    data = {"inputs": inputs, "targets": {"files": SHAPES, "branch": target}, "cut": "event < 6000"}
    task = "classification" if target == "pdg" else "regression"
    return {"task": task, "data": data, "model": model, "quantization": quantization} | changes


def jets(model, quantization, length=4, **changes):
    inputs = {"files": JETS, "branch": "part_*", "length": length}
    data = {"inputs": inputs, "targets": {"files": JETS, "branch": "label"}, "cut": "event < 3000"}
    return {"task": "classification", "data": data, "model": model, "quantization": quantization} | changes


def mlp(*widths, **settings):
    return {"name": "mlp", "widths": list(widths)} | settings


def learned(*bops):
    return {"bits": "learned", "bops": list(bops)}


def pruned(*sparsity):
    return {"pruning": {"sparsity": list(sparsity)}}


# All rounds after the first count, or the only one.
SEARCHES = {
    "perceptron": shapes(mlp(16, 8), learned(2400, 900, 500, 200)),
    "4 bits": shapes(mlp(12, 8), {"bits": 4}, **pruned(0.3, 0.8)),
    "8 bits": shapes(mlp(8), {"bits": 8}, **pruned(0.6)),
    "SiLU": shapes(mlp(6, activation="silu"), {"bits": 5}),
    "regressor": shapes(mlp(12), learned(600), target="energy"),
    "raw lists, logarithms": jets(mlp(12), learned(1200, 400)),
    "raw lists, scaled": jets(mlp(8, transform="linear"), {"bits": 6}, **pruned(0.6)),
    "deep_sets": jets({"name": "deep_sets", "width": 8}, learned(2500, 1000)),
    "deep_sets, 16 particles": jets({"name": "deep_sets", "width": 8, "depth": 1}, learned(2000), length=16),
    "masked mean": jets({"name": f"{OWN}:Pooled", "pooling": "mean"}, {"bits": 4}),
    "masked maximum": jets({"name": f"{OWN}:Pooled", "pooling": "maximum"}, {"bits": 4}),
    "convolution": jets({"name": f"{OWN}:Convolution"}, {"bits": 5}),
    "skip connection": jets({"name": f"{OWN}:Skipping"}, learned(1200, 500)),
}


def measured(name, space, out):
    """Yield a row for each network of a search."""
    space = space | {"training": {"epochs": 6, "batch_size": 128, "lr": 0.02}, "search": {"trials": 1}}
    folder = out / "".join(filter(str.isalnum, name))
    results = search_serially(space, folder)
    for number in results.rounds["round"][1:].tolist() or [0]:
        stored, project = results._stored, out / f"{folder.name}_{number}"
        circuit = design_of(results.model(number), stored.summary, stored.settings.data).circuit
        if not project.exists():
            project.mkdir()
            circuit.write_sources(project, "network", "verilog", "none", 5)
        cells = synthesis.cells(project / "src", "network")
        row = {"network": name, "round": number, "luts": circuit.luts, "yosys": synthesis.luts(cells)}
        yield (
            row | {"INV": cells.get("INV", 0)} | dict.fromkeys(LUTS_FOR_EACH, 0) | gate_counts(circuit.logic)
        )


def main(out="runs/luts", seed="1"):
    spaces = {name: space | {"seed": int(seed)} for name, space in SEARCHES.items()}
    table = pd.DataFrame(row for pair in spaces.items() for row in measured(*pair, Path(out, f"seed_{seed}")))
    table.insert(4, "ratio", table["luts"] / table["yosys"])
    show(table)
    print(f"The estimate is {table['ratio'].min():.3f} to {table['ratio'].max():.3f} times Yosys's count.")
    shares = table[list(LUTS_FOR_EACH)].div(table["yosys"], axis=0)
    show([dict(zip(LUTS_FOR_EACH, nnls(shares, np.ones(len(shares)))[0], strict=True))])


if __name__ == "__main__":
    main(*sys.argv[1:])
