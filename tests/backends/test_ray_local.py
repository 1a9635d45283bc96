"""Whole searches through a real local Ray."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from helpers import (
    ROOT,
    assert_same_run,
    blobs,
    command,
    misplaced_energy,
    search_serially,
    showers,
    splits_of,
    write_space,
)
from processes import assert_no_variable_added, launched, noting_variables, offspring, wait_until

import tune_sr
from tune_sr.compression.weights import matrices

pytestmark = pytest.mark.ray

AUDIT = """
import ipaddress, os, sys

def local(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in ("localhost", None, "")

def hook(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not local(host):
        with open(os.environ["AUDIT_LOG"], "a") as log:
            print(event, host, sys.argv[:1], file=log)
        raise PermissionError("blocked")

sys.addaudithook(hook)
with open(os.environ["AUDIT_LOG"] + ".armed", "a") as log:
    print(os.getpid(), file=log)
"""
ISOLATED = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def _under_audit(folder):
    """A prefix and variables: none of Ray's settings, an audit hook, and a namespace with loopback alone."""
    for name in ("home", "hook", "x" * 120):
        (folder / name).mkdir()
    (folder / "hook/sitecustomize.py").write_text(AUDIT)
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {
        "HOME": f"{folder}/home",
        "PYTHONPATH": f"{folder}/hook",
        "AUDIT_LOG": f"{folder}/audit",
        "TMPDIR": f"{folder}/{'x' * 120}",
    }
    isolated = (
        shutil.which("unshare") and not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode
    )
    return ISOLATED if isolated else (), env


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    prefix, env = _under_audit(folder)
    space = showers(
        search={"trials": 4, "concurrency": 2},
        training={"epochs": 3},
        pruning={"sparsity": [0.5, 0.9], "trials": 2},
    )
    listening = set()
    with launched(
        "search",
        write_space(folder / "s.yaml", space),
        prefix=prefix,
        env=env,
        cwd=folder,
    ) as process:
        deadline = time.monotonic() + 300
        while process.poll() is None:
            assert time.monotonic() < deadline, "timed out"
            for one in offspring(process.mark):
                with suppress(psutil.Error, OSError):
                    inodes = {
                        os.readlink(f"/proc/{one.pid}/fd/{fd}") for fd in os.listdir(f"/proc/{one.pid}/fd")
                    }
                    listening |= _listening(one.pid, inodes)
            time.sleep(0.5)
        printed, left = process.stdout.read(), offspring(process.mark)
    assert process.returncode == 0, printed
    return {
        "folder": folder,
        "space": space,
        "printed": printed,
        "left": left,
        "listening": listening,
    }


def _listening(pid, inodes):
    """From the process's own table of sockets, which is that of its network namespace."""
    found = set()
    for table in ("tcp", "tcp6"):
        with open(f"/proc/{pid}/net/{table}") as file:
            for fields in map(str.split, list(file)[1:]):
                if fields[3] == "0A" and f"socket:[{fields[9]}]" in inodes:
                    raw = bytes.fromhex(fields[1].partition(":")[0])
                    address = ipaddress.ip_address(
                        b"".join(raw[n : n + 4][::-1] for n in range(0, len(raw), 4))
                    )
                    found.add(str(getattr(address, "ipv4_mapped", None) or address))
    return found


def test_local_ray_stays_on_loopback_and_leaves_nothing(watched):
    folder = watched["folder"]
    assert len((folder / "audit.armed").read_text().split()) > 4
    assert not (folder / "audit").exists(), (folder / "audit").read_text()
    assert watched["listening"] == {"127.0.0.1"}
    assert not list((folder / "home").glob("*ray*"))
    assert watched["left"] == []


def test_each_saved_model_has_its_reported_metric_and_zeros(watched):
    results, parts = tune_sr.load(watched["folder"] / "runs/s"), splits_of(watched["space"])
    total = results.rounds["nonzero_weights"][0]
    for row, sparsity in zip(results.rounds.itertuples(), (0, 0.5, 0.9), strict=True):
        model = results.model(row.round)
        zeros = sum(int((weight == 0).sum()) for weight in matrices(model).values())
        assert zeros == round(sparsity * total) == total - row.nonzero_weights
        assert misplaced_energy(model, parts.validation) == pytest.approx(row.val_misplaced_energy, rel=1e-5)
        assert misplaced_energy(model, parts.test) == pytest.approx(row.test_misplaced_energy, rel=1e-5)
    for path in (watched["folder"] / "runs/s").rglob("*.pt"):
        assert "model" in torch.load(path, weights_only=True)


def test_the_output_is_plain_and_short(watched):
    lines = watched["printed"].splitlines()
    assert len(lines) < 50 and sum(line.startswith("  trial") for line in lines) == 8
    assert "\x1b" not in watched["printed"] and "WARNING" not in watched["printed"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A folder with s.yaml, and its finished run of one trial at a time."""
    folder = tmp_path_factory.mktemp("unbroken")
    space = showers(
        training={"epochs": 6, "batch_size": 1},
        search={"trials": 4},
        pruning={"sparsity": [0.5], "trials": 2},
        checkpoints={"every_samples": 15},
    )
    path = write_space(folder / "s.yaml", space)
    command("search", path, "--out", folder / "run", env=os.environ | noting_variables(folder))
    return folder


def test_the_driver_adds_no_variable_while_ray_runs(unbroken):
    assert_no_variable_added(unbroken)


def test_one_actor_serves_all_trials_of_a_round(unbroken):
    """With several at a time the count varies: Tune drops a starting actor if another comes free."""
    logs = [path.read_text() for path in (unbroken / "run/experiments/round_0/logs").iterdir()]
    assert len(logs) == 4 and len(set(re.findall(r"process (\d+)", "".join(logs)))) == 1


def test_killed_at_several_points_it_ends_like_an_unbroken_search(tmp_path, unbroken):
    path, out = unbroken / "s.yaml", tmp_path / "run"

    def epochs(name, number):
        record = out / f"experiments/{name}/trials/{number:04}.json"
        return len(json.loads(record.read_text())["epochs"]) if record.exists() else 0

    moments = [
        (signal.SIGINT, lambda process: len(offspring(process.mark)) > 2),  # while Ray starts
        (signal.SIGKILL, lambda _: epochs("round_0", 0) >= 2),
        (signal.SIGKILL, lambda _: (out / "experiments/round_0/result.json").exists()),
        (signal.SIGUSR1, lambda _: epochs("round_1", 0) >= 2),  # which Tune has a use for
    ]
    for number, reached in moments:
        with launched("search", path, "--out", out) as process:
            wait_until(lambda: reached(process), process)  # noqa: B023
            (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
            assert process.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)
            if number != signal.SIGKILL:
                assert "Traceback" not in process.stdout.read()
                wait_until(lambda: not offspring(process.mark), seconds=3)
    with launched("search", path, "--out", out) as process:
        process.stdout.close()
        assert process.wait(200) == 0
    assert_same_run(tune_sr.load(out), tune_sr.load(unbroken / "run"))


def test_trials_that_raise_crash_or_hang_leave_their_cause_stack_and_last_output(tmp_path):
    faults = ["raise", "segfault", "hang"]
    space = blobs(
        tmp_path,
        model={"name": f"{ROOT}/tests/data/own/faulty.py:Faulty", "fault": {"grid": faults}},
        search={"trial_timeout": 1.5, "concurrency": 2},
    )
    done = command("search", write_space(tmp_path / "s.yaml", space), cwd=tmp_path, status=1)
    assert "The first cause, in trial 0 (failed): ZeroDivisionError" in done.stderr
    assert 'faulty.py", line' in done.stderr and "raylet" not in done.stdout + done.stderr
    reasons = tune_sr.load(tmp_path / "runs/s").trials["reason"]
    assert "SIGSEGV" in reasons[1] and "timed out" in reasons[2]
    for number, fault in enumerate(faults):
        log = (tmp_path / f"runs/s/experiments/round_0/logs/trial_{number:04}.txt").read_text()
        assert f"about to {fault}" in log and re.search(r'faulty.py", line \d+,? in forward', log)


WITHOUT_PRIVATE_CALLS = """
import sys, tune_sr
from tune_sr.backends.ray import private
private._find = lambda *names: None
tune_sr.search(sys.argv[1])
"""


def test_without_rays_private_calls_a_search_runs_and_still_contacts_nothing(tmp_path):
    prefix, env = _under_audit(tmp_path)
    space = write_space(tmp_path / "s.yaml", blobs(tmp_path))
    program = [*prefix, sys.executable, "-c", WITHOUT_PRIVATE_CALLS, space]
    subprocess.run(program, cwd=tmp_path, env=env, check=True, timeout=300)
    assert len(tune_sr.load(tmp_path / "runs/s").rounds) == 1
    assert not (tmp_path / "audit").exists(), (tmp_path / "audit").read_text()


def test_two_searches_from_one_program_and_a_users_batch_norm_network_on_dict_batches(tmp_path):
    own = ROOT / "tests/data/own/mine.py"
    space = {
        "task": "classification",
        "data": {"dataset": f"{own}:Stripes"},
        "model": {"name": f"{own}:Net", "broken": {"grid": [True, False]}},
        "training": {"epochs": 3, "batch_size": 8, "lr": 0.01},
        "search": {"concurrency": 1},
    }
    program = (
        "import os, ray, tune_sr\nbefore = dict(os.environ)\nfor more in ({}, {'pruning': "
        "{'sparsity': [0.5]}}):\n"
    )
    program += (
        f"    tune_sr.search({space!r} | more)\nassert not ray.is_initialized() and 'RAY_AUTH_TOKEN' not "
        "in os.environ"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=300)
    results = tune_sr.load(tmp_path / "runs/space")
    assert results.trials["status"].tolist() == ["failed", "complete", "complete"]
    assert results.rounds["sparsity"][1] == pytest.approx(0.5, abs=1e-3)
    assert results.rounds["test_accuracy"][1] > 0.8
    reference = search_serially(space | {"pruning": {"sparsity": [0.5]}}, tmp_path / "serial")
    torch.testing.assert_close(results.model(1).state_dict(), reference.model(1).state_dict())


def test_rays_mlflow_callback_gets_one_run_for_each_trial(tmp_path):
    from mlflow import MlflowClient

    store = f"sqlite:///{tmp_path}/mlflow.db"
    (tmp_path / "mine.py").write_text(
        "from ray.air.integrations.mlflow import MLflowLoggerCallback\n"
        f"def make_callback():\n    return MLflowLoggerCallback({store!r}, experiment_name='calo')\n"
    )
    space = blobs(
        tmp_path,
        training={"lr": {"grid": [0.01, 1e30]}, "optimizer": "sgd"},
        search={"callbacks": "mine.py:make_callback", "concurrency": 2},
        pruning={
            "sparsity": [0.5],
            "trials": 3,
            "scout_epochs": 1,
            "training": {"lr": {"uniform": [0.01, 0.02]}},
        },
    )
    command("search", write_space(tmp_path / "s.yaml", space), cwd=tmp_path)
    results, client = tune_sr.load(tmp_path / "runs/s"), MlflowClient(store)
    runs = {
        run.info.run_name: run
        for run in client.search_runs([client.get_experiment_by_name("calo").experiment_id])
    }
    assert len(runs) == len(results.trials) == 5
    for _, trial in results.trials.iterrows():
        run = runs[f"round_{trial['round']}.trial_{trial['trial']}"]
        assert run.info.status == {"complete": "FINISHED", "diverged": "FAILED"}[trial["status"]]
        assert (int(run.data.params["round"]), float(run.data.params["training/lr"])) == (
            trial["round"],
            trial["training.lr"],
        )
        epochs = results.epochs.query(f"round == {trial['round']} and trial == {trial['trial']}")
        curve = {
            (point.step, point.value) for point in client.get_metric_history(run.info.run_id, "val_loss")
        }
        assert curve == set(zip(epochs["epoch"], epochs["val_loss"], strict=True))


def test_a_search_works_under_uv_run_in_a_large_folder(tmp_path):
    uv = shutil.which("uv", path=f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
    if not uv:
        pytest.skip("needs uv")
    with (tmp_path / "large.bin").open("wb") as file:
        file.truncate(600 * 2**20)
    space = write_space(tmp_path / "s.yaml", blobs(tmp_path, search={"trials": 1}))
    launcher = [uv, "run", "--offline", "--no-project", "--python", sys.executable]
    search = [sys.executable, "-m", "tune_sr", "search", space, "--out", "run"]
    subprocess.run([*launcher, *search], cwd=tmp_path, check=True, timeout=300)
    assert len(tune_sr.load(tmp_path / "run").rounds) == 1
