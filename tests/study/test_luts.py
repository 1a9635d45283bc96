"""Look-up tables and cycles as costs of a search."""

import re

import pytest
from helpers import ROOT, problem_of, search_serially

from tune_sr import InputError

SHAPES = str(ROOT / "search_spaces" / "data" / "shapes.root")


def space(**changes):
    data = {
        "inputs": {"files": SHAPES, "branch": ["e_L1", "e_L2", "width_L*", "cells_L1", "ratio_*"]},
        "targets": {"files": SHAPES, "branch": "pdg"},
        "cut": "event < 3000",
    }
    return {
        "task": "classification",
        "data": data,
        "model": {"name": "mlp", "widths": [10]},
        "training": {"epochs": 3, "batch_size": 128, "lr": 0.01},
    } | changes


def test_pruning_with_fixed_widths_lands_within_a_tenth_below_a_budget(tmp_path, run_cli):
    values = space(quantization={"bits": 4}, search={"budget": {"luts": 350}}, pruning={"sparsity": "auto"})
    rounds = search_serially(values, tmp_path / "run").rounds
    assert rounds["luts"].iloc[0] > 450 and 315 <= rounds["luts"].iloc[-1] <= 350
    assert re.search(r"luts +cycles", run_cli("compare", tmp_path / "run"))
    with pytest.raises(InputError, match=r"quantization\.clock_period"):
        search_serially(values | {"quantization": {"bits": 4, "clock_period": 2}}, tmp_path / "run")


def test_they_are_objectives(tmp_path):
    search = {"objectives": ["accuracy", "luts", "latency_cycles"], "trials": 2, "sampler": "grid"}
    values = space(
        quantization={"bits": {"grid": [3, 6]}}, search=search, training={"epochs": 1, "batch_size": 256}
    )
    trials = search_serially(values, tmp_path / "run").trials.sort_values("quantization.bits")
    assert 2 * trials["luts"].iloc[0] < trials["luts"].iloc[1] and trials["latency_cycles"].notna().all()


def test_a_network_in_float_has_none():
    with pytest.raises(InputError, match="only a quantised network has luts"):
        problem_of(space(search={"budget": {"luts": 100}}))
