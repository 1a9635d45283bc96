"""The Verilog and VHDL exports of real searches, run in Verilator."""

import re
import runpy
import subprocess
import sys

import awkward as ak
import numpy as np
import pytest
import torch
import uproot
from c_programs import needs
from helpers import ROOT, problem_of, search_serially, showers

from tune_sr import InputError
from tune_sr.export.targets.verilog import signals
from tune_sr.export.targets.verilog.design import design_of
from tune_sr.export.targets.verilog.project import module_name
from tune_sr.support.archives import unpacked

JETS, SHAPES = (ROOT / "search_spaces" / "data" / name for name in ("jets.root", "shapes.root"))
LISTS = ["part_pt", "part_eta", "part_phi", "part_charged"]
NUMBERS = ["e_L1", "e_L2", "width_L2", "cells_L1"]


@pytest.fixture(scope="module")
def jets(tmp_path_factory):
    data = {
        "inputs": {"files": str(JETS), "branch": LISTS, "length": 3},
        "targets": {"files": str(JETS), "branch": "label"},
        "cut": "event < 500",
    }
    space = {
        "task": "classification",
        "data": data,
        "model": {"name": "deep_sets", "width": 8},
        "training": {"epochs": 2, "batch_size": 64, "lr": 0.01},
        "quantization": {"bits": 5, "target": "verilog", "clock_period": 8},
    }
    out = tmp_path_factory.mktemp("jets") / "run"
    return out, search_serially(space, out)


@pytest.fixture(scope="module")
def energy(tmp_path_factory):
    data = {
        "inputs": {"files": str(SHAPES), "branch": NUMBERS},
        "targets": {"files": str(SHAPES), "branch": "energy"},
        "cut": "event < 600",
    }
    space = {
        "task": "regression",
        "data": data,
        "model": {"name": "mlp", "widths": [5]},
        "training": {"epochs": 2, "batch_size": 64, "lr": 0.01},
        "quantization": {"bits": ["float", 5], "target": "vhdl"},
    }
    out = tmp_path_factory.mktemp("energy") / "run"
    return out, search_serially(space, out)


def test_a_set_network_in_verilog_takes_raw_lists_and_its_test_bench_can_fail(
    jets, run_cli, tmp_path, monkeypatch
):
    needs("verilator", "c++")
    out, results = jets
    folder = tmp_path / "two words" / "tagger"
    with monkeypatch.context() as patch:  # The script's own build below serves all that follows.
        patch.setenv("PATH", "")
        printed = run_cli("export", out, "--format", "verilog", "--output", folder)
    assert "raw whole numbers" in printed and "not simulated, since this machine lacks verilator" in printed
    assert "module tagger (" in (folder / "src/tagger.v").read_text()

    script = runpy.run_path(str(folder / "simulate.py"))
    further = uproot.open(JETS)["jets"].arrays(LISTS, entry_start=-1500)
    factors = np.random.default_rng(0).choice([1, 1, 1, 3, -1, 12], len(further))
    lengths = np.arange(len(further)) % 6
    branches = {name: further[name][ak.local_index(further[name]) < lengths] * factors for name in LISTS}
    padded = [ak.fill_none(ak.pad_none(one, 3, clip=True), 0).to_numpy() for one in branches.values()]
    with torch.no_grad():
        wanted = results.model()(torch.tensor(np.stack(padded, 1)).float()).numpy()
    np.testing.assert_array_equal(script["simulate"](branches), wanted)
    assert len(np.unique(wanted, axis=0)) > 20
    with pytest.raises(ValueError, match=r"part_pt\[0\] of event 1 is not a whole number"):
        script["prepare"](branches | {"part_pt": branches["part_pt"] + 0.5})
    with pytest.warns(UserWarning, match="clipped to its port, which holds -32768 to 32767"):
        assert script["prepare"](branches | {"part_pt": branches["part_pt"] * 1000})[:, 0].max() == 32767

    page = (folder / "README.md").read_text()
    assert "| `[15:0]` | `part_pt[0]` | Raw | Yes | 1.0 |" in page and "`logit of 4`" in page
    assert f"| Latency | {script['LATENCY_CYCLES']} cycles of 8 ns" in page

    assert script["run_test_bench"]().startswith("PASSED")
    expected = np.loadtxt(folder / "sim/expected.txt", int)
    expected[-1, -1] += 1
    for rows, verdict in ((expected, "1 outputs of"), (expected[:-1], "fewer events")):
        np.savetxt(folder / "sim/expected.txt", rows, fmt="%d")
        with pytest.raises(RuntimeError, match=verdict):
            script["run_test_bench"]()
    assert "was edited since" in run_cli("export", out, "--format", "verilog", "--output", folder, status=2)


def test_yosys_keeps_the_tables_for_the_inputs_out_of_block_ram(jets, tmp_path):
    needs("yosys")
    stored = jets[1]._stored
    circuit = design_of(jets[1].model(), stored.summary, stored.settings.data).circuit
    circuit.write_sources(tmp_path, "tagger", "verilog", "none", 8)
    script = "read_verilog src/*.v; synth_xilinx -family xcup -flatten -top tagger -run :map_ffram"
    done = subprocess.run(
        ["yosys", "-q", "-p", f"{script}; tee -o cells.txt stat"], cwd=tmp_path, capture_output=True
    )
    assert not done.returncode, done.stderr
    cells = (tmp_path / "cells.txt").read_text()
    assert "$mem" in cells and "RAMB" not in cells


def test_a_regressor_in_vhdl_prepares_floats_outside_and_whole_numbers_inside(energy, run_cli, tmp_path):
    needs("verilator", "c++", "ghdl")
    out, results = energy
    flags = ("--format", "vhdl", "--output", tmp_path / "energy", "--clock-period", 3)
    assert "in float" in run_cli("export", out, *flags, "--round", 0, status=2)
    printed = run_cli("export", out, *flags, "--round", 1)
    assert "Of its 4 inputs, 3 must be computed" in printed and "and in Verilator, it equals" in printed
    assert "entity energy is" in (tmp_path / "energy/src/energy.vhd").read_text()

    script = runpy.run_path(str(tmp_path / "energy/simulate.py"))
    expected = np.loadtxt(tmp_path / "energy/sim/expected.txt", int, ndmin=2)
    events = results._stored.winner(1).experiment.pictures()
    bench = unpacked(events)["bench"]
    with torch.no_grad():
        wanted = results.model(1)(torch.tensor(bench)).numpy()
    np.testing.assert_array_equal(script["finish"](expected[: len(bench)]), wanted)
    with pytest.raises(ValueError, match="e_L1 of event 0 is not a number"):
        script["prepare"]({name: [np.nan if name == "e_L1" else 1] for name in NUMBERS})
    alone = "import sys, simulate; assert not {'torch', 'tune_sr', 'alkaid'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", alone], cwd=tmp_path / "energy", check=True)


def test_firmware_that_differs_from_the_model_is_not_kept(energy, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "rounded", lambda x, *bounds: signals.saturated(signals.floored(x), *bounds))
    error = run_cli(
        "export", energy[0], "--round", 1, "--format", "verilog", "--output", tmp_path / "a", status=1
    )
    assert re.search(r"differs from the trained model in \d+ of \d+ validation events", error)
    assert not list(tmp_path.iterdir())


def test_the_target_refuses_a_model_before_any_training():
    with pytest.raises(InputError, match=r"quantization\.target.*each hit cell.*Verilog"):
        problem_of(showers(quantization={"bits": 6, "target": "verilog"}))


@pytest.mark.parametrize(
    ("folder", "module"),
    [
        ("Tagger_2", "Tagger_2"),
        ("my-tagger; x", "my_tagger_x"),
        ("2", "network_2"),
        ("out", "network_out"),
        ("γ", "network"),
    ],
)
def test_any_folder_gives_a_valid_name_for_the_module(folder, module):
    assert module_name(folder) == module
