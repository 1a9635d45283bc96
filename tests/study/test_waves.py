"""Whole searches whose trials train in stacks."""

import errno
import itertools
from collections import Counter

import pandas as pd
import pytest
from helpers import ROOT, Interrupted, assert_same_run, blobs, merged, problem_of, search_serially
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tune_sr import InputError, SearchError
from tune_sr.spec.space import search_tree
from tune_sr.store import files
from tune_sr.store.run import Experiment, Run
from tune_sr.study.search.ledger import Ledger
from tune_sr.study.search.plan import Plan
from tune_sr.study.search.ranking import Ranking
from tune_sr.study.search.stalls import Supervisor
from tune_sr.study.search.waves import Waves
from tune_sr.training.job import Job, StackJob, Start, WorkerDiagnostics
from tune_sr.training.stacks.rules import StackRules
from tune_sr.training.worker import Worker

OWN = ROOT / "tests/data/own/stackable.py"
RATES = {"loguniform": [1e-4, 1e-1]}


def records_of(out, round_=0):
    return Experiment(Run(out), round_).trials()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waves")
    space = blobs(
        folder,
        model={"name": "mlp", "widths": [8], "dropout": 0.2},
        training={"epochs": 5, "batch_size": 30, "lr": RATES, "optimizer": "sgd"},
        search={"trials": 8, "metric": "loss"},
        pruning={"sparsity": [0.5], "trials": 2, "gradual": 0.6, "carryover": "weight_rewind"},
        checkpoints={"keep": "all"},
        plots={"events": 0},
    )
    return space, folder / "run", search_serially(space, folder / "run")


def test_to_the_user_they_stay_trials(unbroken):
    _, out, results = unbroken
    records = records_of(out)
    assert [(record.wave, record.stack) for record in records] == [(4, 0)] * 4 + [(8, 4)] * 4
    assert {"stopped", "complete"} == set(results.trials["status"])
    for record in records:
        epochs = [row.epoch for row in record.epochs]
        assert epochs == list(range(1, len(epochs) + 1))
        board = EventAccumulator(str(out / f"tensorboard/round_0/trial_{record.number}")).Reload()
        assert [(one.step, one.value) for one in board.Scalars("Plots/Val_Loss")] == [
            (row.epoch, pytest.approx(row.val["loss"])) for row in record.epochs
        ]
        best = min(record.epochs, key=lambda row: row.val["loss"]).epoch
        assert {one.epoch for one in record.checkpoints} == {1, best, epochs[-1]}  # 1 is for the rewind
        log = (out / f"experiments/round_0/logs/trial_{record.number:04}.txt").read_text()
        assert log.count("val_loss") == len(epochs)
    listed = {
        out / one.file for number in (0, 1) for own in records_of(out, number) for one in own.checkpoints
    }
    assert set(out.rglob("*.pt")) == listed


def test_a_search_that_is_killed_at_any_write_resumes_to_the_same_tables(tmp_path, unbroken, monkeypatch):
    """Each launch gets a few more writes than the last, and so ends at another point of a stack's report."""
    space, _, expected = unbroken
    for launches, writes in enumerate(itertools.count(5)):
        calls = itertools.count()

        def fsync(descriptor, calls=calls, writes=writes):
            if next(calls) >= writes:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(files.os, "fsync", fsync)
        try:
            results = search_serially(space, tmp_path)
            break
        except SearchError as error:
            assert "No space left" in str(error) and launches < 60
    assert launches > 10
    assert_same_run(results, expected)


@pytest.mark.parametrize("damaged", [1, 99])
def test_a_damaged_checkpoint_takes_its_whole_stack_back(tmp_path, unbroken, capsys, damaged):
    space, _, expected = unbroken
    with pytest.raises(Interrupted):
        search_serially(space, tmp_path, stop_after=8)
    running = next(record for record in records_of(tmp_path) if record.status == "running")
    for checkpoint in running.checkpoints[-damaged:]:
        (tmp_path / checkpoint.file).write_bytes(b"torn")
    assert_same_run(search_serially(space, tmp_path), expected)
    assert "damaged or missing checkpoint" in capsys.readouterr().out


def test_a_search_finds_what_it_would_without_stacks(tmp_path, unbroken):
    space = merged(unbroken[0], {"search": {"sampler": "random", "early_stopping": "none", "trials": 3}})
    runs = [search_serially(merged(space, {"search": {"stack": n}}), tmp_path / str(n)) for n in (2, 1)]
    assert [record.stack for n in "21" for record in records_of(tmp_path / n)] == [0, 0, 2, None, None, None]
    for name in ("rounds", "trials", "epochs"):
        tables = [getattr(one, name).filter(regex=r"^(?!node|latency|.*seconds)") for one in runs]
        pd.testing.assert_frame_equal(*tables, rtol=1e-4)


def test_a_model_that_cannot_be_stacked_is_searched_as_without_stacks(tmp_path):
    space = blobs(
        tmp_path, model=f"{OWN}:Counting", training={"lr": RATES, "epochs": 1}, search={"trials": 8}
    )
    runs = [search_serially(merged(space, {"search": {"stack": n}}), tmp_path / str(n)) for n in ("auto", 1)]
    assert_same_run(*runs)
    assert "0, 1, 2, 3 train alone: the model or the loss changes" in (tmp_path / "auto/log.txt").read_text()


class Unheard:
    def __getattr__(self, name):
        return lambda *arguments: None


def ledger_of(folder, **changes):
    problem = problem_of(merged(blobs(folder, model={"name": "mlp", "widths": [8]}), changes))
    settings, start = problem.settings, Start(Experiment(Run(folder / "run"), 0))
    plan = Plan(start, settings.search.trials, search_tree(settings, 0))
    waves = Waves(settings, plan, StackRules(problem, problem.open_splits().train))
    return Ledger(settings, plan, Ranking(problem.scorer.search_metric), Unheard(), None, waves), problem


@pytest.mark.parametrize(
    ("changes", "slots", "sizes"),
    [
        ({}, 2, {6: 2}),  # half of the trials, so that TPE learns from them
        ({}, 5, {3: 5}),
        ({"search": {"trials": 24, "sampler": "random"}}, 2, {12: 2}),
        ({"search": {"trials": 24, "stack": 5}}, 3, {5: 3}),
        (
            {"model": {"activation": {"grid": ["relu", "silu"]}, "dropout": {"uniform": [0, 1 / 2]}}},
            2,
            {6: 2},
        ),
        ({"model": {"widths": [{"grid": [4, 8, 16]}]}}, 2, {4: 3}),
        ({"model": {"widths": [{"int": [4, 4000]}]}}, 2, {0: 24}),
        ({"model": {"widths": [1000, 1000]}}, 2, {0: 24}),
        ({"search": {"trials": 2}}, 2, {0: 2}),
        ({"search": {"trials": 24, "stack": 1}}, 2, {0: 24}),
        ({"search": {"trials": 24, "callbacks": "ray.tune:Callback"}}, 2, {0: 24}),
        ({"checkpoints": {"every_samples": 20}}, 2, {0: 24}),
    ],
)
def test_the_stacks_of_the_first_wave(tmp_path, changes, slots, sizes):
    """`sizes` counts the jobs that can start at once, by their trials. 0 stands for a lone trial."""
    ledger, _ = ledger_of(tmp_path, **{"search": {"trials": 24}, "training": {"lr": RATES}} | changes)
    jobs = iter(lambda: ledger.next_work(slots), None)
    assert Counter(len(job.jobs) if isinstance(job, StackJob) else 0 for job in jobs) == sizes


def test_tpe_learns_between_waves(tmp_path):
    training = {"lr": {"loguniform": [1e-9, 1e-1]}, "epochs": 1}
    space = blobs(tmp_path, model={"widths": [8], "name": "mlp"}, training=training)
    trials = search_serially(
        merged(space, {"search": {"trials": 24, "metric": "loss"}}), tmp_path / "run"
    ).trials
    assert trials["training.lr"][12:].median() > 100 * trials["training.lr"][:12].median()


def test_a_stack_that_loses_its_worker_is_tried_again_and_then_goes_on_alone(tmp_path):
    ledger, problem = ledger_of(tmp_path, search={"trials": 3})
    job = ledger.next_work(1)
    assert ledger.record_stack(job, Worker(problem, ledger.plan.start).advance_stack(job))
    for expected in ([StackJob], [Job] * 3):
        Supervisor(ledger).stack_lost([0, 1, 2], WorkerDiagnostics(), is_killed=False)
        jobs = list(iter(lambda: ledger.next_work(1), None))
        assert list(map(type, jobs)) == expected
    assert [job.resume.epoch for job in jobs] == [1, 1, 1]


@pytest.mark.parametrize("value", [0, True, 2.5, "many"])
def test_a_wrong_stack_size_is_refused(tmp_path, value):
    with pytest.raises(InputError, match=r"search\.stack: must be 'auto', or a number of trials"):
        problem_of(blobs(tmp_path, search={"stack": value}))
