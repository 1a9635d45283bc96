"""What every task must do."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import uproot
from contracts import space_for
from helpers import problem_of, search_serially, write_space

import tune_sr
from tune_sr.data.loading.batches import Loader
from tune_sr.export.branches import BranchModel
from tune_sr.spec.training import Training
from tune_sr.tasks import TASKS
from tune_sr.training.evaluation import evaluate


@pytest.fixture(scope="module", params=TASKS)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    space = space_for(folder, request.param, pruning={"sparsity": [0.5]})
    return problem_of(space), search_serially(space, folder / "run"), folder, space


def test_its_default_model_beats_its_baseline(run):
    problem, results, _, _ = run
    metric = problem.scorer.search_metric
    column = f"test_{metric.name}"
    for row in results.rounds.to_dict("records"):
        assert metric.sign * row[column] < metric.sign * row[f"baseline_{column}"]
        assert row[f"{column}_low"] <= row[column] <= row[f"{column}_high"]


def test_every_metric_is_a_function_of_the_events_in_any_batches_and_order(run):
    problem, results, _, _ = run
    search = problem.settings.search.model_copy(update={"rate": 0.3})  # which `efficiency` needs
    scorer = replace(problem, settings=problem.settings.model_copy(update={"search": search})).scorer
    splits = problem.open_splits()
    evaluator = scorer.thorough_evaluator(results.model(1), Training(), Loader())
    whole, small = (evaluate(evaluator, splits.train.first(60), batch_size) for batch_size in (100, 1))
    assert {len(values) for values in whole.values()} == {60}
    backwards = {name: values[::-1].copy() for name, values in small.items()}
    for name in problem.task.metrics:
        other = small if name == "classifier_auc" else backwards  # its folds go by an event's place
        assert scorer.value(name, other) == pytest.approx(scorer.value(name, whole), rel=1e-3, abs=1e-6)
    for name, value in problem.scorer.metrics(evaluate(evaluator, splits.test, 100)).items():
        assert value == pytest.approx(results.rounds[f"test_{name}"][1], rel=1e-5)


def test_every_loss_trains_on_what_it_reports(run):
    problem, results, _, _ = run
    scorer, train, model = problem.scorer, problem.open_splits().train.first(20), results.model(0)
    values = []
    for name in set(problem.task.losses) - {"likelihood"}:  # which is refused unless the model draws
        trainee = scorer.trainee(model, Training(loss=name), Loader()).eval()
        loss = trainee(trainee.batch(train, np.arange(20))).loss
        events = evaluate(scorer.thorough_evaluator(model, Training(loss=name), Loader()), train, 2)
        assert loss.item() == pytest.approx(scorer.value("loss", events), rel=1e-4)
        assert any(gradient.any() for gradient in torch.autograd.grad(loss, list(model.parameters())))
        values.append(loss.item())
    assert len(set(values)) == len(values)


def test_a_users_own_loss_and_metric_are_used(run, tmp_path):
    (tmp_path / "mine.py").write_text("def seven(output, target):\n    return 7 + 0 * output.sum()\n")
    seven = f"{tmp_path}/mine.py:seven"
    own = {"training": {"epochs": 1, "lr": 0.01, "loss": seven}, "search": {"metric": seven, "mode": "min"}}
    epochs = search_serially(run[3] | own | {"pruning": None}, tmp_path / "run").epochs
    assert epochs.loc[0, ["train_loss", "val_loss", "val_seven"]].tolist() == pytest.approx([7, 7, 7])


def test_check_export_and_predict_serve_it(run, run_cli, tmp_path):
    problem, results, folder, space = run
    assert "ready" in run_cli("check", write_space(tmp_path / "s.yaml", space))
    run_cli("export", folder / "run", "--output", tmp_path / "m.onnx")
    run_cli("predict", folder / "run", "--input", folder / "events.npz", "--output", tmp_path / "p.root")
    graph = BranchModel(results.model(), problem.task, problem.summary)
    outputs = graph.run([tune_sr.dataset(space)[:][0].numpy()])
    assert len(outputs) == len(graph.output_names)
    expected = problem.task.predicted_branches(problem.summary, outputs)
    assert set(problem.summary.targets.names) <= set(expected)
    found = uproot.open(tmp_path / "p.root")["EventTree"].arrays(library="np")
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=1e-5)


def test_its_space_tables_and_report_need_no_torch(run):
    _, _, folder, space = run
    program = (
        "import sys; sys.modules.update(torch=None, ray=None); import tune_sr, tune_sr.cli.main as cli; "
        f"tune_sr.search({space!r}, 'run'); sys.exit(cli.main(['report', 'run']))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
    assert "Recommended: round" in (folder / "run/report.html").read_text()
