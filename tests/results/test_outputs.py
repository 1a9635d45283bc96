"""Tables, TensorBoard, predictions and exports."""

import io
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import uproot
from helpers import FORMS, blobs, problem_of, search_serially, splits_of
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import tune_sr
from tune_sr.export import costs
from tune_sr.spec.settings import Plots
from tune_sr.study.space import load_space
from tune_sr.tasks.super_resolution.pictures import colour_scale, displays

LAYERS = [f"cell_Energy_L{n}" for n in range(1, 7)]


def test_tables_and_files_of_a_run(shower_run, run_cli):
    space, out, results = shower_run
    wanted = {
        "rounds": "round sparsity nonzero_weights trial epoch val_misplaced_energy test_misplaced_energy "
        "recommended training.lr",
        "trials": "round trial status epochs best_epoch val_misplaced_energy node seconds model.width "
        "training.optimizer",
        "epochs": "round trial epoch train_loss val_loss val_misplaced_energy train_seconds",
    }
    for name, columns in wanted.items():
        stored = pd.read_csv(out / f"{name}.csv")[columns.split()].drop(columns="node", errors="ignore")
        pd.testing.assert_frame_equal(stored, getattr(results, name)[stored.columns], check_dtype=False)
    rounds = results.rounds
    assert (rounds["latency_us_low"] <= rounds["latency_us"]).all()
    assert (
        rounds["export_bytes_compressed"].is_monotonic_decreasing
        and rounds["macs_effective"].is_monotonic_decreasing
    )
    assert run_cli("compare", out, "--csv") == (out / "rounds.csv").read_text()
    assert "even split" in run_cli("compare", out)
    assert load_space(out / "space.yaml").settings == problem_of(space).settings
    assert f"torch {torch.__version__}" in (out / "log.txt").read_text()


def test_the_baseline_is_the_even_split(shower_run):
    space, _, results = shower_run
    inputs, truth = splits_of(space).test.take(np.arange(6))
    even = np.stack(
        [np.kron(x, np.ones((64 // x.shape[1], 64 // x.shape[2]))) * x[0].numel() / 4096 for x in inputs], 1
    )
    expected = np.abs(even - truth.numpy()).sum() / (2 * truth.numpy().sum())
    assert results.rounds["baseline_test_misplaced_energy"][0] == pytest.approx(expected, rel=1e-5)


def test_tensorboard_has_curves_hyperparameters_histograms_and_images(shower_run):
    _, out, results = shower_run
    trial = EventAccumulator(str(out / "tensorboard/round_1/trial_1")).Reload()
    epochs = results.epochs.query("round == 1 and trial == 1")
    for tag, column in {
        "Train_Loss": "train_loss",
        "Val_Loss": "val_loss",
        "Val_misplaced_energy": "val_misplaced_energy",
        "Learning_Rate": "lr",
    }.items():
        assert [event.value for event in trial.Scalars(f"Plots/{tag}")] == pytest.approx(
            epochs[column].tolist()
        )
    start = metadata.parse_session_start_info_plugin_data(
        trial.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    )
    assert start.hparams["training.lr"].number_value == results.trials["training.lr"][3]
    assert {"weights/heads.L1.net.0.weight", "gradients/heads.L1.net.0.weight"} <= set(
        trial.Tags()["histograms"]
    )
    rounds = EventAccumulator(str(out / "tensorboard/rounds")).Reload()
    assert [event.step for event in rounds.Scalars("Sparsity_per_mille/val_misplaced_energy")] == [
        0,
        500,
        970,
    ]
    coarse, true = (
        np.array(Image.open(io.BytesIO(rounds.Images(f"Event_0/{side}")[2].encoded_image_string)))
        for side in ("coarse", "true")
    )
    second_layer = slice(130, 258)  # it is the same on both sides, so one scale gives it the same colours
    np.testing.assert_array_equal(coarse[:, second_layer], true[:, second_layer])
    assert len(np.unique(true[:, second_layer])) > 20


def test_a_colour_limit_of_zero_counts(shower_run):
    for scale in ("log", "linear"):
        norm = colour_scale(Plots(scale=scale, vmin=-5, vmax=0), 100, 0.1)
        assert (norm.vmin, norm.vmax) == (-5, 0)
    results = shower_run[2]
    shown = displays(results._stored.winner(0).experiment.pictures(), results._stored.summary, Plots(vmin=0))[
        0
    ]
    assert (shown.norm(0.0), shown.norm(max(np.nanmax(image) for image in shown.images.values()))) == (0, 1)


def test_a_classifiers_logs(blob_run):
    _, out, results = blob_run
    board = EventAccumulator(str(out / "tensorboard/round_0/trial_0")).Reload()
    for name in ("Train_correct", "Val_correct", "Train_accuracy", "Val_accuracy"):
        assert board.Scalars(f"Plots/{name}")[0].value == pytest.approx(results.epochs[name.lower()][0])
    log = " ".join((out / "experiments/round_0/logs/trial_0000.txt").read_text().split())
    assert "epoch step samples loss lr 1 1 16" in log and "epoch train_loss train_correct" in log
    confusion = np.array(results._stored.winner(2).result.details["confusion"])
    assert confusion.trace() / confusion.sum() == results.rounds["test_accuracy"][2]


def test_predict_writes_a_ttree_in_the_inputs_order(shower_run, run_cli, tmp_path):
    space, out, results = shower_run
    files = [FORMS / "noisy_lr.root", FORMS / "nested_vector_lr.root"]
    run_cli("predict", out, "--input", *files, "--output", tmp_path / "p.root", "--round", 1)
    tree = uproot.open(tmp_path / "p.root")["EventTree"]
    assert (tree.classname, tree.num_entries) == ("TTree", 80)
    expected = results.model(1)(tune_sr.dataset(space)[:][0]).detach().numpy()
    np.testing.assert_allclose(tree["cell_Energy"].array(library="np")[40:], expected, rtol=1e-4, atol=1e-5)


def test_predict_refuses_without_harming_any_file(shower_run, run_cli, tmp_path):
    out, mine = shower_run[1], shutil.copy(FORMS / "clean_lr.root", tmp_path)
    (tmp_path / "p.root").write_text("earlier")
    assert "overwrite" in run_cli("predict", out, "--input", mine, "--output", mine, status=2)
    assert "0, 1, 2" in run_cli(
        "predict", out, "--input", mine, "--output", tmp_path / "p.root", "--round", 7, "--force", status=2
    )
    assert "cell_Energy_L1" in run_cli(
        "predict",
        out,
        "--input",
        mine,
        FORMS / "clean_hr.root",
        "--output",
        tmp_path / "p.root",
        "--force",
        status=2,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean_lr.root", "p.root"]
    assert (tmp_path / "p.root").read_text() == "earlier"


def test_a_classifier_gives_back_its_label_codes(blob_run, run_cli, tmp_path):
    space, out, _ = blob_run
    run_cli("predict", out, "--input", space["data"]["inputs"], "--output", tmp_path / "p.root", "--round", 0)
    run_cli("export", out, "--output", tmp_path / "m.onnx", "--round", 0)
    run_cli("export", out, "--output", tmp_path / "m.pt2")
    found, stored = (
        uproot.open(tmp_path / "p.root")["EventTree"].arrays(library="np"),
        np.load(space["data"]["inputs"]),
    )
    assert (found["labels"] == stored["labels"]).mean() > 0.9
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        ["probabilities"], {"images": stored["images"]}
    )
    np.testing.assert_allclose(found["probabilities"], exported, atol=1e-5)
    np.testing.assert_allclose(exported.sum(1), 1, atol=1e-5)


RUNNERS = {
    ".onnx": "import onnxruntime; run = lambda x: "
    "onnxruntime.InferenceSession('m.onnx').run(['cell_Energy'], x)[0]",
    ".pt2": "import torch; m = torch.export.load('m.pt2').module(); run = lambda x: m(**{k: "
    "torch.tensor(v) for k, v in x.items()}).detach()",
}


@pytest.mark.parametrize("suffix", RUNNERS)
def test_an_export_runs_without_this_package(shower_run, run_cli, tmp_path, suffix):
    space, out, results = shower_run
    run_cli("export", out, "--output", tmp_path / f"m{suffix}")
    inputs = [torch.cat([layer[:11], 0 * layer[:1]]) for layer in tune_sr.dataset(space)[:][0]]
    np.savez(tmp_path / "in.npz", **dict(zip(LAYERS, inputs, strict=True)))
    program = (
        f"import sys; sys.modules['tune_sr'] = None; import numpy as np; {RUNNERS[suffix]}; "
        "x = dict(np.load('in.npz'))\n"
    )
    program += (
        "np.savez('out.npz', *(np.asarray(run({k: v[s] for k, v in x.items()})) for s in np.s_[:, :1, -1:]))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    expected = results.model()(inputs).detach().numpy()
    for found, part in zip(np.load(tmp_path / "out.npz").values(), np.s_[:, :1, -1:], strict=True):
        np.testing.assert_allclose(found, expected[part], rtol=1e-3, atol=1e-4)


def test_a_state_dict_is_plain(shower_run, run_cli, tmp_path):
    _, out, results = shower_run
    run_cli("export", out, "--output", tmp_path / "m.pt", "--round", 1)
    torch.testing.assert_close(
        torch.load(tmp_path / "m.pt", weights_only=True), dict(results.model(1).state_dict())
    )
    assert ".onnx or .pt2 or .pt" in run_cli("export", out, "--output", tmp_path / "m.h5", status=2)


def test_an_export_that_differs_is_not_written(tmp_path, run_cli):
    (tmp_path / "odd.py").write_text(
        "import torch\nclass Odd(torch.nn.Linear):\n    def forward(self, x):\n"
        "        y = super().forward(x.flatten(1))\n        return y if x.numpy().any() else -9 * y\n"
    )
    search_serially(
        blobs(tmp_path, model={"name": f"{tmp_path}/odd.py:Odd", "in_features": 36, "out_features": 3}),
        tmp_path / "run",
        publish=True,
    )
    assert tune_sr.load(tmp_path / "run")._stored.costs.runtime == "torch"
    assert "cannot be exported" in run_cli(
        "export", tmp_path / "run", "--output", tmp_path / "m.onnx", status=1
    )
    assert not (tmp_path / "m.onnx").exists()


def test_winners_that_are_timed_in_groups_share_one_clock(shower_run, monkeypatch):
    slowness = iter([1.0, 10.0])
    monkeypatch.setattr(costs, "_AT_A_TIME", 1)
    monkeypatch.setattr(costs, "find_compiler", lambda: None)
    monkeypatch.setattr(costs, "taking_turns", lambda jobs, _: next(slowness) * np.array([[4, 8, 1, 2]]))
    cells = costs.timing_batch(splits_of(shower_run[0]).validation, 0)[:2]
    found = costs.costs_of_run(shower_run[2]._stored, cells, print).experiments.values()
    assert [(one.latency_us, one.latency_single_us_high) for one in found] == [(4, 8), (1, 2), (1, 2)]
