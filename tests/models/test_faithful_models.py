"""A run trains, counts and hands out a user's model as its author meant, or refuses it."""

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    Interrupted,
    assert_same_run,
    blobs,
    command,
    merged,
    problem_of,
    search_serially,
    write_space,
)
from torch.nn.functional import cross_entropy

import tune_sr
from tune_sr import InputError
from tune_sr.compression.parts import deployed_parameters
from tune_sr.data.loading.batches import Loader
from tune_sr.export.check import export
from tune_sr.export.costs import multiply_accumulates
from tune_sr.export.trained import load_trained
from tune_sr.models.losses import EventLoss
from tune_sr.spec.training import Training
from tune_sr.study.checks.preflight import preflight
from tune_sr.training.checkpoint import read_checkpoint

SOURCE = ROOT / "tests/data/own/awkward_models.py"
ONE_ROUND = {"sparsity": [0.5], "trials": 1}
STUDENT_WEIGHTS, STUDENT_BIASES = 36 * 16 + 16 * 3, 16 + 3


def space_of(folder, name, arguments=None, **changes):
    base = blobs(folder, model={"name": f"{SOURCE}:{name}", **(arguments or {})}, search={"trials": 1})
    return merged(base, changes)


def check(space):
    problem = problem_of(space)
    return preflight(problem, problem.open_splits())


def validation_loss(folder, results, model):
    events, entries = np.load(folder / "blobs.npz"), results.split["validation"]
    labels = torch.from_numpy(np.searchsorted([-5, 22, 211], events["labels"][entries]))
    with torch.no_grad():
        return float(cross_entropy(model(torch.from_numpy(events["images"][entries])), labels))


def exported(results, kind, number=0):
    return export(load_trained(results._stored, results._stored.winner(number)), kind).written


def trained_offset(results, number):
    winner = results._stored.winner(number)
    return float(
        read_checkpoint(winner.experiment.run, winner.result.checkpoint).model.loss["state"]["offset"]
    )


def resumed(space, out, stop_after):
    with pytest.raises(Interrupted):
        search_serially(space, out, stop_after=stop_after)
    return search_serially(space, out)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "carryover"), [("Loose", "lr_rewind"), ("Changing", "weight_rewind")])
def test_state_outside_the_state_dict_reaches_every_round_control_and_export(tmp_path, name, carryover):
    pruning, controls = ONE_ROUND | {"carryover": carryover}, ["reinit", "random_mask"]
    results = search_serially(space_of(tmp_path, name, pruning=pruning, controls=controls), tmp_path / "run")
    for row in results.rounds.itertuples():
        assert validation_loss(tmp_path, results, results.model(row.round)) == pytest.approx(
            row.val_loss, 1e-5
        )
    for row in results.controls.itertuples():
        model = results.model(1, control=row.control)
        assert validation_loss(tmp_path, results, model) == pytest.approx(row.val_loss, 1e-5)
    images = np.load(tmp_path / "blobs.npz")["images"][:5]
    wanted = results.model(1)(torch.from_numpy(images)).softmax(1).detach()
    np.testing.assert_allclose(exported(results, ".onnx", 1).runtime([images])[0], wanted, atol=1e-5)
    if name == "Loose":
        assert torch.equal(results.model(0).projection, results.model(1).projection)
        with pytest.raises(InputError, match="a state dict cannot hold this model"):
            exported(results, ".pt")


def test_a_resumed_trial_goes_on_with_the_models_counters_and_the_losss_parameters(tmp_path):
    training = {"loss": f"{SOURCE}:Tempered", "epochs": 3}
    space = space_of(tmp_path, "Changing", training=training, pruning=ONE_ROUND)
    assert_same_run(resumed(space, tmp_path / "a", 2), search_serially(space, tmp_path / "b"))


def test_a_winner_that_no_checkpoint_can_hold_is_refused(tmp_path):
    space = space_of(tmp_path, "Global", search={"trials": 2, "metric": "loss"}, training={"lr": 1e-9})
    with pytest.raises(InputError, match="when it is loaded from its checkpoint, but had"):
        search_serially(merged(space, {"training": {"lr": {"grid": [1e-9, 2e-9]}}}), tmp_path / "run")


def test_a_random_loss_does_not_fail_a_right_winner(tmp_path):
    space = space_of(tmp_path, "Base", training={"loss": f"{SOURCE}:noisy_loss"})
    assert len(search_serially(space, tmp_path / "run").rounds) == 1


def test_initial_weights_that_lack_the_models_random_values_are_refused(tmp_path):
    space = space_of(tmp_path, "Loose")
    torch.save(problem_of(space).models.build(space["model"]).state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match="random values that are not in its state dict"):
        check(merged(space, {"search": {"initial_weights": str(tmp_path / "w.pt")}}))


@pytest.mark.parametrize(
    "how", ["dropout", "numpy", "now and then", "own generator", "behind a zero", "counter"]
)
def test_a_model_that_is_random_in_eval_mode_is_refused(tmp_path, how):
    with pytest.raises(InputError, match="two calls with the same events"):
        check(space_of(tmp_path, "Unsteady", {"how": {"grid": ["unused draw", how]}}, search={"trials": 2}))


@pytest.mark.parametrize("how", ["batch statistics", "batch maximum", "place in the batch"])
def test_a_model_that_mixes_the_events_of_a_batch_is_refused(tmp_path, how):
    with pytest.raises(InputError, match="other events in its batch"):
        check(space_of(tmp_path, "Unsteady", {"how": how}))


def test_a_draw_that_eval_mode_does_not_use_is_accepted(tmp_path):
    assert len(search_serially(space_of(tmp_path, "Unsteady", {"how": "unused draw"}), tmp_path / "r").rounds)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "torch.optim:RMSprop"])
def test_a_losss_parameter_is_trained_validated_with_and_carried_on(tmp_path, optimizer):
    training = {"loss": f"{SOURCE}:Tempered", "optimizer": optimizer, "lr": 0.02}
    space = blobs(tmp_path, training=training, search={"trials": 1, "metric": "loss"}, pruning=ONE_ROUND)
    results, offsets = search_serially(space, tmp_path / "run"), [0.0]
    for row in results.rounds.itertuples():
        offsets.append(trained_offset(results, row.round))
        wanted = validation_loss(tmp_path, results, results.model(row.round)) + (offsets[-1] - 3) ** 2
        assert row.val_loss == pytest.approx(wanted, 1e-4)
    assert 0.1 < offsets[1] < offsets[2] - 0.1


def test_a_loss_whose_parameters_no_optimiser_can_reach_is_refused(tmp_path):
    with pytest.raises(InputError, match="parameters that would not be trained"):
        check(blobs(tmp_path, training={"loss": f"{SOURCE}:stray_loss"}))


def test_a_users_loss_gives_each_event_its_own_value_where_it_has_one():
    logits, labels = torch.arange(12.0).view(4, 3).sin(), torch.tensor([0, 1, 2, 0])
    each = cross_entropy(logits, labels, reduction="none").numpy()
    for loss in (torch.nn.CrossEntropyLoss(), lambda *pair: cross_entropy(*pair)):
        np.testing.assert_allclose(EventLoss(loss).per_event(logits, labels, None), each, rtol=1e-5)
    summed = EventLoss(torch.nn.CrossEntropyLoss(reduction="sum")).per_event(logits, labels, None)
    np.testing.assert_allclose(summed, each.sum(), rtol=1e-5)


def test_a_metric_that_ignores_the_events_weights_is_refused(tmp_path):
    space = blobs(tmp_path, search={"metric": f"{SOURCE}:share_right", "mode": "max"})
    np.savez(tmp_path / "blobs.npz", **dict(np.load(tmp_path / "blobs.npz")), w=np.linspace(1, 2, 120))
    sides = {"inputs": "images", "targets": "labels"}
    space["data"] = {side: {"files": str(tmp_path / "blobs.npz"), "branch": sides[side]} for side in sides}
    with pytest.raises(InputError, match="which your metric does not count"):
        check(merged(space, {"data": {"weight": "w"}}))


@pytest.mark.parametrize(
    ("arguments", "pruning"),
    [
        ({}, {"criterion": "taylor", "regrow": 0.3}),
        ({"evaluates": False}, {"structured": True}),
        ({"gradient": True}, {"carryover": "weight_rewind"}),
    ],
)
def test_frozen_parts_stay_as_they_were_loaded(tmp_path, arguments, pruning):
    space = space_of(
        tmp_path, "Frozen", arguments, training={"weight_decay": 0.1}, pruning=ONE_ROUND | pruning
    ) | {"controls": ["reinit"]}
    model = problem_of(space).models.build(space["model"], 5)
    model.trunk[2].running_mean.fill_(0.3)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    space["search"]["initial_weights"] = str(tmp_path / "w.pt")
    results = search_serially(space, tmp_path / "run")
    fixed = dict(model.trunk.named_buffers()) if arguments.get("gradient") else model.trunk.state_dict()
    for trained in (results.model(0), results.model(1), results.model(1, control="reinit")):
        torch.testing.assert_close({key: trained.trunk.state_dict()[key] for key in fixed}, dict(fixed))
        assert trained.top[1].running_mean.any()
    assert results.rounds["sparsity"][1] >= 0.5


@pytest.mark.parametrize("evaluates", [True, False])
def test_dropout_in_a_frozen_part_is_off_only_if_its_author_put_it_in_eval_mode(tmp_path, evaluates):
    space = space_of(tmp_path, "Frozen", {"evaluates": evaluates})
    problem = problem_of(space)
    model = problem.scorer.trainee(problem.models.build(space["model"]), Training(), Loader()).train().model
    assert (model.trunk[4].training, model.trunk[2].training, model.top[1].training) == (
        not evaluates,
        False,
        True,
    )


def test_a_normalisation_with_a_fixed_scale_still_measures_its_statistics(tmp_path):
    results = search_serially(space_of(tmp_path, "FixedScale", pruning=ONE_ROUND), tmp_path / "run")
    steps = [int(results.model(number).norm.num_batches_tracked) for number in (0, 1)]
    assert steps == (6 * results.rounds["epoch"].cumsum()).tolist()


@pytest.mark.parametrize("asserts", [False, True])
def test_a_teacher_and_an_auxiliary_head_are_neither_pruned_nor_counted(tmp_path, asserts):
    space = space_of(tmp_path, "Taught", {"asserts": asserts}, pruning=ONE_ROUND)
    results = search_serially(space, tmp_path / "run")
    rounds, model = results.rounds, results.model(1)
    assert rounds["nonzero_weights"].tolist() == [STUDENT_WEIGHTS, STUDENT_WEIGHTS // 2]
    assert rounds["macs_effective"].tolist() == rounds["nonzero_weights"].tolist()
    assert set(rounds["parameters"]) == {STUDENT_WEIGHTS + STUDENT_BIASES}
    assert rounds["sparsity"][1] == 0.5 and not rounds["unprunable_weights"].any()
    assert model.auxiliary.weight.all() and model.teacher[0].weight.all()
    assert len(exported(results, ".onnx").content) < 4 * 36 * 400


def test_an_expert_that_few_events_reach_is_counted(tmp_path):
    space = space_of(tmp_path, "Experts")
    assert "rare.weight" in deployed_parameters(problem_of(space).models.build(space["model"]))


@pytest.mark.ray
def test_data_parallel_workers_share_the_models_constants_and_the_losss_parameters(tmp_path):
    training = {"loss": f"{SOURCE}:Tempered", "lr": 0.02}
    space = space_of(tmp_path, "Loose", training=training, resources={"workers": 2}, pruning=ONE_ROUND)
    command("search", write_space(tmp_path / "s.yaml", space), "--out", tmp_path / "run")
    results = tune_sr.load(tmp_path / "run")
    row, offset = results.rounds.iloc[1], trained_offset(results, 1)
    wanted = validation_loss(tmp_path, results, results.model(1)) + (offset - 3) ** 2
    assert offset > 0.1 and row["val_loss"] == pytest.approx(wanted, 1e-4)


@pytest.mark.parametrize(
    ("product", "positions"),
    [
        (lambda x, weight: torch.einsum("epi,pio->epo", x, weight), 1),
        (lambda x, weight: torch.tensordot(x, weight, dims=2), 1),
        (lambda x, weight: x.transpose(0, 1) @ weight, 1),
        (lambda x, weight: torch.addmm(x[0, 0, 0], x.flatten(1), weight.view(20, 6)), 1),
        (lambda x, weight: torch.einsum("eqi,pio->eqpo", x, weight), 5),
    ],
)
def test_every_way_to_write_a_product_with_a_weight_counts_as_operations(product, positions):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.eye(4, 6).repeat(5, 1, 1))
    model.forward = lambda x: product(x, model.weight)
    assert multiply_accumulates(model, torch.ones(3, 5, 4)) == (positions * 120, positions * 20)
