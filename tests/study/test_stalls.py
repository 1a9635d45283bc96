"""Trials that hang or crash, and signals, as far as they need no Ray."""

import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import ROOT, Interrupted, assert_same_run, blobs, merged, search_serially
from processes import wait_until

import tune_sr
from tune_sr.backends.serial import SerialBackend
from tune_sr.cli.progress import Terminal
from tune_sr.store.run import Run
from tune_sr.study.launch import launch
from tune_sr.study.search.stalls import Supervisor
from tune_sr.study.space import load_space
from tune_sr.training.job import WorkerDiagnostics
from tune_sr.training.worker import Worker

FAULTY = f"{ROOT}/tests/data/own/faulty.py:Faulty"
SEEN = WorkerDiagnostics(stack="Stack: in forward\n", printed="last words")


class Stalling(SerialBackend):
    """A backend that reports made-up stalls, as one that watches its workers would."""

    def __init__(self, stalls):
        """`stalls` maps a trial and its number of epochs to the seconds of each stall at that point."""
        super().__init__()
        self.stalls = stalls

    def run_trials(self, problem, lease, ledger):
        while job := ledger.next_job():
            worker = Worker(problem, ledger.plan.start)
            while not self._is_ended(ledger, job.number) and ledger.record(job.number, worker.advance(job)):
                pass

    def _is_ended(self, ledger, number):
        stalls = self.stalls.get((number, len(ledger.records[number].epochs)), [])
        supervisor = Supervisor(ledger)
        while stalls:
            seen = replace(SEEN, stalled=stalls.pop(0))
            if seen.stalled >= supervisor.patience(number) and supervisor.must_kill(number, seen):
                supervisor.worker_killed(number, seen)
                return True
        return False


def stalled(tmp_path, stalls, **search):
    space = blobs(tmp_path, training={"lr": {"grid": [0.01, 0.02]}}, search=search)
    with Terminal() as terminal:
        launch(load_space(space), Run(tmp_path / "run"), Stalling(stalls), terminal, publish=False)
    return tune_sr.load(tmp_path / "run").trials


def test_a_trial_that_times_out_is_tried_once_more(tmp_path):
    trials = stalled(tmp_path, {(0, 0): [4, 6], (0, 1): [6], (1, 1): [6, 6]}, trial_timeout=5)
    assert trials["status"].tolist() == ["complete", "failed"]
    assert "timed out: it made no progress for 6 s" in trials["reason"][1]
    log = (tmp_path / "run/experiments/round_0/logs/trial_0001.txt").read_text()
    assert "last words" in log and "in forward" in log


def test_the_budget_ends_a_stalled_trial_and_keeps_its_best_epoch(tmp_path):
    trials = stalled(tmp_path, {(0, 0): [31]}, time_budget=20)
    assert trials["status"].tolist() == ["failed", "stopped"]
    assert "the time budget was spent, and it made no progress for 31 s" in trials["reason"][0]


def test_without_a_limit_a_stall_is_warned_of_once_with_its_stack(tmp_path, capsys):
    assert set(stalled(tmp_path, {(0, 0): [40], (1, 0): [15, 25, 500]})["status"]) == {"complete"}
    printed = capsys.readouterr().out
    assert printed.count("no progress") == 1 and "trial 1 has made no progress for 25 s" in printed
    assert "in forward" in printed


def test_timeouts_and_budgets_may_change_between_launches(tmp_path):
    space = blobs(tmp_path, search={"time_budget": 1000})
    with pytest.raises(Interrupted):
        search_serially(space, tmp_path / "run", stop_after=1)
    changed = merged(space, {"search": {"time_budget": 2000, "trial_timeout": 30}})
    assert_same_run(search_serially(changed, tmp_path / "run"), search_serially(space, tmp_path / "whole"))


def test_an_exit_in_a_model_fails_its_trial_with_the_reason(tmp_path):
    space = blobs(tmp_path, model={"name": FAULTY, "fault": {"grid": ["exit", None]}})
    trials = search_serially(space, tmp_path / "run").trials
    assert trials["status"].tolist() == ["failed", "complete"]
    assert trials["reason"][0] == "SystemExit: no calibration"


@pytest.mark.parametrize("fault", ["hang", "segfault", "exit"])
def test_a_model_that_fails_at_its_first_call_does_not_take_the_driver_along(tmp_path, capsys, fault):
    space = blobs(
        tmp_path, model={"name": FAULTY, "fault": fault, "at_once": True}, search={"trial_timeout": 0.5}
    )

    class NoTrials(SerialBackend):
        def run_trials(self, *arguments):
            raise Interrupted

    with Terminal() as terminal, pytest.raises(Interrupted):
        launch(load_space(space | {"pruning": {"rounds": 1}}), Run(tmp_path / "run"), NoTrials(), terminal)
    assert "the model hangs or ends its process" in capsys.readouterr().out


HOLDING_THE_LOCK = """
import pathlib, sys, time
from tune_sr.cli import main, search
from tune_sr.store.lock import locked
from tune_sr.store.run import Run

def hold(arguments):
    with locked(Run(arguments.out)):
        while not pathlib.Path("done").exists():
            print("at work")
            time.sleep(0.01)

search.main = hold
sys.exit(main.entry())
"""


def holding(folder, *prefix):
    """The command, with a search that only holds its lock and prints."""
    command = [*prefix, sys.executable, "-c", HOLDING_THE_LOCK, "search", "s.yaml", "--out", "run"]
    process = subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    wait_until((folder / "run/lock.json").exists, process)
    return process


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_batch_systems_signal_releases_the_lock(tmp_path, number):
    with holding(tmp_path, "env", "--default-signal") as process:
        process.send_signal(number)
        assert "Interrupted" in process.communicate(timeout=30)[0]
    assert process.returncode == 128 + number and not (tmp_path / "run/lock.json").exists()


def test_under_nohup_a_search_outlives_its_terminal(tmp_path):
    with holding(tmp_path, "nohup") as process:
        process.send_signal(signal.SIGHUP)
        process.stdout.close()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        (tmp_path / "done").touch()
    assert process.returncode == 0
