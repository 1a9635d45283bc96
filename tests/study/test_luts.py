"""Look-up tables and cycles as costs of a search."""

import re
import subprocess

import pytest
from c_programs import needs
from helpers import ROOT, problem_of, search_serially

from tune_sr import InputError

SHAPES = str(ROOT / "search_spaces" / "data" / "shapes.root")
BUDGET = 350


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
        "training": {"epochs": 8, "batch_size": 64, "lr": 0.01},
    } | changes


@pytest.fixture(scope="module")
def budgeted(tmp_path_factory):
    out = tmp_path_factory.mktemp("luts") / "run"
    values = space(quantization={"bits": "learned"}, search={"budget": {"luts": BUDGET}, "trials": 1})
    return out, search_serially(values, out)


def test_a_budget_alone_makes_the_rounds_land_within_a_tenth_below_it(budgeted, run_cli):
    out, results = budgeted
    rounds = results.rounds
    assert rounds["luts"].iloc[0] > 3 * BUDGET and (rounds["latency_cycles"] >= 2).all()
    assert 0.9 * BUDGET <= rounds["luts"].iloc[-1] <= BUDGET
    assert rounds.loc[rounds["recommended"], "luts"].item() <= BUDGET
    assert re.search(r"luts +cycles.*an\s+estimated\s+\d+\s+look-up", run_cli("compare", out), re.DOTALL)


def test_the_estimate_is_near_the_count_of_yosys(budgeted, run_cli, tmp_path, monkeypatch):
    needs("yosys")
    out, results = budgeted
    last = results.rounds.iloc[-1]
    with monkeypatch.context() as patch:  # Other tests wait for Verilator.
        patch.setenv("PATH", "")
        printed = run_cli(
            "export", out, "--round", last["round"], "--format", "verilog", "--output", tmp_path / "a"
        )
    assert (
        f"about {last['luts']:.0f} look-up" in printed
        and f"after {last['latency_cycles']:.0f} cycles" in printed
    )
    (command,) = re.findall(r"```sh\n(yosys.*)\n```", (tmp_path / "a" / "README.md").read_text())
    log = subprocess.run(
        command, shell=True, cwd=tmp_path / "a", capture_output=True, text=True, check=True
    ).stdout
    cells = log.rsplit("Printing statistics", 1)[1]
    counts = re.findall(
        r"^ +(?:(\d+) +LUT\d|LUT\d +(\d+))$", cells, re.MULTILINE
    )  # Versions differ in the order.
    assert last["luts"] == pytest.approx(sum(int("".join(pair)) for pair in counts), rel=0.15)
    assert "DSP" not in cells and "RAMB" not in cells


def test_they_are_objectives_and_are_plotted(tmp_path):
    search = {"objectives": ["accuracy", "luts", "latency_cycles"], "trials": 2, "sampler": "grid"}
    values = space(
        quantization={"bits": {"grid": [3, 6]}}, search=search, training={"epochs": 1, "batch_size": 256}
    )
    trials = search_serially(values, tmp_path / "run", publish=True).trials.sort_values("quantization.bits")
    assert 2 * trials["luts"].iloc[0] < trials["luts"].iloc[1] and trials["latency_cycles"].notna().all()
    report = (tmp_path / "run" / "report.html").read_text()
    assert "tables that Yosys is estimated" in report and "quality against its latency_cycles" in report


def test_a_network_in_float_has_none():
    with pytest.raises(InputError, match="only a quantised network has luts"):
        problem_of(space(search={"budget": {"luts": 100}}))
