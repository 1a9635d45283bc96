from typing import get_args

import numpy as np
import pytest
import torch
from helpers import ROOT, SINGLES, blobs, misplaced_energy, problem_of, search_serially, showers, splits_of

from tune_sr import InputError, SearchError
from tune_sr.compression.weights import matrices, nonzero, prunable
from tune_sr.models.shares.hit_cells import HitCellLoss
from tune_sr.spec.settings import Control
from tune_sr.study.controls import CONTROLS
from tune_sr.study.space import load_space

STILL = {"lr": 1e-30}  # a round that does not train shows the weights that it started from


def test_every_round_reproduces_its_numbers(shower_run):
    space, _, results = shower_run
    parts, total = splits_of(space), results.rounds["nonzero_weights"][0]
    for row in results.rounds.itertuples():
        model = results.model(row.round)
        assert not model.training
        assert misplaced_energy(model, parts.validation) == pytest.approx(row.val_misplaced_energy, rel=1e-5)
        assert misplaced_energy(model, parts.test) == pytest.approx(row.test_misplaced_energy, rel=1e-5)
        assert (
            nonzero(matrices(model).values())
            == row.nonzero_weights
            == total - round([0, 0.5, 0.97][row.round] * total)
        )


def test_later_rounds_keep_the_model_and_try_the_last_winner_first(blob_run):
    results = blob_run[2]
    trials = results.trials.set_index(["round", "trial"])
    for before in results.rounds.to_dict("records")[:-1]:
        assert trials.loc[(before["round"] + 1, 0), "training.lr"] == before["training.lr"]
    assert set(trials.loc[1:, "model.dropout"]) == {results.rounds["model.dropout"][0]}
    assert trials["training.lr"].nunique() == 8


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize("gradual", [0, 0.7])
def test_zeros_stay_zero_and_excluded_layers_stay_whole(tmp_path, optimizer, gradual):
    pruning = {"sparsity": [0.5, 0.9], "exclude": "net.6", "gradual": gradual}
    training = {"optimizer": optimizer, "weight_decay": 0.01, "epochs": 3}
    results = search_serially(blobs(tmp_path, training=training, pruning=pruning), tmp_path / "run")
    first, second = (prunable(results.model(number)) for number in (1, 2))
    assert second["net.6.weight"].all()
    assert not any(second[name][weight == 0].any() for name, weight in first.items())
    assert results.rounds["sparsity"].tolist() == pytest.approx([0, 0.5, 0.9])
    assert results.rounds["nonzero_weights"].tolist() == [12800 + 192, 6400 + 192, 1280 + 192]
    last = results.epochs.query("round == 2")
    assert last["eligible"].tolist() == [not gradual, not gradual, True]
    assert not gradual or results.rounds["epoch"][2] == 3


@pytest.mark.parametrize("structured", [False, True])
@pytest.mark.parametrize(
    ("carryover", "epoch"), [("lr_rewind", None), ("fine_tune", None), ("weight_rewind", 2)]
)
def test_each_carryover_starts_from_the_right_weights(tmp_path, carryover, epoch, structured):
    pruning = {
        "sparsity": [0.3, 0.6],
        "carryover": carryover,
        "rewind_epoch": 2,
        "training": STILL,
        "structured": structured,
    }
    space = blobs(
        tmp_path,
        training={"epochs": 4},
        search={"metric": "loss"},
        pruning=pruning,
        checkpoints={"every_epoch": True},
    )
    results = search_serially(space, tmp_path / "run")
    assert results.rounds["epoch"][0] == 4
    (path,) = (tmp_path / "run/experiments/round_0").rglob(f"*.epoch_{epoch or 4}.*.pt")
    source = torch.load(path, weights_only=True)["model"]
    for name, weight in results.model(2).state_dict().items():
        assert torch.isin(weight[weight != 0], source[name]).all()
    rates = results.epochs.query("round == 1")["lr"] / 1e-30
    assert (
        np.allclose(rates, 0.1)
        if carryover == "fine_tune"
        else rates.is_monotonic_decreasing and rates.iloc[0] > 0.7
    )


def test_rewinding_to_the_start_gives_the_initial_weights(tmp_path):
    pruning = {"sparsity": [0.5], "carryover": "weight_rewind", "rewind_epoch": 0, "training": STILL}
    ticket = search_serially(blobs(tmp_path, pruning=pruning), tmp_path / "a").model(1).state_dict()
    initial = search_serially(blobs(tmp_path, training=STILL), tmp_path / "b").model(0).state_dict()
    for name, weight in ticket.items():
        assert torch.equal(weight, initial[name] * (weight != 0))


def test_pruning_can_stop_outside_the_tolerance(tmp_path):
    pruning = {"sparsity": [0.1, 0.999, 0.9995], "stop_outside_tolerance": True}
    results = search_serially(blobs(tmp_path, pruning=pruning), tmp_path / "run")
    assert results.rounds["recommended"].tolist() == [False, True, False]
    assert nonzero(matrices(results.model()).values()) == results.rounds["nonzero_weights"][1]


def test_controls_answer_their_round(blob_run):
    results = blob_run[2]
    answered, controls = results.rounds.iloc[2], results.controls.query("replicate == 0").set_index("control")
    for kind in ("one_shot", "random_mask", "reinit"):
        assert controls.loc[kind, "nonzero_weights"] == answered["nonzero_weights"]
    assert controls.loc["narrow", "nonzero_weights"] == pytest.approx(answered["nonzero_weights"], rel=0.3)
    assert controls.loc["narrow", "parameters"] < 100
    assert controls.loc["dense_longer", ["sparsity", "training.epochs"]].tolist() == [0, 6]
    assert set(results.extra_trials.groupby(["replicate", "control"]).size()) == {2}
    stored = {
        one.experiment.control: one.result
        for one in results._stored.winners
        if (one.experiment.replicate, one.experiment.round) == (0, 2)
    }
    masks = {
        kind: torch.load(blob_run[1] / result.checkpoint.file, weights_only=True)["masks"]
        for kind, result in stored.items()
    }
    torch.testing.assert_close(masks["reinit"], masks[None])
    assert stored["random_mask"].layers == stored[None].layers
    assert not torch.equal(masks["random_mask"]["net.0.weight"], masks[None]["net.0.weight"])


def test_replicates_differ_by_seed_and_give_a_spread(blob_run):
    results = blob_run[2]
    assert results.replicates[["replicate", "round"]].to_numpy().tolist() == [
        [r, n] for r in (0, 1) for n in (0, 1, 2)
    ]
    assert results.replicates["val_loss"].nunique() == 6
    last = results.replicates.query("round == 2")["test_accuracy"]
    assert results.rounds.loc[2, ["test_accuracy_mean", "test_accuracy_std"]].tolist() == pytest.approx(
        [last.mean(), last.std()]
    )


def test_intervals_agree_with_an_independent_bootstrap(shower_run):
    space, _, results = shower_run
    inputs, truth = splits_of(space).test.take(np.arange(6))
    errors = [(results.model(n)(inputs) - truth).abs().sum((1, 2, 3)).detach().numpy() for n in (0, 2)]
    draws = np.random.default_rng(1).integers(6, size=(20_000, 6))
    dense, sparse = (
        error[draws].sum(1) / (2 * truth.sum((1, 2, 3)).numpy()[draws].sum(1)) for error in errors
    )
    for name, values in (("test_misplaced_energy", sparse), ("test_misplaced_energy_diff", sparse - dense)):
        found = results.rounds.loc[2, [f"{name}_low", f"{name}_high"]].tolist()
        assert found == pytest.approx(np.quantile(values, [0.025, 0.975]), abs=0.4 * float(values.std()))


@pytest.mark.parametrize("name", ["shares", "cnn"])
def test_structured_rounds_train_smaller_networks_with_controls(tmp_path, name):
    pruning = {"sparsity": [0.4], "structured": True, "trials": 1}
    space = showers(
        model={"name": name, "depth": 1},
        search={"trials": 1},
        training={"epochs": 1},
        pruning=pruning,
        controls=["random_mask", "reinit"],
    )
    results = search_serially(space, tmp_path, publish=True)
    dense, small = results.rounds.to_dict("records")
    assert 0.4 <= small["sparsity"] < 0.6
    for column in ("parameters", "macs_dense", "export_bytes"):
        assert small[column] < dense[column]
    assert results.controls["parameters"].tolist() == [small["parameters"]] * 2
    assert misplaced_energy(results.model(1), splits_of(space).test) == pytest.approx(
        small["test_misplaced_energy"], rel=1e-5
    )


def test_a_search_without_test_events(tmp_path, run_cli):
    rounds = search_serially(
        showers(data={"split": {"test": 0}}, pruning={"rounds": 1, "trials": 1}), tmp_path
    ).rounds
    assert rounds.filter(like="test_").isna().all(axis=None)
    assert "validation misplaced energy" in " ".join(run_cli("compare", tmp_path).split())


def test_a_physics_error_can_be_the_metric(tmp_path):
    results = search_serially(showers(search={"metric": "width_error"}), tmp_path)
    assert results.rounds["val_width_error"][0] == results.epochs["val_width_error"].min()
    assert results.rounds["test_width_error_low"][0] < results.rounds["test_width_error"][0]


def test_divergence_is_recorded_and_ends_a_search_only_if_it_is_everywhere(tmp_path):
    training = {"optimizer": "sgd", "lr": {"grid": [1e30, 0.01]}}
    trials = search_serially(blobs(tmp_path, training=training), tmp_path / "a").trials
    assert trials["status"].tolist() == ["diverged", "complete"]
    assert "loss became" in trials["reason"][0]
    with pytest.raises(SearchError, match=r"trial 0 \(diverged\): the training loss became"):
        search_serially(blobs(tmp_path, training=training | {"lr": 1e30}), tmp_path / "b")
    assert "diverged" in (tmp_path / "b/trials.csv").read_text()


def test_an_unknown_layer_to_exclude_is_refused_early(tmp_path):
    with pytest.raises(InputError, match=r"no layer is named 'net\.7'.*net\.6"):
        problem_of(blobs(tmp_path, pruning={"rounds": 1, "exclude": ["net.7"]}))


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_particles_are_classified_on_layers_of_different_sizes(tmp_path, name):
    data = {"inputs": str(SINGLES), "targets": str(SINGLES), "split": {"validation": 0.2, "test": 0.5}}
    results = search_serially(
        blobs(tmp_path, data=data, model={"name": name}, training={"lr": 0.002}), tmp_path / "run"
    )
    assert results._stored.summary.classes == [22, 111, 211]
    assert results.rounds["test_accuracy"][0] > 0.6
    assert results.rounds["test_roc_auc"][0] > 0.8


def test_the_shipped_spaces_are_valid(tmp_path):
    (tmp_path / "x").touch()
    elsewhere = [
        f"data.{key}.files={tmp_path / 'x'}" for key in ("inputs", "targets", "test.inputs", "test.targets")
    ]
    for path in (ROOT / "search_spaces").glob("*.yaml"):
        changes = elsewhere if "fashion" in path.read_text() else []
        if "initial_weights" in path.read_text():
            changes = [*changes, f"search.initial_weights.file={tmp_path / 'x'}"]
        assert load_space(path, changes).settings.rounds or path.stem == "distillation_teacher"


def test_batches_are_prepared_once_for_all_rounds(tmp_path, monkeypatch):
    prepared, prepare = [], HitCellLoss._all_events
    monkeypatch.setattr(
        HitCellLoss, "_all_events", lambda self, split: prepared.append(len(split)) or prepare(self, split)
    )
    search_serially(showers(pruning={"rounds": 2, "trials": 1}), tmp_path / "run")
    assert (
        prepared.count(28) == 1 and len(prepared) <= 5
    )  # each winner is also verified on the 6 validation events


def test_every_control_that_a_space_may_name_has_a_plan():
    assert list(CONTROLS) == list(get_args(Control))
