"""A trial in a stack computes what it would alone."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROOT, blobs, problem_of
from particle_events import space_of, write_events
from pydantic import create_model

from tune_sr.compression.gradual import GradualPruning
from tune_sr.compression.masks import Masking
from tune_sr.compression.state import CompressedModel
from tune_sr.compression.weights import matrices
from tune_sr.models.dropout import WindowDropout
from tune_sr.spec.quantization import Widths
from tune_sr.spec.settings import Pruning
from tune_sr.spec.training import Training
from tune_sr.store.records import Status
from tune_sr.store.run import Experiment, Run
from tune_sr.training.checkpoint import read_checkpoint
from tune_sr.training.job import Job, StackJob, Start
from tune_sr.training.stacks import rules
from tune_sr.training.stacks.rules import StackRules
from tune_sr.training.worker import Worker

OWN = ROOT / "tests/data/own/stackable.py"
MLP = {"name": "mlp", "widths": [12, 6]}
MODELS = [
    MLP | {"dropout": 0.3, "activation": "silu"},
    MLP | {"transform": "linear", "standardize": "each"},
    MLP | {"dropout": 0.1, "activation": "silu", "transform": "sqrt"},
]
TRAININGS = [
    {"lr": 0.02, "weight_decay": 0.3, "schedule": "cosine"},
    {"lr": 0.003, "l1": 0.01, "warmup": 0.4},
    {"lr": 0.01, "weight_decay": 0.01, "l1": 0.001, "schedule": "one_cycle"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stacks")


@pytest.fixture(scope="module")
def problem(folder):
    return problem_of(blobs(folder))


def jobs_of(models=MODELS, widths=(None,) * 3, each=({},) * 3, **shared):
    shared = {"epochs": 3, "batch_size": 41} | shared
    return [
        Job(n, model, Training(**shared | TRAININGS[n] | each[n]), seed=n + 5, widths=widths[n])
        for n, model in enumerate(models)
    ]


def in_a_stack(problem, start, jobs, pauses=()):
    outcome = Worker(problem, start).advance_stack(StackJob(tuple(jobs), pauses))
    assert outcome.failure is None, outcome.failure
    return outcome.reports


def alone(problem, start, job):
    worker = Worker(problem, start)
    reports = [worker.advance(job)]
    while reports[-1].status == Status.RUNNING:
        reports.append(worker.advance(job))
    return reports


def assert_as_alone(problem, folder, jobs, state=None, methods=(), bops=None):
    """Compare a stack from the start, and one that resumes from the lone trials' first checkpoints."""
    start = Start(Experiment(Run(folder / "run"), 0), state, methods, bops)
    expected = [alone(problem, start, job) for job in jobs]
    resumed = [replace(job, resume=own[0].checkpoint) for job, own in zip(jobs, expected, strict=True)]
    for given, skipped in ((jobs, 0), (resumed, 1)):
        reports = in_a_stack(problem, start, given)
        for job, own in zip(jobs, expected, strict=True):
            report = reports[job.number]
            assert report.status == Status.COMPLETE
            for row, lone in zip([*report.earlier_rows, report.row], own[skipped:], strict=True):
                untimed = {name: value for name, value in lone.row.flat().items() if "seconds" not in name}
                assert {name: row.flat()[name] for name in untimed} == pytest.approx(untimed, rel=1e-4)
            found, wanted = (
                read_checkpoint(start.experiment.run, one.checkpoint) for one in (report, own[-1])
            )
            for part in (lambda one: one.model.model, lambda one: one.model.masks, lambda one: one.optimizer):
                torch.testing.assert_close(part(found), part(wanted), rtol=1e-3, atol=2e-5)
    return expected


@pytest.mark.parametrize(
    "changes",
    [
        {"class_weights": {"22": 3}},
        {"each": [{"optimizer": {"name": "adam", "momentum": m, "beta2": m**0.1}} for m in (0.5, 0.8, 0.9)]},
        {"optimizer": {"name": "sgd", "nesterov": True}, "each": [{"clip_norm": n} for n in (0.1, 0.5, 9)]},
        {"optimizer": "sgd"},
    ],
)
def test_each_trial_has_its_own_hyperparameters(problem, folder, changes):
    assert_as_alone(problem, folder, jobs_of(**changes))


@pytest.mark.parametrize(
    ("task", "loss"), [("classification", None), *(("regression", one) for one in ("l1", "mse", "huber"))]
)
def test_weighted_tables_and_each_built_in_loss(tmp_path, task, loss):
    columns = dict(zip("abcw", np.random.default_rng(0).lognormal(size=(4, 150)), strict=True))
    np.savez(tmp_path / "t.npz", **columns, y=columns["a"] * columns["b"], z=columns["c"], k=columns["a"] > 1)
    inputs, targets = (
        {"files": str(tmp_path / "t.npz"), "branch": names}
        for names in (["a", "b", "c"], ["y", "z"] if loss else "k")
    )
    problem = problem_of({"task": task, "data": {"inputs": inputs, "targets": targets, "weight": "w"}})
    assert_as_alone(problem, tmp_path, jobs_of(loss=loss, huber_delta=0.3))


def pruned_gradually(problem):
    model = problem.models.build(MLP | {"dropout": 0.2}, seed=1)
    masks = {name: torch.ones_like(weight, dtype=torch.bool) for name, weight in matrices(model).items()}
    pruning = Pruning(rounds=1, gradual=0.6, regrow=0.3, criterion="taylor")
    return CompressedModel(model, masks).state(), (partial(GradualPruning, pruning=pruning, keep=70),)


def test_each_trial_prunes_and_regrows_its_own_weights(problem, folder):
    jobs = jobs_of([MLP | {"dropout": 0.2}] * 3, batch_size=16, clip_norm=1)
    expected = assert_as_alone(problem, folder, jobs, *pruned_gradually(problem))
    assert [own[-1].row.nonzero_weights for own in expected] == [70] * 3
    assert_as_alone(problem, folder, jobs_of([MLP | {"dropout": 0.2}] * 2), *pruned_gradually(problem))


@pytest.mark.parametrize(
    "widths",
    [
        [{"bits": 4}, {"bits": 8, "inputs": 3}],
        [{"bits": "learned"}] * 2,
        [{"weights": "learned", "activations": bits, "layers": {"net.3": "learned"}} for bits in (4, 6)],
    ],
)
def test_each_trial_has_its_own_widths(problem, folder, widths):
    jobs = jobs_of(MODELS[:2], [Widths(**one) for one in widths], batch_size=16)
    expected = assert_as_alone(problem, folder, jobs, bops=3000)
    assert expected[0][-1].row.bops != expected[1][-1].row.bops


@pytest.mark.parametrize(
    ("target", "bits"), [("total", None), ("label", None), ("label", 6), ("label", "learned")]
)
def test_deep_sets_with_their_normalisations(tmp_path, target, bits):
    """The last batch of an epoch has one event, and so no statistics of its own."""
    space = space_of(write_events(tmp_path / "events.root"), target)
    problem = problem_of(space)
    models = [space["model"], space["model"] | {"activation": "silu", "transform": "linear"}]
    jobs = jobs_of(models, [bits and Widths(bits=bits)] * 2, batch_size=problem.summary.events["train"] - 1)
    assert_as_alone(problem, tmp_path, jobs, bops=30_000)


def test_widths_are_learned_under_gradual_pruning(problem, folder):
    jobs = jobs_of([MLP | {"dropout": 0.2}] * 2, [Widths(bits="learned")] * 2, batch_size=16)
    assert_as_alone(problem, folder, jobs, *pruned_gradually(problem), bops=900)


def test_a_diverged_trial_harms_no_other_and_leaves_the_stack(problem, folder):
    jobs = jobs_of(optimizer="sgd", each=[{}, {"lr": 1e30}, {}])
    worker, stack = Worker(problem, Start(Experiment(Run(folder / "run"), 0))), StackJob(tuple(jobs), (1,))
    first, rest = (worker.advance_stack(stack).reports for _ in range(2))
    start = Start(Experiment(Run(folder / "run"), 0))
    assert (first[1].status, first[1].reason) == (Status.DIVERGED, alone(problem, start, jobs[1])[-1].reason)
    assert sorted(rest) == [0, 2]
    for number, report in rest.items():
        assert report.row.val == pytest.approx(alone(problem, start, jobs[number])[-1].row.val, rel=1e-4)


def test_the_best_epoch_between_two_reports_has_its_checkpoint(problem, folder):
    start, metric = Start(Experiment(Run(folder / "run"), 0)), problem.scorer.search_metric
    jobs = jobs_of(epochs=9, each=[{"lr": 1.0, "schedule": "constant"}] * 3)
    found = 0
    for number, report in in_a_stack(problem, start, jobs).items():
        best = metric.best_epoch([*report.earlier_rows, report.row])
        assert [one.epoch for one in report.earlier_checkpoints] == [best.epoch] * (best.epoch < 9)
        for file in report.earlier_checkpoints:
            model = problem.models.restore(MODELS[number], read_checkpoint(start.experiment.run, file).model)
            validation = problem.open_splits().validation
            inputs, codes = validation.take(np.arange(len(validation)))
            labels = torch.searchsorted(torch.tensor([-5, 22, 211]), codes.flatten().long())
            loss = torch.nn.functional.cross_entropy(model.model(inputs), labels)
            assert loss.item() == pytest.approx(best.val["loss"], rel=1e-4, abs=1e-6)
            found += 1
    assert found


def own_problem(folder, model, **training):
    return problem_of(blobs(folder, model=model, training=training))


@pytest.mark.parametrize(
    ("models", "bits"), [([{"name": f"{OWN}:Plain"}] * 3, None), (MODELS, None), (MODELS[:2], 6)]
)
def test_users_models_and_losses_stack_through_torch_func(folder, models, bits):
    jobs = jobs_of(models, [bits and Widths(bits=bits)] * 3, loss=f"{OWN}:smoothed")
    assert_as_alone(own_problem(folder, models[0], loss=f"{OWN}:smoothed"), folder, jobs)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Branching", "data-dependent control flow"),
        ("Counting", "changes its own attributes"),
        ("Drawing", "draws random numbers"),
        ("WithConstant", "differs from that of a trial alone"),
        ("WithSpare", "get no gradient"),
        ("Annealed", "changes its own attributes"),
    ],
)
def test_code_that_a_stack_would_change_is_found_out(folder, name, words):
    model, loss = (MLP, f"{OWN}:{name}") if name == "Annealed" else ({"name": f"{OWN}:{name}"}, None)
    worker = Worker(own_problem(folder, model, loss=loss), Start(Experiment(Run(folder / "run"), 0)))
    outcome = worker.advance_stack(StackJob(tuple(jobs_of([model] * 2, loss=loss)), ()))
    assert words in outcome.failure.reason and not outcome.reports


def test_trials_share_a_stack_only_if_it_knows_all_their_differences(problem, monkeypatch):
    key, job = StackRules(problem, problem.open_splits().train).key, jobs_of()[0]
    assert {key(one) for one in jobs_of()} == {key(job)} != {None}
    apart = [{"epochs": 4}, {"batch_size": 8}, {"optimizer": "adam"}, {"class_weights": "balanced"}]
    others = [jobs_of(**changes)[0] for changes in apart]
    others += [replace(job, model=MLP | {"widths": [12, 7]})]
    others += [replace(job, widths=Widths(bits=bits)) for bits in (8, "learned")]
    assert len({None, key(job), *map(key, others)}) == len(others) + 2
    for changes in ({"flips": True}, {"precision": "bfloat16"}, {"optimizer": "torch.optim:RMSprop"}):
        assert key(jobs_of(**changes)[0]) is None
    later = create_model("Later", __base__=Training, mixup=(float, 0.0))
    monkeypatch.setattr(rules, "Training", later)
    assert [key(replace(job, training=later(mixup=mixup))) is None for mixup in (0, 0.2)] == [False, True]


def test_an_unknown_compression_method_keeps_trials_alone(problem):
    class Other(Masking):
        pass

    may_stack = StackRules(problem, problem.open_splits().train).may_stack
    assert [may_stack(Start(None, methods=(kind,))) for kind in (Masking, Other)] == [True, False]


def test_dropout_keeps_the_mean_and_drops_each_value_independently():
    torch.manual_seed(0)
    dropout = WindowDropout(0.25)
    draws = torch.stack([dropout(torch.ones(5, 4)) for _ in range(4000)]).flatten(1)
    assert draws.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (draws.mean(0) - 1).abs().max() < 0.04
    assert (draws.T.corrcoef() - torch.eye(20)).abs().max() < 0.07
    assert dropout.eval()(draws) is draws
