"""Weights that users bring, and sparsities that tell the truth about them."""

import argparse
import json
import os
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import blobs, search_serially, write_space
from torch import nn
from torch.nn.utils import prune as torch_prune

from tune_sr import InputError
from tune_sr.export.costs import multiply_accumulates
from tune_sr.spec.settings import InitialWeights
from tune_sr.study.chain.initial_weights import initial_state


class Plain(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(36, 20), nn.BatchNorm1d(20), nn.ReLU())
        self.head = nn.Linear(20, classes)

    def forward(self, x):
        return self.head(self.body(x))


class Recurrent(nn.Module):
    def __init__(self, table=0):
        super().__init__()
        self.rnn, self.cell = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), nn.GRUCell(16, 3)
        self.table = nn.Parameter(torch.rand(table, 100))

    def forward(self, x):
        return self.cell(self.rnn(x[:, 0])[0][:, -1])


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def loaded(tmp_path, content, model=None, **settings):
    torch.save(content, tmp_path / "w.pt")
    return initial_state(InitialWeights(file=str(tmp_path / "w.pt"), **settings), model or Plain()).model


def space_from(tmp_path, weights, start=None, **sections):
    torch.save(weights, tmp_path / "w.pt")
    search = {"trials": 1, "initial_weights": {"file": str(tmp_path / "w.pt")} | (start or {})}
    return blobs(tmp_path, model=f"{__file__}:Plain", search=search, **sections)


BESIDE = {
    "best": np.float32(0.9),
    "losses": np.ones(3),
    "args": argparse.Namespace(lr=1),
    "epoch": np.int64(2),
}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w: prefixed("_orig_mod.", w),
        lambda w: prefixed("module._orig_mod.", w),
        lambda w: {name.replace("body.", "body._orig_mod."): value for name, value in w.items()},
        lambda w: {"state_dict": prefixed("model.net.", w) | {"loss.weight": torch.ones(3)}} | BESIDE,
        lambda w: {"net": w, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
        lambda w: w | {"epoch": 3},
        lambda w: prefixed("module.", w) | {"n_averaged": torch.tensor(4)},
        lambda w: {"model": w, "history": defaultdict(list, loss=[0.5])},
    ],
)
def test_prefixes_and_what_lies_beside_the_weights_do_not_matter(tmp_path, wrap):
    weights = Plain().state_dict()
    torch.testing.assert_close(loaded(tmp_path, wrap(weights)), weights, rtol=0, atol=0)


def test_safetensors_load_under_any_name_with_their_tied_weights(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    model = tied()
    safetensors.torch.save_model(model, str(tmp_path / "w.bin"))
    found = initial_state(InitialWeights(file=str(tmp_path / "w.bin")), tied()).model
    torch.testing.assert_close(found, model.state_dict())


def test_a_modules_extra_state_loads_under_a_prefix_too(tmp_path):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return {"scale": 1.0}

        def set_extra_state(self, state):
            pass

    weights = Scaled(2, 2).state_dict() | {"_extra_state": {"scale": 7.0}}
    assert loaded(tmp_path, prefixed("module.", weights), Scaled(2, 2))["_extra_state"] == {"scale": 7.0}


def test_torchs_own_masks_are_applied(tmp_path):
    model = Plain()
    torch_prune.l1_unstructured(model.head, "weight", 0.5)
    assert torch.equal(loaded(tmp_path, model.state_dict())["head.weight"], model.head.weight)


def test_a_backbone_alone_finds_its_place(tmp_path):
    body = Plain().body.state_dict()
    torch.testing.assert_close(loaded(tmp_path, body, skip="head"), prefixed("body.", body))


def test_of_two_models_in_a_file_none_is_guessed(tmp_path):
    first, second = Plain().state_dict(), Plain().state_dict()
    both = {"state_dict": prefixed("student.", first) | prefixed("ema.module.", second)}
    with pytest.raises(InputError, match=r"several models: student, ema.*prefix"):
        loaded(tmp_path, both)
    torch.testing.assert_close(loaded(tmp_path, both, prefix="ema"), second)


def test_a_mismatch_lists_keys_and_shapes(tmp_path):
    weights = Plain(5).state_dict() | {"old.weight": torch.ones(2, 7)}
    del weights["body.1.bias"]
    with pytest.raises(InputError) as error:
        loaded(tmp_path, prefixed("module.", weights))
    for part in ("body.1.bias [20]", "old.weight [2, 7]", "head.weight [5, 20] in the file and [3, 20]"):
        assert part in str(error.value)
    with pytest.raises(InputError, match="no layer is named 'haed'"):
        loaded(tmp_path, weights, skip=["haed"])


def test_no_object_in_the_file_is_unpickled(tmp_path):
    class Eager:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content, named in (({"state_dict": Plain().state_dict(), "x": Eager()}, "mkdir"), (Plain(), "Plain")):
        with pytest.raises(InputError, match="state_dict") as error:
            loaded(tmp_path, content)
        assert named in str(error.value) or "torch.nn" in str(error.value)
    assert not (tmp_path / "made").exists()


def test_no_epochs_make_the_weights_round_0_and_skip_leaves_a_new_head(tmp_path, run_cli):
    weights = Plain(5).state_dict()
    pruning = {"sparsity": [0.5], "trials": 1, "training": {"epochs": 2}}
    space = space_from(tmp_path, weights, {"skip": "head"}, training={"epochs": 0}, pruning=pruning)
    del space["search"]["trials"], space["training"]["lr"]
    results = search_serially(space, tmp_path / "run", publish=True)
    body = {name: value for name, value in results.model(0).state_dict().items() if "head" not in name}
    torch.testing.assert_close(body, {name: weights[name] for name in body}, rtol=0, atol=0)
    assert results.trials["epochs"].tolist() == [0, 2] and results.rounds["epoch"][0] == 0
    assert results.rounds["sparsity"].tolist() == [0, 0.5]
    assert "ready" in run_cli("check", write_space(tmp_path / "space.yaml", space))
    space["search"]["initial_weights"]["keep_zeros"] = True
    with pytest.raises(InputError, match="keep_zeros"):
        search_serially(space, tmp_path / "run")


def test_pruning_alone_needs_no_training_at_all(tmp_path):
    weights = Plain().state_dict()
    space = space_from(tmp_path, weights, training={"epochs": 0}, pruning={"sparsity": [0.5]})
    pruned = search_serially(space, tmp_path / "run").model(1).head.weight
    assert 0 < pruned.count_nonzero() < 60 and torch.equal(pruned, weights["head.weight"] * (pruned != 0))
    with pytest.raises(InputError, match="0 needs trained weights"):
        search_serially(blobs(tmp_path, training={"epochs": 0}), tmp_path / "other")


@pytest.mark.parametrize("way", [{}, {"gradual": 0.5}, {"structured": True}], ids=str)
def test_zeros_are_kept_through_all_rounds_if_asked_and_else_warned_of(tmp_path, run_cli, way):
    weights = Plain().state_dict()
    for name in ("body.1.weight", "head.weight"):
        weights[name][:, ::2] = 0
    exclude = {} if "structured" in way else {"exclude": "head"}
    pruning = {"sparsity": [0.8], "trials": 1} | way | exclude
    path = write_space(tmp_path / "space.yaml", space_from(tmp_path, weights, pruning=pruning))
    assert "50% of the initial weights are zeros" in run_cli("check", path)
    results = search_serially(
        space_from(tmp_path, weights, {"keep_zeros": True}, pruning=pruning), tmp_path / "r"
    )
    assert results.rounds["sparsity"][0] == 0.5 and results.rounds["sparsity"][1] >= 0.8
    for number in (0, 1):
        assert not results.model(number).body[1].weight[:, ::2].any()
    assert "structured" in way or not results.model(1).head.weight[:, ::2].any()


def test_recurrent_weights_are_pruned_and_counted(tmp_path):
    pruning = {"sparsity": [0.9], "trials": 1}
    space = blobs(tmp_path, model=f"{__file__}:Recurrent", search={"trials": 1}, pruning=pruning)
    results = search_serially(space, tmp_path / "run")
    rnn, cell = 2 * 32 * (6 + 8) + 2 * 32 * (16 + 8), 9 * (16 + 3)
    left = sum(
        int(value.count_nonzero())
        for name, value in results.model(1).state_dict().items()
        if "weight" in name
    )
    assert results.rounds["nonzero_weights"].tolist() == [rnn + cell, left] and left == round(
        0.1 * (rnn + cell)
    )
    assert results.rounds["macs_dense"][0] == 6 * rnn + cell


def test_products_with_bare_parameters_count_as_operations():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(4, 6))

        def forward(self, x):
            return x @ self.weight @ self.weight.T

    assert multiply_accumulates(Bare(), torch.ones(2, 5, 4)) == (2 * 5 * 24, 2 * 5 * 4)


def test_check_and_the_table_say_how_much_cannot_be_pruned(tmp_path, run_cli):
    model, pruning = {"name": f"{__file__}:Recurrent", "table": 100}, {"sparsity": [0.5], "trials": 1}
    space = blobs(tmp_path, model=model, search={"trials": 1}, pruning=pruning)
    results = search_serially(space, tmp_path / "run")
    assert results.rounds["unprunable_weights"].tolist() == [10_000, 10_000]
    for printed in (
        run_cli("check", write_space(tmp_path / "s.yaml", space)),
        run_cli("compare", tmp_path / "run"),
    ):
        assert "79.3% of the weights (10,000 of 12,603) cannot be pruned" in " ".join(printed.split())


def test_a_run_that_spared_its_recurrent_weights_goes_on_to_prune_them(tmp_path):
    def model_space(*sparsity):
        pruning = {"trials": 1, "sparsity": list(sparsity)}
        return blobs(tmp_path, model=f"{__file__}:with_linear_head", search={"trials": 1}, pruning=pruning)

    search_serially(model_space(0.5), tmp_path / "run")
    header = json.loads((tmp_path / "run/run.json").read_text())
    header["space"]["pruning"]["recurrent"] = False
    (tmp_path / "run/run.json").write_text(json.dumps(header | {"format_version": 2}))
    results = search_serially(model_space(0.5, 0.75), tmp_path / "run")
    assert not results.model(2)[0].rnn.weight_hh_l0.all()
    assert results.rounds["sparsity"][2] == pytest.approx(0.75, abs=0.01)


def with_linear_head():
    return nn.Sequential(Recurrent(), nn.Linear(3, 3))
