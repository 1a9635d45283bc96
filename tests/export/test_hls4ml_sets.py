"""Deep Sets and skip connections as hls4ml projects."""

import runpy

import awkward as ak
import numpy as np
import pytest
import torch
import uproot
from helpers import ROOT, problem_of, search_serially
from hls4ml.converters import link_existing_project
from torch import nn

from tune_sr import InputError

JETS = ROOT / "search_spaces" / "data" / "jets.root"
LISTS = ["part_pt", "part_eta", "part_phi"]


@pytest.fixture(scope="module")
def jets(tmp_path_factory):
    """A file of 400 jets with up to four particles, and 200 further jets with their lists padded."""
    with uproot.open(JETS) as file:
        events = file["jets"].arrays([*LISTS, "jet_mass", "label"], entry_stop=600)
    keep = ak.local_index(events[LISTS[0]]) < np.arange(600) % 5
    branches = {name: events[name][keep] for name in LISTS} | {x: events[x] for x in ("jet_mass", "label")}
    path = tmp_path_factory.mktemp("jets") / "jets.parquet"
    ak.to_parquet(ak.Array(branches)[:400], path)
    further = {name: ak.fill_none(ak.pad_none(branches[name][400:], 4), 0) for name in LISTS}
    further |= {"jet_mass": events["jet_mass"][400:]}
    return path, {name: ak.to_numpy(values).astype("f4") for name, values in further.items()}


def space_of(path, model, branches=LISTS, **changes):
    data = {
        "inputs": {"files": str(path), "branch": branches, "length": 4},
        "targets": {"files": str(path), "branch": "label"},
    }
    training = {"epochs": 2, "batch_size": 32, "lr": 0.01}
    quantization = {"bits": 6, "target": "hls4ml"}
    return {"task": "classification", "data": data, "model": model, "training": training} | (
        {"quantization": quantization} | changes
    )


def test_a_pruned_deep_sets_with_learned_widths_is_exact_on_further_jets(jets, run_cli, tmp_path):
    path, further = jets
    quantization = {"bits": "learned", "target": "hls4ml"}
    model, pruning = {"name": "deep_sets", "width": 6}, {"sparsity": [0.7]}
    space = space_of(path, model, [*LISTS, "jet_mass"], quantization=quantization, pruning=pruning)
    results, folder = search_serially(space, tmp_path / "run"), tmp_path / "hls"
    run_cli("export", tmp_path / "run", "--round", 1, "--output", folder, "--format", "hls4ml")
    assert "DATAFLOW" not in (folder / "firmware" / "network.cpp").read_text()

    project = link_existing_project(folder)
    project.compile()
    found = project.predict(runpy.run_path(str(folder / "prepare.py"))["prepare"](further))
    with torch.no_grad():
        expected = results.model(1)([torch.tensor(values) for values in further.values()]).numpy()
    np.testing.assert_array_equal(found, expected)
    assert len(np.unique(found, axis=0)) > 10


class OwnSets(nn.Module):
    """A mask after a layer, three ways to pool, and a skip connection."""

    def __init__(self, by_count=False):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 4)
        self.third, self.last, self.by_count = nn.Linear(12, 12), nn.Linear(10, 5), by_count

    def forward(self, lists):
        is_real = (lists[:, 0] > 0)[:, :, None]
        hidden = self.first(lists.transpose(1, 2)).relu().masked_fill(~is_real, 0)
        hidden = (hidden + self.second(hidden)).relu()
        total = (hidden * is_real).sum(1)
        total = total / is_real.sum(1).clamp(min=1) if self.by_count else total / 4
        pooled = torch.cat([total, hidden.mean(1), hidden.amax(1)], 1)
        return self.last(self.third(pooled).relu()[:, 2:])


def test_a_users_masked_set_is_exact(jets, run_cli, tmp_path):
    search_serially(space_of(jets[0], {"name": OwnSets}), tmp_path / "run")
    printed = run_cli("export", tmp_path / "run", "--output", tmp_path / "hls", "--format", "hls4ml")
    assert "equals the trained model exactly" in printed


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": OwnSets, "by_count": True}, "a division"),
        ({"name": "deep_sets", "width": 80}, "too large.*network of particles"),
    ],
)
def test_a_set_that_hls4ml_cannot_build_is_refused_before_training(jets, model, message):
    with pytest.raises(InputError, match=f"quantization.target.*{message}"):
        problem_of(space_of(jets[0], model))
