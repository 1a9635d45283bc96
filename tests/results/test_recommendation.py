"""Which round is recommended, by which metric, and what the verdict says of it."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Interrupted, blobs, problem_of, search_serially

import tune_sr
from tune_sr.results.recommendation import QualityBar
from tune_sr.spec.settings import Pruning
from tune_sr.study.search.ledger import Ledger
from tune_sr.tasks.metric import Metric

ACCURACY = Metric("value", "max")


def bar_and_chain(values, baseline, metric=ACCURACY, losses=None, bias=0.0, **pruning):
    """Each round has half the weights of the last. The baseline's loss is 1."""
    chain = [
        SimpleNamespace(
            experiment=SimpleNamespace(round=number),
            result=SimpleNamespace(
                val={"value": value, "loss": losses[number] if losses else 0},
                selection_bias=bias if number else 0.0,
                goal=SimpleNamespace(share=0.5**number),
                config=SimpleNamespace(training={}),
            ),
        )
        for number, value in enumerate(values)
    ]
    scores = None if baseline is None else SimpleNamespace(val={"value": baseline, "loss": 1})
    return QualityBar(metric, Pruning(rounds=1, **pruning), chain[0], scores), chain


@pytest.mark.parametrize(
    ("values", "baseline", "changes", "wanted"),
    [
        ([0.995, 0.9945, 0.99, 0.985], 0.985, {}, 1),
        ([0.995, 0.9945, 0.99, 0.985], 0.985, {"kept_gain": 0}, 3),
        ([0.995, 0.9945, 0.99, 0.985], None, {}, 3),
        ([0.995, 0.9945, 0.99, 0.985], math.nan, {}, 3),
        ([0.9, 0.89, 0.87], 0.1, {}, 1),
        ([0.9, 0.89, 0.87], 0.1, {"bias": 0.015}, 2),
        ([0.995, 0.9945, 0.99, 0.985], 0.985, {"bias": 0.005}, 2),
        ([0.995, 0.9945, 0.99, 0.985], 0.985, {"bias": 0.5}, 2),
        ([0.6, 0.7, 0.6], 0.6, {}, 0),
        ([0.6, 0.7, 0.6], 0.6, {"kept_gain": 0}, 2),
        ([-100, -99.95, -99.5], -99, {"metric": Metric("value", "min")}, 1),
        ([1.01, 0.9895, 1.015], 0.98, {"metric": Metric("value", "min", ideal=1)}, 1),
        (
            [1, 1, 1],
            0.5,
            {"metric": Metric("value", "max", has_blind_spot=True), "losses": [0, 0.15, 0.3]},
            1,
        ),
    ],
)
def test_the_sparsest_round_that_keeps_the_gain_is_chosen(values, baseline, changes, wanted):
    bar, chain = bar_and_chain(values, baseline, **changes)
    assert bar.sparsest(chain) is chain[wanted]


@pytest.mark.parametrize(
    ("values", "first_to_fit", "kept_gain", "wanted"),
    [
        ([0.9, 0.6, 0.7], 1, 0.9, 2),
        ([0.9, 0.9, 0.5], 2, 0.9, None),
        ([0.9, 0.9, 0.5], 2, 0, 2),
        ([0.5, 0.51, 0.5], 0, 0.9, 0),
        ([0.5, 0.5, 0.4], 1, 0.9, 1),
    ],
)
def test_a_budget_never_buys_a_network_that_has_lost_all_gain(values, first_to_fit, kept_gain, wanted):
    bar, chain = bar_and_chain(values, 0.5, kept_gain=kept_gain)
    best = bar.best(chain, lambda winner: winner.experiment.round >= first_to_fit)
    assert (best and best.experiment.round) == wanted


@pytest.mark.parametrize(("bias", "wanted"), [(0.005, 0), (0.015, 1), (0.5, 1)])
def test_within_a_budget_the_dense_round_must_lead_by_more_than_its_luck(bias, wanted):
    bar, chain = bar_and_chain([0.9, 0.89, 0.88], 0.5, bias=bias)
    assert bar.best(chain, lambda winner: True) is chain[wanted]


def classes_of(counts, weights=None, **sections):
    """Every class but the first is wider than it, along axes of its own."""
    generator = np.random.default_rng(0)
    labels = generator.permutation(np.repeat(range(len(counts)), counts))
    widths = np.where((np.arange(8) % (len(counts) - 1) + 1 == labels[:, None]), 5, 1)
    data = {"inputs": (widths * generator.normal(size=widths.shape)).astype(np.float32), "targets": labels}
    data |= {"weight": np.array(weights)[labels]} if weights else {}
    model = {"widths": [32], "transform": "linear"}
    training = {"epochs": 8, "batch_size": 128, "lr": 0.03}
    return {"task": "classification", "data": data, "model": model, "training": training} | sections


@pytest.mark.parametrize(
    ("counts", "weights", "wanted"),
    [
        ([330, 270], None, "accuracy"),
        ([250, 200, 150], None, "accuracy"),
        ([120, 480], None, "roc_auc"),
        ([360, 120, 120], None, "roc_auc"),
        ([290, 290, 20], None, "roc_auc"),
        ([300, 300], [1, 1e-3], "roc_auc"),
        ([540, 60], [1, 9.0], "roc_auc"),
        ([599, 1], None, "accuracy"),  # no signal event is left to validate on
    ],
)
def test_imbalanced_classes_are_judged_by_their_ranking(counts, weights, wanted):
    assert problem_of(classes_of(counts, weights)).scorer.search_metric.name == wanted


@pytest.mark.parametrize("counts", [[3880, 120], [3700, 200, 100]], ids=str)
def test_auto_ends_on_a_network_that_still_finds_the_rare_classes(tmp_path, counts):
    space = classes_of(counts, pruning={"sparsity": "auto"})
    results, (inputs, labels) = search_serially(space, tmp_path / "run"), space["data"].values()
    assert results.rounds.query("recommended")["sparsity"].item() > 0.7
    for label in range(1, len(counts)):
        events = torch.from_numpy(inputs[labels == label])
        dense, chosen = ((results.model(one)(events).argmax(1) == label).float().mean() for one in (0, None))
        assert chosen > 2 / 3 * dense > 0.36


def test_a_signal_too_rare_to_rank_is_refused_or_left_without_a_test_value(tmp_path, run_cli):
    with pytest.raises(tune_sr.InputError, match="needs validation events of two classes"):
        problem_of(classes_of([299, 1], search={"metric": "roc_auc"}))
    search_serially(classes_of([298, 2]), tmp_path / "run")
    run_cli("report", tmp_path / "run")
    assert "It is undefined on the test events" in (tmp_path / "run/report.html").read_text()


def test_a_run_that_began_with_accuracy_keeps_it(tmp_path):
    space = classes_of([270, 30], pruning={"sparsity": [0.5]})
    with pytest.raises(Interrupted):
        search_serially(space, tmp_path / "run", stop_after=3)
    header = json.loads((tmp_path / "run/run.json").read_text())
    del header["facts"]["fitted"]["imbalanced"]
    (tmp_path / "run/run.json").write_text(json.dumps(header))
    assert search_serially(space, tmp_path / "run").rounds["baseline_val_accuracy"].notna().sum() == 2


def test_a_target_in_small_units_is_not_pruned_away(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(600, 2)).astype(np.float32)
    targets = {"energy": 1e4 * inputs[:, 0], "angle": 1e-3 * inputs[:, 1]}
    model = torch.nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[0.95, 1e-6], [1e-5, 0.9]])
    space = {
        "task": "regression",
        "data": {"inputs": inputs, "targets": targets, "target_scaling": "standard"},
        "model": model,
        "training": {"epochs": 0},
        "pruning": {"sparsity": [0.5, 0.75]},
    }
    rounds = search_serially(space, tmp_path / "run").rounds
    assert rounds["val_mae"][2] < 1.001 * rounds["val_mae"][0]
    assert rounds["test_mae_angle"][2] > 2 * rounds["test_mae_angle"][0]
    assert rounds["recommended"].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("pruning", "rounds"),
    [
        ({"sparsity": [0.5]}, 2),
        ({"sparsity": "auto"}, 1),
        ({"sparsity": [0.5], "stop_outside_tolerance": True}, 1),
    ],
)
def test_the_verdict_opens_with_a_dense_round_that_has_learnt_nothing(tmp_path, run_cli, pruning, rounds):
    space = classes_of(
        [280, 20], pruning=pruning, training={"epochs": 1, "lr": 1e-9}, search={"metric": "loss"}
    )
    results = search_serially(space, tmp_path / "run")
    assert results.rounds["recommended"].tolist() == [True, False][:rounds]
    opening = "The dense network is no better than the baseline"
    assert f"\n\n{opening}" in run_cli("compare", tmp_path / "run")
    if rounds > 1:
        run_cli("report", tmp_path / "run")
        assert f'"verdict"><b>{opening}' in (tmp_path / "run/report.html").read_text()


def test_a_budget_that_only_a_useless_network_meets_recommends_none(tmp_path, run_cli):
    search = {"budget": {"nonzero_weights": 5}, "metric": "loss"}
    pruning = {"sparsity": [0.5, 0.99], "training": {"epochs": 0}}
    results = search_serially(classes_of([500, 100], search=search, pruning=pruning), tmp_path / "run")
    with pytest.raises(tune_sr.InputError, match=r"within the budget is better than .* over it is round 1"):
        results.model()
    assert "No round within the budget is better" in run_cli("compare", tmp_path / "run")


def test_epochs_count_as_trained_and_controls_get_as_many(tmp_path, monkeypatch):
    def epochs_so_far(ledger):
        return sum(len(record.epochs) for record in ledger.records.values())

    monkeypatch.setattr(Ledger, "_clock", epochs_so_far)  # an epoch takes one second
    space = blobs(
        tmp_path,
        training={"epochs": 14},
        search={"time_budget": 4},
        pruning={"sparsity": [0.5], "training": {"epochs": 2}},
        controls=["one_shot", "dense_longer"],
    )
    results = search_serially(space, tmp_path / "run")
    assert results.trials["epochs"].tolist() == [4, 2]
    assert results.rounds["cumulative_epochs"].tolist() == [4, 6]
    controls = results.controls.set_index("control")
    assert controls["training.epochs"].to_dict() == {"dense_longer": 6, "one_shot": 2}
    assert controls["cumulative_epochs"].to_dict() == {"dense_longer": 4, "one_shot": 6}
    assert "Some controls have trained for fewer epochs" in results._repr_html_()


def test_the_verdict_opens_with_a_gain_that_is_only_chance(tmp_path, run_cli):
    generator = np.random.default_rng(0)
    data = {"inputs": generator.normal(size=(600, 8)).astype(np.float32), "targets": np.arange(600) % 2}
    space = {"task": "classification", "data": data, "training": {"epochs": 6, "lr": 0.03}}
    dense = search_serially(space | {"search": {"trials": 2}}, tmp_path / "run").rounds.iloc[0]
    assert dense["val_accuracy"] > dense["baseline_val_accuracy"]
    opening = "The dense network does not beat the baseline"
    assert f"\n\n{opening}" in run_cli("compare", tmp_path / "run")


@pytest.mark.parametrize(("kept_gain", "wanted"), [(0.9, [True, False]), (0, [False, True])])
def test_a_handful_of_signal_events_cannot_vouch_for_a_pruned_round(tmp_path, run_cli, kept_gain, wanted):
    pruning = {"sparsity": [0.1], "tolerance": 1, "kept_gain": kept_gain}
    rounds = search_serially(classes_of([960, 40], pruning=pruning), tmp_path / "run").rounds
    assert rounds["recommended"].tolist() == wanted
    assert ("data.split.validation" in run_cli("compare", tmp_path / "run")) == wanted[0]
