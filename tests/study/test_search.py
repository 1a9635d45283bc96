"""The ledger's decisions, on made-up learning curves."""

import math

import pytest
from helpers import problem_of, showers

from tune_sr import SearchError
from tune_sr.cli.progress import Terminal
from tune_sr.spec.distributions import Range
from tune_sr.spec.space import search_tree, trial_count
from tune_sr.store.records import Config, EpochRow, Status, TrialRecord
from tune_sr.store.run import Experiment, Run
from tune_sr.study.journal import Journal
from tune_sr.study.search import asha, sampler
from tune_sr.study.search.ledger import Ledger
from tune_sr.study.search.plan import Plan
from tune_sr.study.search.ranking import Ranking
from tune_sr.study.search.stalls import Supervisor
from tune_sr.training.job import Report, Start, WorkerDiagnostics

UNUSED = {"lr": 0, "nonzero_weights": 0, "train_seconds": 0, "val_seconds": 0, "epoch_seconds": 0}


def ledger_of(folder, first=None, **changes):
    problem, run = problem_of(showers(**changes)), Run(folder)
    settings = problem.settings
    plan = Plan(Start(Experiment(run, 0)), trial_count(settings, 0), search_tree(settings, 0), first)
    journal = Journal(run, settings, problem.summary, Terminal())
    return Ledger(settings, plan, Ranking(problem.scorer.search_metric), journal)


def play(ledger, job, curve, last=Status.COMPLETE, seconds=0.0):
    for epoch, value in enumerate(curve, 1):
        checkpoint = ledger.plan.experiment.save_checkpoint(job.number, epoch, 0, b"weights")
        row = EpochRow(epoch=epoch, val={"misplaced_energy": value}, eligible=True, **UNUSED)
        status = last if epoch == len(curve) else Status.RUNNING
        if not ledger.record(job.number, Report(status, row=row, checkpoint=checkpoint, seconds=seconds)):
            break
    return ledger.records[job.number]


def test_the_best_epoch_wins_and_a_broken_trial_never_does(tmp_path):
    ledger = ledger_of(tmp_path, search={"trials": 4, "early_stopping": "none"}, training={"epochs": 4})
    play(ledger, ledger.next_job(), [0.5, 0.4, 0.3, 0.3])
    winner = play(ledger, ledger.next_job(), [0.9, 0.2, 0.8, 0.9])
    for status in (Status.DIVERGED, Status.FAILED):
        job = ledger.next_job()
        play(ledger, job, [0.01], last=Status.RUNNING)
        ledger.record(job.number, Report(status, "why"))
    assert ledger.winner() is winner
    assert [checkpoint.epoch for checkpoint in winner.checkpoints] == [2, 4]
    assert len(list(tmp_path.rglob("trial_0001*.pt"))) == 2
    assert not ledger.has_work()


def test_asha_stops_the_worse_half_after_a_quarter_and_ignores_diverged_trials(tmp_path):
    ledger = ledger_of(tmp_path, search={"trials": 7}, training={"epochs": 16})
    assert asha.rungs(ledger.settings.search.early_stopping, 16) == [4, 8]
    for _ in range(2):
        job = ledger.next_job()
        play(ledger, job, [0.001] * 4, last=Status.RUNNING)
        ledger.record(job.number, Report(Status.DIVERGED, "why"))
    curves = [[0.5] * 16, [0.6] * 16, [0.7] * 16, [0.4] * 16, [0.9] * 3 + [0.45] * 13]
    assert [len(play(ledger, ledger.next_job(), curve).epochs) for curve in curves] == [16, 16, 4, 16, 16]


def test_the_time_budget_stops_trials_and_survives_a_relaunch(tmp_path):
    changes = {"search": {"trials": 9, "time_budget": 50}, "training": {"epochs": 5}}
    ledger = ledger_of(tmp_path, **changes)
    record = play(ledger, ledger.next_job(), [0.5] * 5, seconds=60)
    assert (record.status, len(record.epochs), record.reason) == ("stopped", 1, "the time budget was spent")
    assert ledger.next_job() is None
    assert not ledger_of(tmp_path, **changes).has_work()


def test_tpe_homes_in_and_keeps_away_from_divergence(tmp_path):
    def late_rates(name):
        ledger = ledger_of(
            tmp_path / name,
            search={"trials": 40, "sampler": name},
            training={"epochs": 1, "lr": {"loguniform": [1e-6, 1e2]}},
        )
        while job := ledger.next_job():
            exponent = math.log10(job.training.lr)
            if exponent > -1:
                ledger.record(job.number, Report(Status.DIVERGED, "why"))
            else:
                play(ledger, job, [abs(exponent + 4)])
        return [abs(math.log10(record.config.training["lr"]) + 4) for record in ledger.records.values()][20:]

    guided, blind = late_rates("tpe"), late_rates("random")
    assert len(set(guided)) == len(set(blind)) == 20
    assert sum(guided) < 0.6 * sum(blind)


def test_a_grid_starts_at_the_previous_winner_and_repeats_nothing(tmp_path):
    training = {"lr": {"choice": [0.1, 0.2]}, "epochs": {"int": [1, 3]}}
    ledger = ledger_of(
        tmp_path,
        Config(model={}, training={"lr": 0.2, "epochs": 2}),
        search={"trials": None, "sampler": "grid"},
        training=training,
    )
    drawn = [(job.training.lr, job.training.epochs) for job in iter(ledger.next_job, None)]
    assert drawn[0] == (0.2, 2)
    assert sorted(drawn) == [(lr, epochs) for lr in (0.1, 0.2) for epochs in (1, 2, 3)]


def test_a_conditional_space_draws_only_the_active_values():
    optimizer = {"choice": ["adam", {"name": "sgd", "momentum": {"uniform": [0.8, 0.99]}}]}
    tree = search_tree(problem_of(showers(training={"optimizer": optimizer, "lr": 1})).settings, 1)
    points = [sampler.suggest(tree, {}, [], "tpe", seed) for seed in range(12)]
    assert {(point["training.optimizer"], len(point)) for point in points} == {(0, 1), (1, 2)}


def test_a_lost_worker_is_retried_but_not_for_ever(tmp_path):
    ledger = ledger_of(tmp_path, search={"trials": 1}, training={"epochs": 5})
    play(ledger, ledger.next_job(), [0.5, 0.4], last=Status.RUNNING)
    for _ in range(3):
        Supervisor(ledger).worker_died(0, WorkerDiagnostics(cause="gone"))
        assert ledger.next_job().resume.epoch == 2
    Supervisor(ledger).worker_died(0, WorkerDiagnostics(cause="gone"))
    assert (ledger.records[0].status, ledger.next_job()) == ("failed", None)


def test_a_storage_fault_is_not_the_trials(tmp_path):
    ledger = ledger_of(tmp_path)
    with pytest.raises(SearchError, match="disk full"):
        ledger.record(ledger.next_job().number, Report(Status.FAILED, "disk full", fatal=True))
    assert ledger.plan.experiment.trial(0).status == "running"


def test_the_first_wave_is_spread_evenly(tmp_path):
    training = {"lr": {"loguniform": [1e-8, 1]}, "batch_size": {"int": [1, 16]}}
    ledger = ledger_of(tmp_path, search={"trials": 16}, training=training)
    _, *wave = [job.training for job in iter(ledger.next_job, None)]  # the first takes the middle
    assert len({int(2 * math.log10(one.lr)) for one in wave}) == len({one.batch_size for one in wave}) == 15


def test_the_sampler_keeps_away_from_running_trials():
    tree = {"x": Range(("x",), 0, 1)}

    def seen(number, x, score):
        status = Status.RUNNING if score is None else Status.COMPLETE
        record = TrialRecord(
            number=number, point={"x": x}, config=Config(model={}, training={}), status=status
        )
        return sampler.Observation(record, score, is_final=True)

    ended = [seen(n, n / 30, min(abs(n - 6), abs(n - 24))) for n in range(31)]
    running = [seen(31 + n, 0.18 + 0.005 * n, None) for n in range(8)]
    alone, told = (
        [sampler.suggest(tree, {}, history, "tpe", seed)["x"] for seed in range(12)]
        for history in (ended, ended + running)
    )
    assert sum(0.16 < x < 0.24 for x in alone) > 6 and not any(0.16 < x < 0.24 for x in told)


def test_against_costs_a_small_network_is_not_stopped_for_being_small(tmp_path):
    ledger = ledger_of(tmp_path, search={"trials": 6}, training={"epochs": 8})
    sizes = [1000, 900, 10, 20, 950, 5]
    ledger = Ledger(
        *(ledger.settings, ledger.plan, Ranking(ledger._ranking._metric, ["parameters"]), ledger.observer),
        measure=lambda experiment, record, checkpoint, names: {"parameters": sizes[record.number]},
    )
    played = [play(ledger, ledger.next_job(), [value] * 8) for value in (0.1, 0.2, 0.8, 0.9, 0.3, 0.95)]
    assert [len(record.epochs) for record in played] == [8, 8, 8, 2, 2, 8]
