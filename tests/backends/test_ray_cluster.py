"""Searches on one shared cluster: a head without CPUs and two workers."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flaky_s3 import SECRET
from helpers import ROOT, assert_same_run, blobs, command, merged, search_serially, showers, write_space
from packaging.version import Version
from processes import assert_no_variable_added, launched, noting_variables, offspring, wait_until

import tune_sr
from tune_sr.backends.ray.local import private_variables
from tune_sr.store.lock import locked
from tune_sr.store.run import Run

pytestmark = pytest.mark.ray


class Nodes:
    def __init__(self, folder):
        self.folder, self.env = Path(folder), dict(os.environ) | private_variables()
        self.host = subprocess.Popen(
            [sys.executable, Path(__file__).parents[1] / "cluster_host.py", folder],
            env=self.env | {"LAUNCH_MARK": folder, "SPT_NOENV": "1", "AWS_EC2_METADATA_DISABLED": "true"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address = self.host.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")

    def tell(self, line):
        print(line, file=self.host.stdin, flush=True)
        assert self.host.stdout.readline() == "done\n"

    def search(self, folder, space, *arguments, env=None, **options):
        path = write_space(folder / "s.yaml", space)
        return command(
            "search",
            path,
            "--address",
            self.address,
            *arguments,
            cwd=folder,
            env=self.env | (env or {}),
            **options,
        )


@pytest.fixture(scope="module")
def nodes():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Nodes(folder)
        yield cluster
        cluster.host.communicate(timeout=120)
        for process in offspring(folder):
            process.kill()


def test_a_run_on_s3_is_searched_read_and_locked(nodes, s3, tmp_path, run_cli):
    bucket, variables = s3.bucket, s3.variables
    own = shutil.copytree(ROOT / "tests/data/own", tmp_path / "own")
    space, out = blobs(tmp_path, model={"name": f"{own}/mine.py:Net"}, pruning={"rounds": 1}), "s3://runs/a b"
    printed = nodes.search(tmp_path, space, "--out", out, env=variables | noting_variables(tmp_path))
    assert_no_variable_added(tmp_path)
    shutil.rmtree(own)
    assert tune_sr.load(out).rounds["sparsity"].round(2).tolist() == [0, 0.5]
    assert "50.0%" in run_cli("compare", out)
    run_cli("predict", out, "--input", tmp_path / "blobs.npz", "--output", tmp_path / "p.root")
    run_cli("export", out, "--output", tmp_path / "m.onnx")
    stored = {item.key: item.get()["Body"].read() for item in bucket.objects.all()}
    assert "a b/report.html" in stored and not [key for key in stored if "staging/" in key or "lock" in key]
    secrets = (SECRET, nodes.env["RAY_AUTH_TOKEN"])
    assert not [
        s for s in secrets if s.encode() in b"".join(stored.values()) or s in printed.stdout + printed.stderr
    ]
    logs = [path for path in nodes.folder.rglob("logs/*") if path.is_file()]
    assert logs and not [path for path in logs if SECRET.encode() in path.read_bytes()]
    with locked(Run(out)), pytest.raises(tune_sr.InputError, match="in use"), locked(Run(out)):
        pass


def test_mistakes_about_the_cluster_are_refused_at_once(nodes, tmp_path):
    def refusal(space, *arguments, **options):
        return nodes.search(tmp_path, space, *arguments, status=2, timeout=60, **options).stderr

    last_line = refusal(showers(), env={"RAY_AUTH_TOKEN": "0" * 64}).splitlines()[-1]
    older = Version(version("ray")) < Version("2.61")  # these may not tell a wrong token from other failures
    assert "refuses this token" in last_line or (older and "with its token" in last_line)
    assert "1 CPUs and 0 GPUs" in refusal(showers(resources={"gpus": 1}))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal(showers(), "--address", f"127.0.0.1:{closed.getsockname()[1]}")


def test_storage_that_the_nodes_do_not_share_is_refused(nodes, tmp_path):
    (tmp_path / "private").mkdir()
    private = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none private && exec "$@"', "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*private, "true"], cwd=tmp_path, capture_output=True).returncode
    ):
        pytest.skip("needs a mount namespace")
    path, env = write_space(tmp_path / "s.yaml", showers()), nodes.env | {"RAY_ADDRESS": nodes.address}
    with launched("search", path, "--out", "private/run", prefix=private, env=env, cwd=tmp_path) as process:
        assert "does not share" in process.communicate(timeout=60)[0]
    assert process.returncode == 2


@pytest.mark.parametrize("workers", [2, 3])
def test_several_workers_match_one(nodes, tmp_path, workers):
    if workers == 2:  # 28 events: the last batch has one, and most events have an empty last layer
        space = showers(
            training={"batch_size": 3, "optimizer": "sgd", "lr": 0.5},
            search={"trials": 1},
            pruning={"rounds": 1, "trials": 1, "gradual": 0.5},
        )
    else:
        space = blobs(
            tmp_path,
            training={"batch_size": 41, "optimizer": "sgd", "clip_norm": 1},
            search={"metric": "roc_auc"},
        )
    sizes = {"1": 999, str(workers): space["training"]["batch_size"]}
    nodes.search(
        tmp_path,
        merged(space, {"resources": {"workers": workers, "cpus": 0.5}, "training": {"batch_size": sizes}}),
    )
    team, alone = tune_sr.load(tmp_path / "runs/s"), search_serially(space, tmp_path / "alone")
    pd.testing.assert_frame_equal(
        *(one.epochs.drop(columns="train_seconds") for one in (team, alone)), rtol=1e-4
    )
    for number in alone.rounds["round"]:
        torch.testing.assert_close(
            team.model(number).state_dict(), alone.model(number).state_dict(), rtol=1e-3, atol=1e-5
        )


def test_several_workers_train_and_log_by_own_steps_as_one_does(nodes, tmp_path):
    steps = ROOT / "tests" / "data" / "own" / "steps.py"
    step = {"grid": ["training_step", {"name": f"{steps}:with_terms", "strength": 0.1}]}
    space = blobs(tmp_path, model={"name": f"{steps}:Alike", "monitor": "val_loss"})
    space["training"] |= {"batch_size": 83, "step": step}  # one worker has no event in the last batch
    nodes.search(tmp_path, merged(space, {"resources": {"workers": 2, "cpus": 0.5}}))
    team, alone = tune_sr.load(tmp_path / "runs/s"), search_serially(space, tmp_path / "alone")
    assert team.epochs[["train_label", "train_fit", "val_size"]].count().tolist() == [4, 2, 2]
    tables = (one.epochs.filter(regex="^(?!.*seconds)") for one in (team, alone))
    pd.testing.assert_frame_equal(*tables, rtol=1e-4)


def test_several_workers_learn_the_widths_that_one_does(nodes, tmp_path):
    space = blobs(
        tmp_path, training={"epochs": 3, "batch_size": 28, "optimizer": "sgd"}, quantization="learned"
    )
    space["model"] = {"name": "mlp", "widths": [8]}
    nodes.search(tmp_path, merged(space, {"resources": {"workers": 2, "cpus": 0.5}}))
    team, alone = tune_sr.load(tmp_path / "runs/s"), search_serially(space, tmp_path / "alone")
    pd.testing.assert_frame_equal(
        *(one.epochs.drop(columns="train_seconds") for one in (team, alone)), rtol=0.02
    )


def test_stacks_spread_over_the_nodes_and_keep_their_processes_between_waves(nodes, tmp_path):
    search = {"trials": 12, "stack": 3, "concurrency": None, "sampler": "random", "early_stopping": "none"}
    space = blobs(tmp_path, training={"lr": {"loguniform": [1e-3, 1e-1]}, "epochs": 3}, search=search)
    nodes.search(tmp_path, space)
    results, out = tune_sr.load(tmp_path / "runs/s"), tmp_path / "runs/s/experiments/round_0"
    assert results.trials["node"].value_counts().tolist() == [6, 6]
    assert len({re.search(r"process \d+", path.read_text())[0] for path in out.glob("logs/*.txt")}) == 2
    assert_same_run(results, search_serially(space, tmp_path / "serial", publish=True))


def test_a_killed_nodes_trial_goes_on_elsewhere_and_a_new_node_is_used(nodes, tmp_path):
    """Each worker trains slowly until the test has seen three nodes at work."""
    (tmp_path / "slow.py").write_text(
        "import os, time, torch\ndef loss(logits, labels):\n"
        f"    time.sleep(0 if os.path.exists({str(tmp_path / 'go')!r}) else 0.2)\n"
        "    return torch.nn.functional.cross_entropy(logits, labels)\n"
    )
    training = {
        "epochs": 150,
        "batch_size": 84,
        "loss": f"{tmp_path}/slow.py:loss",
        "lr": {"grid": [1e-4, 2e-4, 3e-4]},
    }
    space, out = (
        blobs(tmp_path, 100, training=training, search={"concurrency": None, "early_stopping": "none"}),
        tmp_path / "run",
    )
    seen = {}

    def at_work():
        for path in out.glob("experiments/round_0/trials/????.json"):
            if (record := json.loads(path.read_text()))["node"]:
                seen.setdefault(record["node"], record["number"])
        return len(seen)

    with launched(
        "search",
        write_space(tmp_path / "s.yaml", space),
        "--out",
        out,
        "--address",
        nodes.address,
        env=nodes.env,
    ) as process:
        wait_until(lambda: at_work() == 2, process)
        victim, number = next(iter(seen.items()))
        nodes.tell(f"kill {victim.rpartition('-')[2]}")
        nodes.tell("add")
        wait_until(lambda: at_work() == 3, process)
        (tmp_path / "go").touch()
        printed = process.communicate(timeout=200)[0]
    assert process.returncode == 0 and f"trial {number} lost its worker" in printed, printed
    results = tune_sr.load(out)
    assert results.trials["status"].tolist() == ["complete"] * 3 and results.trials["node"][number] != victim
    np.testing.assert_allclose(
        results.epochs["val_loss"], search_serially(space, tmp_path / "alone").epochs["val_loss"], rtol=1e-4
    )
    log = (out / f"experiments/round_0/logs/trial_{number:04}.txt").read_text()
    assert log.count("peak memory") == 150  # no recorded epoch ran twice
    assert len(list(nodes.folder.glob("cache_3/*/meta.json"))) == 2  # the inputs and the labels, once


FROM_A_SCRIPT = """
import sys
import numpy as np
import torch
from torch import nn
import tune_sr

torch.manual_seed(0)

class Net(nn.Linear):
    pass

x = np.random.default_rng(0).normal(size=(200, 3))
space = {
    "task": "regression",
    "data": {"inputs": x, "targets": x.sum(1), "weight": x[:, 0] ** 2},
    "model": Net(3, 1),
    "training": {"epochs": 10, "lr": 0.3, "loss": lambda output, target: (output - target) ** 2},
}
assert type(tune_sr.search(space, "run", address=sys.argv[1]).model()) is Net
"""


def test_a_scripts_objects_and_arrays_reach_the_nodes(nodes, tmp_path):
    script = [sys.executable, "-c", FROM_A_SCRIPT, nodes.address]
    subprocess.run(script, cwd=tmp_path, env=nodes.env, check=True, timeout=300)
    weight = tune_sr.load(tmp_path / "run").model().weight
    torch.testing.assert_close(weight, torch.ones(1, 3), atol=0.3, rtol=0)
