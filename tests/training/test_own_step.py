"""`training.step`, as a user writes it."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, Interrupted, assert_same_run, blobs, search_serially, splits_of
from torch.nn.functional import cross_entropy

from tune_sr import InputError

STEPS = ROOT / "tests" / "data" / "own" / "steps.py"
MLP = {"name": "mlp", "widths": [8]}


def with_step(folder, step, **changes):
    space = blobs(folder, **{"model": MLP} | changes)
    space["training"]["step"] = step if isinstance(step, dict) else f"{STEPS}:{step}"
    return space


def sums(folder, step, **data):
    """A regression of 5 + a + 2 b."""
    a, b = np.random.default_rng(0).normal(size=(2, 200)).astype(np.float32)
    np.savez(folder / "sums.npz", a=a, b=b, sum=5 + a + 2 * b)
    file = str(folder / "sums.npz")
    data |= {"inputs": {"files": file, "branch": ["a", "b"]}, "targets": {"files": file, "branch": "sum"}}
    training = {"epochs": 10, "lr": 0.5, "step": f"{STEPS}:{step}"}
    return {"task": "regression", "data": data, "model": f"{STEPS}:Pair", "training": training}


def test_a_step_that_spells_out_the_tasks_loss_trains_the_same_weights(tmp_path):
    changes = {
        "training": {"class_weights": {"22": 3}},
        "pruning": {"sparsity": [0.5], "criterion": "taylor"},
    }
    own = search_serially(with_step(tmp_path, "plain", **changes), tmp_path / "own")
    usual = search_serially(blobs(tmp_path, model=MLP, **changes), tmp_path / "usual")
    for number in (0, 1):
        torch.testing.assert_close(own.model(number).state_dict(), usual.model(number).state_dict())
    for column in ("train_loss", "val_loss", "val_accuracy"):
        np.testing.assert_allclose(own.epochs[column], usual.epochs[column], rtol=1e-5)


def test_terms_are_means_over_the_events_and_no_score_depends_on_the_steps_arguments(tmp_path):
    space = with_step(tmp_path, {"name": f"{STEPS}:with_terms", "strength": {"grid": [0.1, 5]}})
    results, splits = search_serially(space, tmp_path / "run"), splits_of(space)
    epochs = pd.merge(results.epochs, results.trials[["trial", "training.step.strength"]])
    assert set(epochs["training.step.strength"]) == {0.1, 5}
    wanted = epochs.train_fit + epochs["training.step.strength"] * epochs.train_size
    np.testing.assert_allclose(epochs.train_loss, wanted, rtol=1e-5)
    labels = np.searchsorted([-5, 22, 211], splits.train.all_labels())
    np.testing.assert_allclose(epochs.train_label, labels.mean(), rtol=1e-6)
    assert set(epochs.train_short) == {len(labels) % 16}  # only the last batch logs it
    assert set(epochs.train_own_seconds) == {7} and epochs.train_seconds.max() < 7
    inputs, codes = splits.validation.take(np.arange(len(splits.validation)))
    with torch.no_grad():
        loss = cross_entropy(results.model(0)(inputs), torch.searchsorted(torch.tensor([-5, 22, 211]), codes))
    assert results.rounds.val_loss[0] == pytest.approx(float(loss), rel=1e-5)


@pytest.mark.parametrize(
    "compression",
    [
        {"pruning": {"sparsity": [0.6], "criterion": "taylor", "gradual": 0.5}, "quantization": {"bits": 6}},
        {
            "pruning": {
                "sparsity": [0.5],
                "criterion": "taylor",
                "structured": True,
                "carryover": "weight_rewind",
            }
        },
    ],
    ids=["masks and fixed point", "cuts"],
)
def test_a_step_with_state_that_calls_layers_itself_is_compressed_and_resumes_exactly(tmp_path, compression):
    model, checkpoints = f"{STEPS}:Variational", {"every_samples": 48}
    space, reports = with_step(tmp_path, "Evidence", model=model, checkpoints=checkpoints, **compression), []
    unbroken = search_serially(space, tmp_path / "unbroken", reports=reports)
    assert set(unbroken.trials.status) == {"complete"}
    assert unbroken.rounds.sparsity[1] >= compression["pruning"]["sparsity"][0] - 1e-3
    assert unbroken.rounds.nonzero_weights[0] <= 36 * 16 + 16 * 12 + 12 * 3  # without the step's layers
    assert unbroken.epochs.train_scale.nunique() == len(unbroken.epochs)
    if "quantization" not in compression:
        assert unbroken.model(1).spread.in_features == unbroken.model(1).mean.in_features < 12
    with pytest.raises(Interrupted):  # inside the first epoch of round 1
        search_serially(space, tmp_path / "broken", stop_after=len(reports) - 3)
    assert_same_run(search_serially(space, tmp_path / "broken"), unbroken)


def test_the_taylor_criterion_takes_the_gradients_of_the_step(tmp_path):
    pruning = {"sparsity": [0.5], "criterion": "taylor", "training": {"epochs": 0}}
    space = with_step(tmp_path, "first_class_only", model={"name": "mlp", "widths": []}, pruning=pruning)
    (weight,) = (
        one for one in search_serially(space, tmp_path / "run").model(1).parameters() if one.ndim == 2
    )
    assert weight[0].all() and (weight != 0).sum() == 54  # the other classes' rows have no gradient


@pytest.mark.parametrize("step", ["any_unpacking", "bypassing"])
def test_a_regressors_step_works_in_physical_units_however_it_calls_the_model(tmp_path, step):
    assert search_serially(sums(tmp_path, step), tmp_path / "run").rounds.test_rmse[0] < 0.5


def test_a_step_that_would_miss_a_stated_scaling_or_broadcast_is_refused(tmp_path):
    with pytest.raises(InputError, match="calls only parts of the model"):
        search_serially(sums(tmp_path, "bypassing", target_scaling="standard"), tmp_path / "run")
    with pytest.raises(InputError, match="Give both the same shape"):
        search_serially(sums(tmp_path, "broadcasting"), tmp_path / "run")


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("forgetful", "returned None"),
        ("unreduced", r"a tensor of shape \[16\]"),
        ("with_vector", "'each' is of shape"),
        ("detached", "has no gradient"),
        ("with_stray_network", "would not be trained"),
        ("with_terms", "strength"),
        ({"name": f"{STEPS}:with_terms", "strenght": 1}, "no such argument.*strength"),
        ({"name": "training_step"}, "the model has no training_step"),
    ],
)
def test_a_faulty_step_is_refused_before_training(tmp_path, step, words):
    with pytest.raises(InputError, match=words):
        search_serially(with_step(tmp_path, step), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_launch_says_which_loss_ranks_and_that_weights_are_not_read(tmp_path, capsys):
    space = with_step(tmp_path, "first_class_only", training={"class_weights": "balanced", "epochs": 1})
    search_serially(space | {"search": {"metric": "loss"}}, tmp_path / "run")
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "cross_entropy of the model's first output" in printed and "does not read batch.weights" in printed
