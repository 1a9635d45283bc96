"""The examples of own steps in search_spaces/, each on a part of the jets."""

import sys

import numpy as np
import pytest
import torch
from helpers import ROOT

import tune_sr
from tune_sr.backends.serial import SerialBackend
from tune_sr.cli.progress import Terminal
from tune_sr.store.run import Run
from tune_sr.study.launch import launch
from tune_sr.study.space import load_space
from tune_sr.training.own_step import StepBatch

QUICK = ("data.cut=event % 8 == 0", "training.epochs=3", "training.batch_size=128", "training.lr=0.01")


def search(name, *settings):
    """Search as the command would, into runs/NAME."""
    space = load_space(ROOT / "search_spaces" / f"{name}.yaml", [*QUICK, "search.trials=1", *settings])
    with Terminal() as terminal:
        launch(space, Run(f"runs/{name}"), SerialBackend(), terminal, publish=False)
    return tune_sr.load(f"runs/{name}")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_autoencoder_finds_signal_that_has_not_moved_its_weights():
    results = search("anomaly", "pruning.trials=1")
    assert (results.rounds.test_efficiency > 0.15).all()  # a blind cut keeps 5%
    assert results.rounds.sparsity[1] == pytest.approx(0.7, abs=1e-3)
    step = sys.modules[type(results.model(0)).__module__].step
    jets = 50 * torch.rand(3, 4, 16).requires_grad_()
    loss = step(
        lambda inputs: results.model(0)(*inputs),
        StepBatch(jets, torch.tensor([0, 1, 0, 1]), torch.ones(4), {}),
    )
    assert torch.autograd.grad(loss, jets)[0].abs().sum((0, 2)).gt(0).tolist() == [True, False, True, False]


def test_the_student_follows_its_teacher_which_counts_in_no_size():
    teacher = search("distillation_teacher", "model.width=16")
    student = search("distillation", "pruning=null", "training.step.share=1")
    assert student.epochs.train_soft.is_monotonic_decreasing
    np.testing.assert_allclose(student.epochs.train_loss, student.epochs.train_soft, rtol=1e-5)
    assert student.rounds.test_accuracy[0] > 0.35  # of five classes, and without a label in its loss
    assert student.rounds.parameters[0] < teacher.rounds.parameters[0]
    np.testing.assert_array_equal(student.split["test"], teacher.split["test"])


def test_the_penalty_takes_the_mass_out_of_the_tagger():
    grid = ("training.step.strength={grid: [0, 1]}", "search.trials=2", "search.early_stopping=none")
    results = search("decorrelation", "pruning=null", *grid)
    last = results.epochs.groupby("trial").last()
    without, with_penalty = last.val_accuracy - last.val_merit  # the correlations
    assert without > 0.4 and with_penalty < without / 2 and last.val_roc_auc[1] > 0.6
