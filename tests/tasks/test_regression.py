"""Regression: its metrics, and targets that come back in their own units."""

import numpy as np
import onnxruntime
import pytest
import torch
import uproot
from helpers import problem_of, search_serially
from torch import nn

from tune_sr import InputError
from tune_sr.tasks.metric import Metric
from tune_sr.tasks.regression.scoring import measured

CELLS = np.random.default_rng(0).uniform(1, 2, (400, 3)).astype(np.float32)
TARGETS = {"energy": 1e4 * CELLS[:, 0] + 5e4, "angle": 1e-3 * CELLS[:, 1]}


def space_of(targets, **sections):
    training = {"epochs": 10, "lr": 0.03}
    return {
        "task": "regression",
        "data": {"inputs": CELLS, "targets": targets},
        "training": training,
    } | sections


def test_the_metrics_are_as_defined():
    predicted, truth, weights = np.array([3.0, 3, 7]), np.array([2.0, 4, 0]), np.array([3.0, 1, 0])
    wanted = {"mae": 3, "rmse": 17**0.5, "relative_error": 0.375, "response": 1.125, "resolution": 0.375}
    assert {name: measured(name, predicted, truth, None) for name in wanted} == pytest.approx(wanted)
    assert measured("response", predicted, truth, weights) == (4.5 + 0.75) / 4
    response = Metric("response", "min", ideal=1.0)
    assert response.score(1.01) < response.score(0.9) < response.score(1.2)


@pytest.mark.parametrize("model", ["mlp", lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))])
@pytest.mark.parametrize("metric", ["mae", "relative_error"])
def test_targets_of_any_size_are_learnt_and_come_back_in_their_units(tmp_path, run_cli, model, metric):
    results = search_serially(space_of(TARGETS, model=model, search={"metric": metric}), tmp_path / "run")
    predicted = results.model()(torch.tensor(CELLS)).detach().numpy()
    for column, (name, truth) in zip(predicted.T, TARGETS.items(), strict=True):
        assert np.abs(column - truth).mean() < 0.25 * truth.std()
        assert results.rounds[f"test_mae_{name}"][0] < 0.25 * truth.std()
    for suffix in (".c", ".onnx"):
        run_cli("export", tmp_path / "run", "--output", tmp_path / f"m{suffix}")
    exported = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(list(TARGETS), {"inputs": CELLS})
    np.testing.assert_allclose(np.hstack(exported), predicted, rtol=1e-4)
    np.save(tmp_path / "new.npy", CELLS)
    run_cli("predict", tmp_path / "run", "--input", tmp_path / "new.npy", "--output", tmp_path / "p.root")
    np.testing.assert_allclose(
        uproot.open(tmp_path / "p.root")["EventTree/angle"].array(), predicted[:, 1], rtol=1e-4
    )
    assert "scaled targets" in run_cli("export", tmp_path / "run", "--output", tmp_path / "m.pt")


def test_a_trained_module_keeps_its_own_units(tmp_path):
    module = nn.Sequential(nn.Linear(3, 1), nn.Flatten(0))
    module[0].weight.data, module[0].bias.data = torch.tensor([[1e4, 0, 0]]), torch.tensor([5e4])
    space = space_of(TARGETS["energy"], model=module, training={"epochs": 0})
    assert search_serially(space, tmp_path / "run", publish=True).rounds["test_relative_error"][0] < 1e-6
    assert "Response of targets against its true value" in (tmp_path / "run/report.html").read_text()


def test_a_logarithm_of_targets_that_are_not_positive_is_refused():
    space = space_of(CELLS[:, 0] - 1.1)
    space["data"]["target_scaling"] = "log"
    with pytest.raises(InputError, match="above zero"):
        problem_of(space)
