import copy
import math
import sys

import numpy as np
import pytest
import torch
from helpers import blobs, problem_of
from torch.nn.functional import cross_entropy

from tune_sr import RunManager
from tune_sr.compression.method import Progress
from tune_sr.data.loading.batches import Loader
from tune_sr.spec.training import Training
from tune_sr.store.run import Experiment, Run
from tune_sr.training.job import Job, Start
from tune_sr.training.optimizer import make_optimizer
from tune_sr.training.schedules import make_schedule
from tune_sr.training.worker import Worker, WorkerData, begin_trial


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
def test_the_optimisers_equal_torchs_plain_ones_for_any_layout_and_across_a_checkpoint(own, peer):
    def parameters():
        values = torch.linspace(-1, 1, 48)
        layouts = [
            values.clone().view(4, 12)[:, ::2],
            values.clone(),
            values.clone().view(2, 3, 4, 2).to(memory_format=torch.channels_last),
            torch.ones(2),
        ]
        return [torch.nn.Parameter(tensor) for tensor in layouts]

    ours, theirs, training = parameters(), parameters(), Training(optimizer=own, lr=0.1, weight_decay=0.2)
    optimizer = make_optimizer(torch.nn.ParameterList(ours), training, None)
    optimizers = [optimizer.parts[0], peer(theirs)]
    assert [len(group["params"]) for group in optimizers[0].param_groups if group["fused"]] == [2]
    for step in range(6):
        for (*always, sometimes), one_side in zip((ours, theirs), optimizers, strict=True):
            one_side.zero_grad()
            (
                sum(one.sin().sum() for one in always) + (sometimes.square().sum() if step % 2 else 0)
            ).backward()
            one_side.step()
        saved, optimizer = optimizer.state(), make_optimizer(torch.nn.ParameterList(ours), training, None)
        optimizer.load(saved)
        optimizers[0] = optimizer.parts[0]
    torch.testing.assert_close(ours, theirs)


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
    learning_rate = make_schedule(Training(schedule=schedule, warmup=warmup, lr=1), code=None)
    assert {at: learning_rate(Progress(at, at + 0.01)) for at in wanted} == pytest.approx(wanted)


def worker_of(folder, model=None):
    worker = Worker(problem_of(blobs(folder)), Start(Experiment(Run(folder / "run"), 0)))
    return worker, Job(0, model or {"name": "mlp"}, Training(), 0)


def start(folder, **training):
    problem = problem_of(blobs(folder, training=training))
    job = Job(0, {"name": "mlp"}, Training(**training), 0)
    node = WorkerData(problem.open_splits(), Loader())
    return begin_trial(problem, node, Start(Experiment(Run(folder / "run"), 0)), job)


@pytest.mark.parametrize("batch_size", [1, 5, 83, 1000])
def test_epoch_means_are_exact_for_any_batch_size(tmp_path, batch_size):
    trial = start(tmp_path, batch_size=batch_size, lr=1e-30)
    row = trial.advance().row.flat()
    for split, name in (("train", "train"), ("val", "validation")):
        part = getattr(trial.splits, name)
        inputs, codes = part.take(np.arange(len(part)))
        logits, labels = (
            trial.compressed.model(inputs).detach(),
            torch.searchsorted(torch.tensor([-5, 22, 211]), codes),
        )
        assert row[f"{split}_loss"] == pytest.approx(float(cross_entropy(logits, labels)), rel=1e-5)
        assert row[f"{split}_correct"] == int((logits.argmax(1) == labels).sum())
        assert row[f"{split}_accuracy"] == row[f"{split}_correct"] / len(part)


def test_evaluation_is_in_eval_mode_without_gradients(tmp_path):
    trial, seen = start(tmp_path), set()
    trial.compressed.model.register_forward_hook(
        lambda module, *_: seen.add((module.training, torch.is_grad_enabled()))
    )
    trial.advance()
    assert seen == {(True, True), (False, False)}


def test_clipping_bounds_the_step(tmp_path):
    trial = start(tmp_path, optimizer={"name": "sgd", "momentum": 0}, lr=1, clip_norm=1e-3)
    before = torch.nn.utils.parameters_to_vector(trial.compressed.model.parameters()).detach()
    trial.stepper.step(trial.splits.train, np.arange(16), lr=1)
    moved = torch.nn.utils.parameters_to_vector(trial.compressed.model.parameters()).detach() - before
    assert float(moved.norm()) == pytest.approx(1e-3, rel=1e-2)


@pytest.mark.parametrize(
    ("settings", "peer"),
    [
        ({}, lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0)),
        ({"optimizer": "sgd", "clip_norm": 0.5}, lambda p: torch.optim.SGD(p, 0.01, 0.9)),
        ({"optimizer": "sgd", "precision": "float16"}, lambda p: torch.optim.SGD(p, 0.01, 0.9)),
        (
            {"optimizer": {"name": "torch.optim:LBFGS", "max_iter": 3, "line_search_fn": "strong_wolfe"}},
            lambda p: torch.optim.LBFGS(p, 0.01, 3, line_search_fn="strong_wolfe"),
        ),
    ],
)
def test_the_l1_penalty_trains_as_if_added_to_the_loss_and_is_not_reported(tmp_path, settings, peer):
    trial, positions = start(tmp_path, l1=0.01, lr=0.01, **settings), np.arange(16)
    trial.stepper.scaler = torch.amp.GradScaler("cpu", 16, enabled="precision" in settings)
    model = copy.deepcopy(trial.compressed.model)
    optimizer, (inputs, codes) = peer(model.parameters()), trial.splits.train.take(positions)
    labels = torch.searchsorted(torch.tensor([-5, 22, 211]), codes)

    def closure():
        optimizer.zero_grad()
        sizes = sum(one.abs().sum() for name, one in model.named_parameters() if name.endswith("weight"))
        loss = cross_entropy(model(inputs), labels) + 0.01 * sizes
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.get("clip_norm", math.inf))
        return loss

    plain = 16 * cross_entropy(model(inputs), labels).item()
    assert float(trial.stepper.step(trial.splits.train, positions, 0.01).loss) == pytest.approx(plain, 1e-3)
    optimizer.step(closure)
    torch.testing.assert_close(trial.compressed.model.state_dict(), model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_trains(tmp_path, precision):
    trial, kinds = start(tmp_path, precision=precision, clip_norm=5, epochs=5, batch_size=8), set()
    trial.compressed.model.register_forward_hook(
        lambda module, _, output: kinds.add((module.training, output.dtype))
    )
    assert [trial.advance().row for _ in range(5)][-1].val["accuracy"] > 0.9
    assert kinds == {(True, getattr(torch, precision)), (False, torch.float32)}


def test_a_cpu_trial_never_calls_cuda(tmp_path, monkeypatch):
    def refuse(*_):
        raise AssertionError("CUDA was called")

    for name in ("is_available", "device_count", "init", "_lazy_init", "current_device"):
        monkeypatch.setattr(torch.cuda, name, refuse)
    worker, job = worker_of(tmp_path)
    report = worker.advance(job)
    assert (report.status, report.traceback) == ("running", None)
    assert "device cpu (1 threads), peak memory" in report.log


def test_running_out_of_memory_fails_that_trial_alone(tmp_path):
    worker, job = worker_of(tmp_path, {"name": "mlp", "widths": [10**13]})
    report = worker.advance(job)
    assert (report.status, report.fatal) == ("failed", False)
    assert "memory" in report.reason
    assert worker.advance(Job(1, {"name": "mlp"}, job.training, 0)).row.epoch == 1


def test_a_node_without_the_data_ends_the_launch_rather_than_the_trials(tmp_path, monkeypatch):
    worker, job = worker_of(tmp_path)
    monkeypatch.setenv("TUNE_SR_CACHE", str(tmp_path / "elsewhere"))
    assert worker.advance(job).fatal


def test_a_worker_that_ray_tells_to_exit_does_not_fail_its_trial(tmp_path):
    worker, job = worker_of(tmp_path)
    handler = eval("lambda *_: sys.exit(1)", {"__name__": "ray._private.worker", "sys": sys})
    with torch.nn.modules.module.register_module_forward_hook(handler), pytest.raises(SystemExit):
        worker.advance(job)
