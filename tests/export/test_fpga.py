"""The exports of a quantised round: hls4ml, QONNX, ONNX and C."""

import runpy
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import uproot
from helpers import ROOT, blobs, problem_of, search_serially, showers
from hls4ml.converters import convert_from_onnx_model, link_existing_project
from hls4ml.utils import config_from_onnx_model
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.util.cleanup import cleanup_model
from torch import nn

from tune_sr import InputError
from tune_sr.export.check import export
from tune_sr.export.targets.hls4ml import layers
from tune_sr.export.targets.hls4ml.firmware import firmware_of
from tune_sr.export.targets.hls4ml.network import HlsNetwork
from tune_sr.export.trained import load_trained
from tune_sr.graph.capture import capture_shapes
from tune_sr.graph.passes.constants import fold_constants
from tune_sr.graph.passes.per_event import per_event
from tune_sr.graph.types import FixedType

SHAPES = ROOT / "search_spaces" / "data" / "shapes.root"
NAMES = ["e_L1", "e_L2", "e_L3", "width_L1", "width_L2", "ratio_L1", "core_L2"]


def shapes(task, target, **changes):
    data = {
        "inputs": {"files": str(SHAPES), "branch": NAMES},
        "targets": {"files": str(SHAPES), "branch": target},
    }
    return {
        "task": task,
        "data": data | {"cut": "event < 1500"},
        "model": {"name": "mlp", "widths": [12, 8]},
        "training": {"epochs": 3, "batch_size": 64, "lr": 0.01},
    } | changes


@pytest.fixture(scope="module")
def further():
    """Events that no search here has seen, and some that saturate."""
    arrays = uproot.open(SHAPES)["EventTree"].arrays(NAMES, entry_start=20_000, library="np")
    factors = np.random.default_rng(1).choice([1e5, -1e3, 0], (len(NAMES), 200))
    return {
        name: np.append(arrays[name], arrays[name][:200] * row).astype("f4")
        for name, row in zip(NAMES, factors, strict=True)
    }


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    out = tmp_path_factory.mktemp("learned") / "run"
    quantization = {"bits": "learned", "bops": [600], "target": "hls4ml"}
    return out, search_serially(shapes("classification", "pdg", quantization=quantization), out, publish=True)


def returned(model, branches):
    with torch.no_grad():
        return model(torch.tensor(np.stack(list(branches.values()), axis=1))).numpy()


def of_firmware(folder, branches):
    project = link_existing_project(folder)
    project.compile()
    return project.predict(runpy.run_path(str(folder / "prepare.py"))["prepare"](branches))


def test_the_firmware_equals_the_model_on_further_events_and_an_export_loses_no_file(
    learned, further, run_cli, tmp_path
):
    out, results = learned
    folder = tmp_path / "my firmware"
    flags = (
        "--format",
        "hls4ml",
        "--round",
        1,
        "--part",
        "xcku115-flvb2104-2-i",
        "--clock-period",
        6.25,
        "--reuse-factor",
        2,
    )
    printed = run_cli("export", out, "--output", folder, *flags)
    assert "equals the trained model exactly" in printed and "[22, 111, 211]" in printed
    assert [path.name for path in tmp_path.iterdir()] == [folder.name]
    np.testing.assert_array_equal(of_firmware(folder, further), returned(results.model(1), further))

    script = (folder / "project.tcl").read_text()
    assert "xcku115-flvb2104-2-i" in script and "6.25" in script
    assert "reuse_factor = 2;" in (folder / "firmware" / "parameters.h").read_text()
    inputs, outputs = (
        np.loadtxt(folder / "tb_data" / f"tb_{name}.dat") for name in ("input_features", "output_predictions")
    )
    used = int(results.model(1).net[0].weight.any(0).sum())
    assert len(inputs) == 225 and inputs.shape[1] <= used and outputs.shape == (225, 3)
    alone = "import sys, prepare; assert not {'torch', 'tune_sr', 'hls4ml'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", alone], cwd=folder, check=True)
    with pytest.raises(ValueError, match="not a number"):
        runpy.run_path(str(folder / "prepare.py"))["prepare"](further | {"e_L1": further["e_L1"] * np.nan})

    (folder / "synthesis.rpt").write_text("hours of work")
    assert "synthesis.rpt" in run_cli("export", out, "--output", folder, *flags, status=2)


def test_a_project_that_differs_from_the_model_is_not_kept(learned, run_cli, tmp_path, monkeypatch):
    precision = layers.HlsLayer.precision
    monkeypatch.setattr(
        layers.HlsLayer, "precision", lambda *both: precision(*both).replace("ufixed", "fixed")
    )
    printed = run_cli("export", learned[0], "--output", tmp_path / "hls", "--format", "hls4ml", status=1)
    assert "differs from the trained model" in printed and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--format", "hls4ml", "--part", "x}; exec rm"), "part number"),
        (("--format", "hls4ml", "--clock-period", "0"), "above zero"),
        (("--format", "hls4ml", "--reuse-factor", "0"), "1 or more"),
        (("--format", "qonnx"), "ends in .onnx"),
        (("--part", "xc7"), "--part applies to --format hls4ml"),
    ],
)
def test_wrong_flags_are_refused(learned, run_cli, tmp_path, flags, message):
    assert message in run_cli("export", learned[0], "--output", tmp_path / "hls", *flags, status=2)


def test_a_strangers_folder_and_a_float_round_are_refused(learned, blob_run, run_cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "did not write" in run_cli(
        "export", learned[0], "--output", tmp_path, "--format", "hls4ml", status=2
    )
    for output, kind in (("hls", "hls4ml"), ("m.onnx", "qonnx")):
        assert "is in float" in run_cli(
            "export", blob_run[1], "--output", tmp_path / output, "--format", kind, status=2
        )


@pytest.mark.parametrize("kind", [".c", ".onnx", ".pt2", ".pt", "qonnx"])
def test_every_other_export_agrees_in_every_event(learned, further, kind):
    stored = learned[1]._stored
    trained = load_trained(stored, stored.winner(1))
    written = export(trained, kind).written
    events = slice(-210, -190) if kind == "qonnx" else slice(None)
    branches = trained.model.branches(np.stack(list(further.values()), axis=1)[events])
    np.testing.assert_allclose(written.runtime(branches)[0], trained.reference.run(branches)[0], atol=1e-6)
    if kind == "qonnx":
        graph = onnx.load_from_string(written.content).graph.node
        quantised = {node.output[0] for node in graph if node.op_type == "Quant"}
        products = [node for node in graph if node.op_type == "MatMul"]
        sums = [node for node in graph if node.input[0] in {product.output[0] for product in products}]
        assert len(products) == len(sums) == 3 and all(set(node.input) <= quantised for node in products)
        assert all(node.input[1] in quantised for node in sums)


def read_by_hls4ml(path):
    """Convert a QONNX file as hls4ml's documentation says."""
    model = cleanup_model(ModelWrapper(str(path)))
    config = config_from_onnx_model(
        model, granularity="name", backend="Vitis", default_precision="fixed<40,16>"
    )
    return convert_from_onnx_model(
        model, output_dir=str(path.with_suffix("")), backend="Vitis", hls_config=config
    )


def test_hls4mls_own_front_end_reads_the_qonnx_of_a_perceptron(learned, further, run_cli, tmp_path):
    printed = run_cli(
        "export", learned[0], "--output", tmp_path / "m.onnx", "--format", "qonnx", "--round", 1
    )
    assert "m.prepare.onnx takes the branches" in printed
    branches = {name: values[:500] for name, values in further.items()}
    session = onnxruntime.InferenceSession(tmp_path / "m.prepare.onnx")
    (prepared,) = session.run(None, {name: values[:, None] for name, values in branches.items()})
    assert list(read_by_hls4ml(tmp_path / "m.onnx").get_layers())[-1].class_name == "Softmax"
    # hls4ml's softmax is a table, so the logits are compared.
    model = onnx.load(tmp_path / "m.onnx")
    logits = model.graph.output[0].name = model.graph.node.pop().input[0]
    model.graph.value_info.remove(next(entry for entry in model.graph.value_info if entry.name == logits))
    onnx.save(model, tmp_path / "logits.onnx")
    project = read_by_hls4ml(tmp_path / "logits.onnx")
    project.compile()
    np.testing.assert_array_equal(project.predict(prepared), returned(learned[1].model(1), branches))


def test_the_qonnx_of_a_model_that_prepares_nothing_takes_the_branches(run_cli, tmp_path):
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(len(NAMES), 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3)
    )
    search_serially(shapes("classification", "pdg", model=model, quantization={"bits": 6}), tmp_path / "run")
    run_cli("export", tmp_path / "run", "--output", tmp_path / "out/m.onnx", "--format", "qonnx")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["m.onnx"]
    assert [entry.name for entry in onnx.load(tmp_path / "out/m.onnx").graph.input] == NAMES
    kinds = [layer.class_name for layer in read_by_hls4ml(tmp_path / "out/m.onnx").get_layers()]
    assert sum("Dense" in kind for kind in kinds) == 2


def test_a_quantised_round_loses_its_dead_units_and_unused_inputs(tmp_path):
    space = shapes("classification", "pdg", quantization={"bits": 6}, pruning={"sparsity": [0.85]})
    stored = search_serially(space, tmp_path / "run")._stored
    trained = load_trained(stored, stored.winner(1))
    (firmware,) = firmware_of(trained.reference.network, stored.summary)
    matrices = [one.attributes["weight_data"] for one in firmware.network.layers if "weight" in one.types]
    assert all(matrix.any(1).all() for matrix in matrices) and all(
        matrix.any(0).all() for matrix in matrices[:-1]
    )
    hidden = [matrix.shape[1] for matrix in matrices]
    assert sum(hidden) < 12 + 8 + 3
    assert [layer["weight"].shape[0] for layer in trained.runtime_graph.layers()] == hidden


def test_the_tables_and_the_report_show_bit_operations(learned):
    out, results = learned
    assert results.rounds["bops"][1] <= 600 < results.rounds["bops"][0]
    assert results.rounds["latency_c_us"].notna().all()
    assert "Quality against bit operations, an estimate of hardware cost" in (out / "report.html").read_text()


def test_a_regressors_firmware_returns_the_targets_own_units(further, run_cli, tmp_path):
    space = shapes(
        "regression", "energy", quantization={"bits": 6, "inputs": 9}, search={"metric": "relative_error"}
    )
    results = search_serially(space, tmp_path / "run")
    run_cli("export", tmp_path / "run", "--output", tmp_path / "hls", "--format", "hls4ml")
    energies = of_firmware(tmp_path / "hls", further)
    np.testing.assert_array_equal(energies, returned(results.model(), further))
    assert 8_000 < np.median(energies) < 14_000
    trained = load_trained(results._stored, results._stored.winner())
    branches = trained.model.branches(np.stack(list(further.values()), axis=1))
    np.testing.assert_array_equal(export(trained, ".c").written.runtime(branches)[0].reshape(-1, 1), energies)


class Pooled(nn.Module):
    """Its own preparation, normalisations on both sides of a layer, and log-probabilities."""

    def __init__(self):
        super().__init__()
        self.scale = nn.BatchNorm2d(1)
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 3, 2, padding="same", bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(3, 4, (2, 1)), nn.ReLU(), nn.AvgPool2d((1, 2)), nn.Flatten()),
            *(nn.Linear(8, 6), nn.ReLU(), nn.BatchNorm1d(6), nn.Dropout(0.1), nn.Linear(6, 3)),
        )

    def forward(self, images):
        return self.net(self.scale(torch.log1p(images))).log_softmax(1)


@pytest.mark.parametrize(
    ("model", "bits"), [({"name": Pooled}, 14), ({"name": "cnn", "width": 3, "depth": 2}, "learned")]
)
def test_a_convolutional_network_is_exact_too(model, bits, run_cli, tmp_path):
    search_serially(
        blobs(tmp_path, model=model, quantization={"bits": bits, "target": "hls4ml"}), tmp_path / "run"
    )
    printed = run_cli("export", tmp_path / "run", "--output", tmp_path / "hls", "--format", "hls4ml")
    assert "equals the trained model exactly" in printed
    assert ("finish()" in printed) == (model["name"] is Pooled)


def test_the_perceptrons_of_shares_are_exported_one_by_one(run_cli, tmp_path):
    fine = np.random.default_rng(0).exponential(size=(40, 2, 8, 4)).astype("f4") ** 4
    fine[fine < 0.5] = 0
    np.savez(tmp_path / "pairs.npz", coarse=fine.reshape(40, 2, 4, 2, 2, 2).sum((3, 5)), fine=fine)
    sides = {
        side: {"files": str(tmp_path / "pairs.npz"), "branch": name}
        for side, name in (("inputs", "coarse"), ("targets", "fine"))
    }
    space = showers(
        data=sides,
        quantization={"bits": 6, "target": "hls4ml"},
        training={"flips": True},
        search={"trials": 1},
    )
    results = search_serially(space, tmp_path / "run")
    assert "(L1, L2)" in run_cli(
        "export", tmp_path / "run", "--output", tmp_path / "hls", "--format", "hls4ml"
    )

    coarse = np.load(tmp_path / "pairs.npz")["coarse"][results.split["validation"]]
    script = runpy.run_path(str(tmp_path / "hls" / "L2" / "prepare.py"))
    shares = script["finish"](np.loadtxt(tmp_path / "hls/L2/tb_data/tb_output_predictions.dat"))
    event, row, column = script["lit_cells"]({"coarse": coarse})
    with torch.no_grad():
        blocks = results.model()(torch.tensor(coarse))[:, 1].view(-1, 4, 2, 2, 2).numpy()
    np.testing.assert_allclose(
        shares * coarse[event, 1, row, column, None], blocks[event, row, :, column].reshape(-1, 4), rtol=1e-5
    )
    trained = load_trained(results._stored, results._stored.winner())
    assert export(trained, ".c").deviation < 1e-5 and export(trained, ".onnx").deviation < 1e-5
    with pytest.raises(InputError, match="one by one"):
        export(trained, "qonnx")


def test_a_sum_is_as_wide_as_the_step_that_it_is_rounded_to():
    def forward(x):
        first, second = (FixedType.spanning(2 + last_bit, last_bit) for last_bit in (0, 3))
        return second.rounded(nn.functional.linear(first.rounded(x), torch.tensor([[2.0**-9]])))

    graph = per_event(fold_constants(capture_shapes(forward, [(1,)], torch.float32)))
    network = HlsNetwork(graph)
    assert [layer.precision("result") for layer in network.layers[1:]] == [
        "ap_fixed<14,5>",
        "ap_fixed<3,6,AP_RND_CONV,AP_SAT>",
    ]


class Compressing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(36, 5), nn.Linear(5, 3)

    def forward(self, images):
        return self.second(self.first(images.flatten(1)).asinh())


def test_a_function_between_the_layers_reaches_c_and_qonnx(tmp_path):
    space = blobs(tmp_path, model={"name": Compressing}, quantization={"bits": 6}, search={"trials": 1})
    stored = search_serially(space, tmp_path / "run")._stored
    trained = load_trained(stored, stored.winner())
    assert export(trained, ".c").deviation < 1e-5
    made = export(trained, "qonnx")
    assert made.deviation < 1e-5
    assert "Asinh" in {node.op_type for node in onnx.load_from_string(made.written.content).graph.node}


def between(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 4), *middle, nn.Linear(4, 3))


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3, padding=1)
        self.last = nn.Linear(32, 3)

    def forward(self, images):
        hidden = self.first(images).relu()
        return self.last((hidden + self.second(hidden)).flatten(1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"name": "mlp", "activation": {"choice": ["relu", "silu"]}}}, "silu between its layers"),
        ({"model": between(nn.LeakyReLU())}, "leaky_relu"),
        ({"model": between(nn.ReLU(), nn.BatchNorm1d(4), nn.ReLU())}, "folds into no layer"),
        ({"model": between(nn.LayerNorm(4))}, "layer_norm"),
        ({"model": {"name": Skipping}}, "skip connection"),
        ({"model": {"name": "cnn"}, "data": {"periodic": ["rows"]}}, "periodic padding"),
    ],
)
def test_what_the_target_cannot_take_is_refused_before_any_training(tmp_path, changes, message):
    assert problem_of(blobs(tmp_path, quantization={"bits": 6}, **changes))
    with pytest.raises(InputError, match=f"quantization.target.*{message}"):
        problem_of(blobs(tmp_path, quantization={"bits": 6, "target": "hls4ml"}, **changes))
