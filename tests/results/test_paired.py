"""`compare A B`, where the runs share their test events."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
import uproot
from helpers import merged, search_serially

from tune_sr.results.comparison import can_be_paired

EVENTS = 1000


def write(path, seed):
    """The labels are sorted, so they are the same in every file. Only `x` tells the classes apart."""
    labels = np.arange(EVENTS) // (EVENTS // 2)
    x, y = np.random.default_rng(seed).normal(size=(2, EVENTS))
    columns = {"x": x + 2 * labels, "y": y, "z": y**2, "label": labels}
    with uproot.recreate(path) as file:
        file.mktree("events", columns)
    return pd.DataFrame(columns)


def data(path, *inputs):
    return {
        "inputs": {"files": str(path), "branch": list(inputs)},
        "targets": {"files": str(path), "branch": "label"},
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paired")
    events = write(folder / "one.root", 0)
    space = {
        "task": "classification",
        "data": data(folder / "one.root", "x", "y"),
        "model": {"name": "mlp", "widths": [4]},
        "training": {"epochs": 2, "batch_size": 64, "lr": 0.05},
    }
    blind = merged(space, {"data": data(folder / "one.root", "y", "z")})
    return folder, events, space, search_serially(space, folder / "a"), search_serially(blind, folder / "b")


def test_runs_with_other_inputs_get_a_paired_difference(runs, run_cli):
    folder, events, _, first, second = runs
    test = events.iloc[first.split["test"]]
    right = [
        results.model()(torch.tensor(test[inputs].to_numpy()).float()).argmax(1).numpy() == test["label"]
        for results, inputs in ((first, ["x", "y"]), (second, ["y", "z"]))
    ]
    gains = right[1].astype(float) - right[0]
    reach = 1.96 * gains.std() / len(gains) ** 0.5
    row = pd.read_csv(io.StringIO(run_cli("compare", folder / "a", folder / "b", "--csv"))).iloc[1]
    found = [row[f"test_accuracy_diff_to_run{end}"] for end in ("", "_low", "_high")]
    assert found[0] == pytest.approx(gains.mean()) and row["reference_run"] == "a"
    assert found[1:] == pytest.approx([gains.mean() - reach, gains.mean() + reach], abs=0.015)
    cell = "{:+.4f} [{:+.4f}, {:+.4f}]".format(*found)
    printed = " ".join(run_cli("compare", folder / "a", folder / "b").split())
    assert (
        f"round of b (0) is worse than that of a (0): {cell}" in printed and "not comparable" not in printed
    )
    assert cell in run_cli("compare", folder / "a", folder / "b", "--latex").splitlines()[-3]


def test_only_the_same_events_and_metric_are_paired(runs, tmp_path):
    _, _, space, first, _ = runs
    write(tmp_path / "two.root", 1)
    changes = {
        "less validation": ({"data": {"split": {"validation": 0.1}}}, True),
        "another split": ({"seed": 1}, False),
        "other events with the same labels": ({"data": data(tmp_path / "two.root", "x", "z")}, False),
        "weights": ({"data": {"weight": "z"}}, False),
        "another metric": ({"search": {"metric": "roc_auc"}}, False),
    }
    for name, (change, is_paired) in changes.items():
        other = search_serially(merged(space, change | {"training": {"epochs": 1}}), tmp_path / name)
        assert can_be_paired(first._stored, other._stored) == is_paired, name
