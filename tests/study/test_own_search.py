"""A user's sampler, schedule and loss arguments."""

import numpy as np
import optuna
import pytest
import torch
from helpers import ROOT, Interrupted, assert_same_run, blobs, problem_of, search_serially

from tune_sr.data.loading.batches import Loader
from tune_sr.errors import InputError
from tune_sr.models.trained_loss import keep_trained_loss
from tune_sr.spec import distributions as dist
from tune_sr.spec.training import Training
from tune_sr.store.records import Config, EpochRow, Status, TrialRecord
from tune_sr.study.checks.preflight import preflight
from tune_sr.study.search.own_sampler import OwnSampler, Past
from tune_sr.study.search.ranking import Ranking
from tune_sr.tasks.metric import Metric

OWN = f"{ROOT}/tests/data/own/searching.py"
RATES = {"uniform": [0.001, 0.02]}


def checked(tmp_path, **changes):
    problem = problem_of(blobs(tmp_path, **changes))
    return preflight(problem, problem.open_splits()).warnings


def test_a_search_with_all_three_resumes_to_the_same_tables(tmp_path):
    space = blobs(
        tmp_path,
        model="mlp",
        training={
            "lr": RATES,
            "schedule": {"name": f"{OWN}:halving", "steps": 4},
            "loss": {"name": f"{OWN}:scaled", "scale": {"uniform": [1, 100]}},
        },
        search={"trials": 4, "sampler": {"name": f"{OWN}:Annealing", "reach": 1}, "early_stopping": False},
        pruning={"sparsity": 0.5, "trials": 2},
    )
    whole = search_serially(space, tmp_path / "whole")
    with pytest.raises(Interrupted):
        search_serially(space, tmp_path / "cut", stop_after=5)
    assert_same_run(whole, search_serially(space, tmp_path / "cut"))
    trials = whole.trials
    assert trials["training.lr"].nunique() == 5  # round 1 begins with the winner's values
    epochs = whole.epochs.merge(trials[["round", "trial", "training.lr"]])
    assert epochs["lr"].to_numpy() == pytest.approx(
        epochs["training.lr"] * epochs["epoch"].map({1: 0.5, 2: 0.125})
    )
    validation = problem_of(space).open_splits().validation
    inputs, codes = validation.take(np.arange(len(validation)))
    labels = torch.searchsorted(torch.tensor([-5, 22, 211]), codes.reshape(-1).long())
    plain = torch.nn.functional.cross_entropy(whole.model(0)(inputs), labels).item()
    winner = whole.rounds.iloc[0]
    assert winner["val_loss"] == pytest.approx(winner["training.loss.scale"] * plain, rel=1e-4)


def in_waves(setting, code, trials, wave, history=None):
    """Minimise (x - 0.7)². A call with the history of an earlier one stands for a resume."""
    sampler, history = (
        OwnSampler(setting, code, dist.parse({"x": {"uniform": [0, 1]}}, ()), 1, 1),
        history or {},
    )
    for number in range(len(history), trials):
        if number % wave == 0:
            history = {n: past._replace(has_ended=True) for n, past in history.items()}
        running = [n for n, past in history.items() if not past.has_ended]
        point = sampler.next_point(number, history, lambda _: {})
        history[number] = Past(point, running, False, [(point["x"] - 0.7) ** 2])
    return history


@pytest.mark.parametrize("name", ["GPSampler", "QMCSampler", "TPESampler", "NSGAIISampler"])
def test_optunas_samplers_continue_within_a_wave_as_if_unbroken(name):
    code = {name: getattr(optuna.samplers, name)}.get
    whole = in_waves(name, code, 8, wave=2)
    assert in_waves(name, code, 8, 2, in_waves(name, code, 5, 2)) == whole
    assert len({past.point["x"] for past in whole.values()}) == 8
    if name == "GPSampler":
        assert min(past.values[0] for past in whole.values()) < 0.02**2


def test_a_withdrawn_trial_is_drawn_again_as_after_a_resume():
    tree = dist.parse({"x": {"uniform": [0, 1]}}, ())
    sampler, history = OwnSampler("own", lambda _: optuna.samplers.RandomSampler, tree, 1, 1), {}
    for number in range(3):
        history[number] = Past(sampler.next_point(number, history, lambda _: {}), [*history], False, None)
    assert sampler.next_point(1, {0: history[0]}, lambda _: {}) == history[1].point


def test_an_unseeded_sampler_learns_the_recorded_points_after_a_resume():
    told = []

    class Unseeded(optuna.samplers.RandomSampler):
        def __init__(self):
            super().__init__()

        def after_trial(self, study, trial, state, values):
            told.append((trial.params, values))

    history = in_waves("own", lambda _: Unseeded, 3, 1)
    told.clear()
    in_waves("own", lambda _: Unseeded, 4, 1, dict(history))
    assert [pair for pair in told if pair[1]] == [(past.point, past.values) for past in history.values()]


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ("gp", "unknown name 'gp'"),
        ({"name": "tpe", "seed": 1}, "'tpe' takes no arguments"),
        ("optuna.samplers:GpSampler", "GPSampler"),
        ({"name": "optuna.samplers:TPESampler", "sed": 1}, "unexpected keyword argument 'sed'"),
        ("optuna.samplers:BruteForceSampler", "fails on this space.*step"),
        ("optuna.pruners:NopPruner", "must give an optuna.samplers.BaseSampler"),
        (f"{OWN}:Late", "needs a package .*'no_such_package'"),
        (f"{OWN}:Wide", "draws 7 for training.lr"),
    ],
)
def test_a_sampler_that_cannot_search_is_refused(tmp_path, sampler, message):
    with pytest.raises(InputError, match=message):
        checked(tmp_path, training={"lr": RATES}, search={"sampler": sampler})


def test_samplers_are_seeded_or_warned_of(tmp_path):
    def about(sampler, **training):
        found = checked(tmp_path, training={"lr": RATES} | training, search={"sampler": sampler})
        return " ".join(text for text in found if "split" not in text)

    assert about(f"{OWN}:Passing") == about(optuna.samplers.TPESampler(seed=1)) == ""
    assert about("optuna.samplers:BruteForceSampler", lr={"choice": [0.1, 0.2]}) == ""
    assert "do not follow from the seed" in about(f"{OWN}:unseeded")


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"schedule": f"{OWN}:falling_below_zero"}, "returns -0.005 at 0.505"),
        ({"schedule": f"{OWN}:counting"}, "different factors for the same fraction"),
        ({"schedule": "torch.optim.lr_scheduler:StepLR"}, "training.schedule: .*optimizer"),
        ({"loss": f"{OWN}:scaled"}, "training.loss: missing a required argument: 'scale'"),
        ({"loss": {"name": f"{OWN}:Shifted", "shif": 1}}, "training.loss.shif: .*Did you mean 'shift'"),
        ({"loss": {"name": f"{OWN}:Shifted", "shift": "x"}}, "Shifted raises ValueError"),
        ({"loss": {"name": "cross_entropy", "beta": 1}}, "training.loss.beta: .* takes no arguments"),
    ],
)
def test_a_wrong_schedule_or_loss_is_refused(tmp_path, training, message):
    with pytest.raises(InputError, match=message):
        checked(tmp_path, training=training)


@pytest.mark.parametrize(
    "changes",
    [
        {"training": {"loss": {"name": f"{OWN}:scaled", "scale": RATES}}},
        {"training": {"class_weights": {"choice": [None, "balanced"]}}},
        {"pruning": {"rounds": 1, "training": {"loss": "torch.nn:CrossEntropyLoss"}}},
    ],
)
def test_different_losses_are_not_ranked_against_each_other(tmp_path, changes):
    with pytest.raises(InputError, match="losses cannot be compared"):
        problem_of(blobs(tmp_path, search={"metric": "loss"}, **changes))


@pytest.mark.parametrize(("scales", "winner"), [((1, 1), 1), ((1, 0.1), 0)])
def test_only_equal_loss_functions_break_a_tie(scales, winner):
    times = dict.fromkeys(["lr", "nonzero_weights", "train_seconds", "val_seconds", "epoch_seconds"], 1)
    records = [
        TrialRecord(
            number=number,
            point={},
            config=Config(model={}, training={"loss": {"name": "a.py:f", "scale": scale}}),
            status=Status.COMPLETE,
            epochs=[EpochRow(epoch=1, val_roc_auc=1, val_loss=2 - number, eligible=True, **times)],
        )
        for number, scale in enumerate(scales)
    ]
    assert Ranking(Metric("roc_auc", "max", ties_by_loss=True)).winner(records).number == winner


def test_a_trained_loss_hands_on_its_parameters_but_not_its_arguments(tmp_path):
    first, second = (Training(loss={"name": f"{OWN}:Shifted", "shift": shift}) for shift in (1, 2))
    problem = problem_of(blobs(tmp_path, training=first.model_dump(exclude_unset=True)))
    model = next(problem.some_models())
    trainee = problem.scorer.trainee(model, first, Loader())
    trainee.loss.function.learned.data.fill_(5)
    keep_trained_loss(trainee)
    loss = problem.scorer.own_loss(second, model)
    assert (loss.shift, loss.again.item(), loss.learned.item()) == (2, 2, 5)
