import math
import sys

import numpy as np
import pytest
import torch
from helpers import blobs, problem_of
from torch.nn.functional import cross_entropy

from tune_sr import RunManager
from tune_sr.spec.trial import Training
from tune_sr.store.run import Experiment, Run
from tune_sr.training.job import Job, Plan
from tune_sr.training.optimizer import FusedOptimizer, rate
from tune_sr.training.trial import Trial
from tune_sr.training.worker import Worker


def test_run_manager_weights_by_sample_and_keeps_last_and_best():
    reported = []
    manager = RunManager("val_accuracy", "max", report=reported.append)
    manager.begin_run({"lr": 0.1})
    for correct in (1, 3, 3, 2):
        manager.begin_epoch()
        manager.track_loss(torch.tensor(1.0, requires_grad=True), 3)
        manager.track_loss(5.0, 1)
        manager.track_correct(torch.tensor(correct), 4, "val")
        manager.end_epoch(extra=np.float32(0.5))
    assert manager.end_run() == reported
    expected = {"lr": 0.1, "epoch": 4, "train_loss": 2.0, "val_correct": 2, "val_accuracy": 0.5, "extra": 0.5}
    assert manager.last == expected | {"epoch_seconds": manager.last["epoch_seconds"]}
    assert (manager.best["epoch"], manager.best["val_accuracy"]) == (2, 0.75)
    assert manager.run_seconds == manager.run_seconds >= sum(row["epoch_seconds"] for row in reported)
    with pytest.raises(RuntimeError, match="begin_epoch"):
        manager.track_loss(1, 1)


def test_run_manager_never_calls_nan_best():
    manager = RunManager()
    for loss in (math.nan, 2.0, -math.inf):
        manager.begin_epoch()
        manager.track_loss(loss, 1, "val")
        manager.end_epoch()
    assert manager.best["epoch"] == 2


@pytest.mark.parametrize(
    ("own", "peer"),
    [
        ({"name": "adam", "beta2": 0.9}, lambda p: torch.optim.Adam(p, 0.1, (0.9, 0.9), weight_decay=0.2)),
        ("adamw", lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.2)),
        ({"name": "sgd", "momentum": 0}, lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.2)),
        (
            {"name": "sgd", "nesterov": True},
            lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.2, nesterov=True),
        ),
    ],
)
def test_the_fused_optimisers_equal_torchs(own, peer):
    sets = [[torch.linspace(-1, 1, 37).requires_grad_(), torch.ones(2, requires_grad=True)] for _ in range(2)]
    optimizers = [FusedOptimizer(sets[0], Training(optimizer=own, lr=0.1, weight_decay=0.2)), peer(sets[1])]
    for step in range(6):
        for (always, sometimes), optimizer in zip(sets, optimizers, strict=True):
            optimizer.zero_grad()
            (always.sin().sum() + (sometimes.square().sum() if step % 2 else 0)).backward()
            optimizer.step()
    torch.testing.assert_close(*sets)


@pytest.mark.parametrize(
    ("schedule", "warmup", "wanted"),
    [
        ("constant", 0.0, {0: 1, 0.9: 1}),
        ("linear", 0.0, {0: 1, 0.25: 0.75, 1: 0}),
        ("linear", 0.2, {0: 0.05, 0.09: 0.5, 0.2: 1, 0.6: 0.5}),
        ("cosine", 0.0, {0: 1, 1 / 3: 0.75, 1: 0}),
        ("one_cycle", 0.0, {0: 0.04, 0.3: 1, 0.65: 0.5, 1: 0}),
    ],
)
def test_schedules(schedule, warmup, wanted):
    training = Training(schedule=schedule, warmup=warmup, lr=1)
    assert {at: rate(training, at, 0.01) for at in wanted} == pytest.approx(wanted)


def start(folder, model=None, kind=Trial, **training):
    problem = problem_of(blobs(folder))
    config = {"model": model or {"name": "mlp"}, "training": {"loss": "cross_entropy"} | training}
    plan, job = Plan(Experiment(Run(folder / "run"), 0), 1, {}), Job(0, config, 0)
    return Trial(problem, plan, job) if kind is Trial else (Worker(problem, plan), job)


@pytest.mark.parametrize("batch_size", [1, 5, 83, 1000])
def test_epoch_means_are_exact_for_any_batch_size(tmp_path, batch_size):
    trial = start(tmp_path, batch_size=batch_size, lr=1e-30)
    row = trial.advance().row
    for split, name in (("train", "train"), ("val", "validation")):
        part = trial.problem.parts[name]
        inputs, codes = part.take(np.arange(len(part)))
        logits, labels = (
            trial.network.model(inputs).detach(),
            torch.searchsorted(torch.tensor([-5, 22, 211]), codes),
        )
        assert row[f"{split}_loss"] == pytest.approx(float(cross_entropy(logits, labels)), rel=1e-5)
        assert row[f"{split}_correct"] == int((logits.argmax(1) == labels).sum())
        assert row[f"{split}_accuracy"] == row[f"{split}_correct"] / len(part)


def test_evaluation_is_in_eval_mode_without_gradients(tmp_path):
    trial, seen = start(tmp_path), set()
    trial.network.model.register_forward_hook(
        lambda module, *_: seen.add((module.training, torch.is_grad_enabled()))
    )
    trial.advance()
    assert seen == {(True, True), (False, False)}


def test_clipping_bounds_the_step(tmp_path):
    trial = start(tmp_path, optimizer={"name": "sgd", "momentum": 0}, lr=1, clip_norm=1e-3)
    before = torch.nn.utils.parameters_to_vector(trial.network.model.parameters()).detach()
    trial.step(np.arange(16))
    moved = torch.nn.utils.parameters_to_vector(trial.network.model.parameters()).detach() - before
    assert float(moved.norm()) == pytest.approx(1e-3, rel=1e-2)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_trains(tmp_path, precision):
    trial, kinds = start(tmp_path, precision=precision, clip_norm=5, epochs=5, batch_size=8), set()
    trial.network.model.register_forward_hook(
        lambda module, _, output: kinds.add((module.training, output.dtype))
    )
    assert [trial.advance().row for _ in range(5)][-1]["val_accuracy"] > 0.9
    assert kinds == {(True, getattr(torch, precision)), (False, torch.float32)}


def test_a_cpu_trial_never_calls_cuda(tmp_path, monkeypatch):
    def refuse(*_):
        raise AssertionError("CUDA was called")

    for name in ("is_available", "device_count", "init", "_lazy_init", "current_device"):
        monkeypatch.setattr(torch.cuda, name, refuse)
    worker, job = start(tmp_path, kind=Worker)
    report = worker.advance(job)
    assert (report.status, report.traceback) == ("running", None)
    assert "device cpu (1 threads), peak memory" in report.log


def test_running_out_of_memory_fails_that_trial_alone(tmp_path):
    worker, job = start(tmp_path, {"name": "mlp", "widths": [10**13]}, kind=Worker)
    report = worker.advance(job)
    assert report.status == "failed"
    assert "memory" in report.reason
    assert worker.advance(Job(1, job.config | {"model": {"name": "mlp"}}, 0)).row["epoch"] == 1


def test_a_node_without_the_data_ends_the_launch_rather_than_the_trials(tmp_path, monkeypatch):
    worker, job = start(tmp_path, kind=Worker)
    monkeypatch.setenv("TUNE_SR_CACHE", str(tmp_path / "elsewhere"))
    assert worker.advance(job).status == "fatal"


def test_a_worker_that_is_told_to_exit_does_not_fail_its_trial(tmp_path):
    worker, job = start(tmp_path, kind=Worker)
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: sys.exit(1)),
        pytest.raises(SystemExit),
    ):
        worker.advance(job)
