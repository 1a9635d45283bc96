"""The seams of compression: what a method is told, and what a criterion is given."""

import sys
import types

import numpy as np
import pytest
import torch
from contracts import space_for
from helpers import Interrupted, assert_same_run, blobs, problem_of, search_serially
from torch.nn.functional import cross_entropy

from tune_sr import InputError
from tune_sr.compression.criteria import CRITERIA
from tune_sr.compression.gradual import swapped
from tune_sr.compression.method import Method
from tune_sr.compression.weights import prunable
from tune_sr.spec.training import Training
from tune_sr.store.run import Experiment, Run
from tune_sr.tasks import TASKS
from tune_sr.training.job import Job, Start
from tune_sr.training.worker import Worker


def test_a_method_is_called_at_the_set_points_and_its_state_survives_a_resume(tmp_path):
    calls = []

    class Counting(Method):
        name, steps = "counting", 0

        def before_step(self, progress):
            calls.append((progress.start, progress.end))

        def before_clipping(self):
            calls.append("clip")

        def after_step(self):
            self.steps += 1
            calls.append(self.steps)

        def end(self):
            calls.append("end")

        def is_complete(self):
            return self.steps == 4

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    problem, start = (
        problem_of(blobs(tmp_path)),
        Start(Experiment(Run(tmp_path / "run"), 1), None, (Counting,)),
    )
    training = Training(epochs=2, batch_size=42, clip_norm=1)
    first = Worker(problem, start).advance(Job(0, {"name": "mlp"}, training, 0))
    second = Worker(problem, start).advance(Job(0, {"name": "mlp"}, training, 0, resume=first.checkpoint))
    assert calls[:7] == [(0, 0.25), "clip", 1, (0.25, 0.5), "clip", 2, "end"]
    assert calls[7:] == [(0.5, 0.75), "clip", 3, (0.75, 1), "clip", 4, "end"]
    assert (first.row.eligible, second.row.eligible) == (False, True)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("way", [{}, {"gradual": 0.5}, {"structured": True}], ids=str)
def test_every_criterion_serves_every_way_to_prune(tmp_path, criterion, task, way):
    pruning = {"sparsity": [0.5], "criterion": criterion, "training": {"epochs": 1}} | way
    rounds = search_serially(space_for(tmp_path, task, pruning=pruning), tmp_path / "run").rounds
    assert rounds["sparsity"][1] == pytest.approx(0.5, abs=0.03)


@pytest.fixture
def register(monkeypatch):
    def register(score):
        module = types.SimpleNamespace(score=score)
        monkeypatch.setitem(sys.modules, "tune_sr.compression.criteria.toy", module)
        monkeypatch.setattr("tune_sr.study.checks.prepare.CRITERIA", (*CRITERIA, "toy"))

    return register


@pytest.mark.parametrize("gradual", [0, 0.01])
def test_a_criterion_gets_the_gradient_of_the_training_loss(tmp_path, register, gradual):
    register(lambda weight, gradient: gradient().abs())
    pruning = {"sparsity": [0.8], "criterion": "toy", "method": "global", "gradual": gradual}
    space = blobs(tmp_path, model={"widths": [5]}, pruning=pruning)
    results, train = search_serially(space, tmp_path / "run"), problem_of(space).open_splits().train
    dense, (inputs, codes) = results.model(0), train.take(np.arange(len(train)))
    cross_entropy(dense(inputs), torch.searchsorted(torch.tensor([-5, 22, 211]), codes)).backward()
    slopes = torch.cat([weight.grad.abs().flatten() for weight in prunable(dense).values()])
    kept = torch.cat([weight.flatten() != 0 for weight in prunable(results.model(1)).values()])
    assert torch.equal(kept, slopes >= slopes.topk(39).values[-1])


def test_an_unknown_criterion_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"pruning\.criterion: .*Did you mean 'magnitude'"):
        problem_of(blobs(tmp_path, pruning={"rounds": 1, "criterion": "magnitudes"}))


@pytest.mark.parametrize("gradual", [0, 0.01])
def test_a_users_criterion_may_give_any_finite_scores(tmp_path, gradual):
    (tmp_path / "mine.py").write_text("def smallest(weight):\n    return -weight.abs_()\n")
    pruning = {
        "sparsity": [0.8],
        "criterion": f"{tmp_path}/mine.py:smallest",
        "method": "global",
        "gradual": gradual,
    }
    results = search_serially(blobs(tmp_path, model={"widths": [5]}, pruning=pruning), tmp_path / "run")
    before, after = (
        torch.cat([w.flatten() for w in prunable(results.model(n)).values()]).abs() for n in (0, 1)
    )
    assert after.count_nonzero() == 39 and (after[before.argsort()[:38]] != 0).all()  # each layer keeps one


@pytest.mark.parametrize("score", [lambda weight, gradient: gradient.sum(1), lambda weight: weight.log()])
def test_scores_that_do_not_fit_are_refused_before_any_training(tmp_path, score):
    with pytest.raises(InputError, match="must give a finite score to each weight of net"):
        search_serially(blobs(tmp_path, pruning={"rounds": 1, "criterion": score}), tmp_path / "run")
    assert not (tmp_path / "run" / "experiments").exists()


def test_the_weakest_weights_are_swapped_for_those_with_the_largest_gradients():
    mask, gradient = torch.tensor([1, 1, 1, 1, 0, 0, 0]).bool(), torch.tensor([9.0, 9, 9, 9, -3, 0, 2])
    kept, regrown = swapped(mask, torch.tensor([4.0, 1, 3, 2, 0, 0, 0]), gradient, share=0.75)
    assert kept.tolist() == [1, 0, 1, 0, 0, 0, 0] and regrown.tolist() == [1, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("gradual", [0, 0.5])
def test_pruned_weights_grow_back_at_the_same_count_and_that_resumes_exactly(tmp_path, gradual):
    pruning = {"sparsity": [0.7, 0.9], "regrow": 0.3, "gradual": gradual}
    space = blobs(tmp_path, model={"widths": [8]}, pruning=pruning, checkpoints={"every_samples": 48})
    results = search_serially(space, tmp_path / "run")
    assert results.rounds["nonzero_weights"].tolist() == [312, 94, 31]
    before, after = (torch.cat([w.flatten() for w in prunable(results.model(n)).values()]) for n in (1, 2))
    if not gradual:  # in so few steps, a ramp prunes again whatever has just come back
        assert ((before == 0) & (after != 0)).any()
    with pytest.raises(Interrupted):
        search_serially(space, tmp_path / "broken", stop_after=5)
    assert_same_run(results, search_serially(space, tmp_path / "broken"))
