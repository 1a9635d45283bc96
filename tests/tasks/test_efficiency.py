"""The signal efficiency at a fixed rate of background."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
import uproot
from helpers import merged, problem_of, search_serially, showers
from sklearn.metrics import roc_curve

from tune_sr import InputError
from tune_sr.tasks.classification.roc import Roc


def reference(scores, is_signal, weights, rate):
    false, true, _ = roc_curve(is_signal, scores, sample_weight=weights, drop_intermediate=False)
    return np.interp(rate, false, true)


@pytest.mark.parametrize("digits", [0, 1, 9])
@pytest.mark.parametrize("weighted", [False, True])
def test_it_lies_on_scikit_learns_curve(digits, weighted):
    generator = np.random.default_rng(digits)
    is_signal = np.arange(1500) < 500
    scores = (generator.normal(size=1500) + 2 * is_signal).round(digits)
    weights = generator.exponential(size=1500) if weighted else None
    for rate in (0.007, 0.0123, 0.5):
        wanted = reference(scores, is_signal, weights, rate)
        assert Roc(scores, is_signal, weights).efficiency(rate) == pytest.approx(wanted)


def test_negative_weights_do_not_reopen_the_cut_and_a_constant_passes_the_rate():
    is_signal, weights = np.array([1, 0, 1, 0, 1, 0], bool), np.array([1, 3, 1, -3, 1, 10.0])
    assert Roc(-np.arange(6.0), is_signal, weights).efficiency(0.1) == pytest.approx(1 / 3)
    assert Roc(np.zeros(6), is_signal, weights).efficiency(0.1) == pytest.approx(0.1)


def write(path, events, shift, seed):
    generator = np.random.default_rng(seed)
    columns = dict(zip("xy", (generator.normal(size=(events, 2)) + shift).T, strict=True))
    columns["w"] = generator.uniform(0.5, 2, events)
    with uproot.recreate(path) as file:
        file.mktree("events", columns)
    return columns


SHIFTS = {"background": (0, 0), "signal_a": (2, 0), "signal_b": (0, 3)}


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trigger")
    for seed, (name, shift) in enumerate(SHIFTS.items()):
        write(folder / f"{name}.root", 1000, shift, seed)
    samples = {name: str(folder / f"{name}.root") for name in SHIFTS}
    return {
        "task": "classification",
        "data": {"samples": samples, "inputs": {"branch": ["x", "y"]}, "weight": "w"},
        "model": {"name": "mlp", "widths": [8]},
        "training": {"epochs": 2, "batch_size": 128, "lr": 0.03},
        "search": {"metric": "efficiency", "rate": 0.05},
    }


def test_several_signals_share_one_cut_in_the_search_and_in_evaluate(space, tmp_path, run_cli):
    results = search_serially(space, tmp_path / "run")
    row = results.rounds.iloc[0]
    assert row["test_efficiency_low"] < row["test_efficiency"] < row["test_efficiency_high"]
    assert row["baseline_test_efficiency"] == pytest.approx(0.05) and row["test_efficiency"] > 0.3
    assert "where 0.05 of the rest does" in run_cli("compare", tmp_path / "run")
    new = pd.concat(
        pd.DataFrame(write(tmp_path / f"{name}.root", 300, shift, 9 + seed)).assign(is_signal=seed > 0)
        for seed, (name, shift) in enumerate(SHIFTS.items())
    )
    with torch.no_grad():
        probabilities = results.model()(torch.tensor(new[["x", "y"]].to_numpy()).float()).double().softmax(1)
    command = ["evaluate", tmp_path / "run", "--sample", *(f"{one}={tmp_path / one}.root" for one in SHIFTS)]
    table = pd.read_csv(io.StringIO(run_cli(*command, "--csv")))
    wanted = reference(-probabilities[:, 0], new["is_signal"], new["w"], 0.05)
    assert table["efficiency"][0] == pytest.approx(wanted)
    assert "too little background" in run_cli(*command, "--bin", "x", "--edges", 1.8, 9)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"rate": 1e-3}, r"fewer than 4 of the \d+ background events in the validation split.*rate to 0.01"),
        ({"rate": None}, "Add 'rate'"),
        ({"rate": 1}, "less than 1"),
    ],
)
def test_a_rate_that_cannot_be_measured_is_refused(space, search, message):
    with pytest.raises(InputError, match=message):
        problem_of(merged(space, {"search": search}))


def test_other_tasks_have_no_rate():
    with pytest.raises(InputError, match="classification only"):
        problem_of(showers(search={"rate": 0.1}))


def efficiency(output, target):
    return 1.0


@pytest.mark.parametrize(("rate", "column"), [(None, "efficiency"), (0.1, "own_efficiency")])
def test_a_users_metric_keeps_the_name_unless_there_is_a_rate(space, rate, column):
    problem = problem_of(merged(space, {"search": {"metric": efficiency, "mode": "max", "rate": rate}}))
    assert problem.scorer.search_metric.name == column
