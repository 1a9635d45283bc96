"""`data.extras`: what a step and a metric see beside the inputs."""

import awkward as ak
import numpy as np
import pytest
import torch
import uproot
from helpers import ROOT, search_serially, showers, splits_of

from tune_sr import InputError

STEPS = ROOT / "tests" / "data" / "own" / "steps.py"


def write(path, seed, without=(), events=200):
    generator = np.random.default_rng(seed)
    a, b = generator.normal(size=(2, events)).astype(np.float32)
    branches = {"a": a, "b": b, "mass": 100 * a, "label": (a + b > 0).astype(np.int32)}
    branches |= {"run": np.full(events, 2**40 + 1), "tracks": ak.Array([[x] * (1 + (x > 0)) for x in a])}
    branches = {name: values for name, values in branches.items() if name not in without}
    with uproot.recreate(path) as file:
        file.mktree("tree", {name: ak.type(ak.Array(values)).content for name, values in branches.items()})
        file["tree"].extend(branches)
    return str(path)


def table(file, **data):
    inputs = {"files": file, "branch": ["a", "*"], "exclude": ["label", "run", "n*"], "length": {"tracks": 3}}
    data = {"inputs": inputs, "targets": {"files": file, "branch": "label"}, "cut": "b > -1"} | data
    training = {"epochs": 2, "lr": 0.01, "step": f"{STEPS}:with_mass"}
    return {"task": "classification", "data": data, "model": {"widths": [4]}, "training": training}


@pytest.mark.parametrize("in_samples", [False, True])
def test_extras_follow_their_events_keep_their_types_and_reach_no_wildcard(tmp_path, in_samples):
    file = write(tmp_path / "one.root", 0)
    space = table(file, extras=["mass", "run", "tracks", "a * 2"])
    if in_samples:
        del space["data"]["targets"], space["data"]["inputs"]["files"]
        space["data"]["samples"] = {"one": file, "two": write(tmp_path / "two.root", 1)}
    train = splits_of(space).train
    assert train.events.layouts[0].names == ("a", "b")
    positions = np.arange(len(train))[::-1]
    a, extras = train.take(positions)[0][:, 0].flatten(), train.extras(positions)
    tracks = torch.stack([a, a * (a > 0), 0 * a], 1)
    wanted = {"mass": 100 * a, "run": torch.full(a.shape, 2**40 + 1), "tracks": tracks, "a * 2": 2 * a}
    torch.testing.assert_close(extras, wanted, rtol=0, atol=0)


def test_a_step_and_a_metric_get_them_and_new_files_need_them_only_for_the_metric(tmp_path, run_cli):
    space = table(write(tmp_path / "one.root", 0), extras=["mass", "tracks"])
    metric = {"metric": f"{STEPS}:heavy_logit", "mode": "max"}
    results, splits = search_serially(space | {"search": metric}, tmp_path / "run"), splits_of(space)
    inputs = {name: split.take(np.arange(len(split)))[0] for name, split in splits._asdict().items()}
    assert results.epochs.train_mass[0] == pytest.approx(100 * float(inputs["train"][:, 0].mean()), rel=1e-4)
    with torch.no_grad():
        heavy = results.model(0)(inputs["test"])[inputs["test"][:, 0].flatten() > 0, 1]
    (row,) = results.rounds.itertuples()
    assert row.test_heavy_logit == pytest.approx(float(heavy.mean()), rel=1e-5)

    whole, bare = write(tmp_path / "new.root", 2), write(tmp_path / "bare.root", 2, ("mass", "tracks"))
    assert "heavy_logit" in run_cli("evaluate", tmp_path / "run", "--input", whole)
    assert "data.extras" in run_cli("evaluate", tmp_path / "run", "--input", bare, status=2)
    search_serially(space, tmp_path / "plain")
    assert "accuracy" in run_cli("evaluate", tmp_path / "plain", "--input", bare)


class Jittered(torch.utils.data.Dataset):
    def __init__(self, start, jitter=0.0):
        self.start, self.jitter = start, jitter

    def __len__(self):
        return 40

    def __getitem__(self, index):
        a = self.start + index / 40 + self.jitter * float(torch.randn(()))
        return {"img": torch.tensor([a, 1.0]), "target": index % 2, "mass": 100 * torch.tensor(a)}


def test_a_datasets_extras_are_those_of_the_item_that_was_augmented(tmp_path):
    data = {"dataset": Jittered(0, 0.1), "validation": {"dataset": Jittered(2)}, "split": {"test": 0}}
    space = table("") | {"data": data | {"extras": "mass"}}
    assert set(search_serially(space, tmp_path / "run").trials.status) == {"complete"}


def number_of_the_event(output, target, extras):
    assert len(output) == 1
    return extras["event * 2"]


def test_a_metric_of_super_resolution_gets_each_events_own(tmp_path):
    fine = np.random.default_rng(0).random((40, 4, 4), dtype=np.float32)
    np.savez(tmp_path / "fine.npz", showers=fine, event=np.arange(40))
    data = {"inputs": {"coarsen": [2, 2]}, "targets": str(tmp_path / "fine.npz"), "extras": "event * 2"}
    space = showers(data=data, search={"metric": number_of_the_event, "mode": "min", "trials": 1})
    results = search_serially(space, tmp_path / "run")
    assert results.rounds.test_number_of_the_event[0] == pytest.approx(2 * results.split["test"].mean())


@pytest.mark.parametrize(
    ("extras", "words"),
    [
        ("mas", "data.extras: there is no branch 'mas'.*mass"),
        ("b", "b is among the inputs"),
        (["a", "a"], "once"),
    ],
)
def test_wrong_extras_are_refused(tmp_path, extras, words):
    space = table(write(tmp_path / "one.root", 0), extras=extras)
    space["data"]["inputs"] = {"files": str(tmp_path / "one.root"), "branch": ["a", "b"]}
    with pytest.raises(InputError, match=words):
        splits_of(space)
