"""Submit the SLURM recipe of docs/clusters.md to two nodes, cancel it in mid-search, and submit it again.

Each node has namespaces of its own, and a host name that SLURM does not know. Needs root, iproute2, and
Debian's slurmctld, slurmd and slurm-client.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from common import ROOT, TINY, timed, write_space
from hosts import BIN, HEAD, WORKER, two_hosts

import tune_sr

CONFIGURATION = """
ClusterName=trial
SlurmctldHost=first-host({head})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=n1 NodeAddr={head} CPUs=1
NodeName=n2 NodeAddr={worker} CPUs=1
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""
# `symmetric-run` ends with `ray stop`, which ends anybody's Ray. This stand-in ends its own node's alone.
RAY = """#!{python}
import os, sys, psutil
if sys.argv[1] != "stop":
    os.execv("{ray}", sys.argv)
for process in psutil.process_iter(["name", "environ"]):
    is_ours = (process.info["environ"] or {{}}).get("SCRATCH") == "{folder}"
    if is_ours and process.info["name"] in ("raylet", "gcs_server"):
        process.terminate()
"""


def logs(folder: Path) -> str:
    return "\n".join(path.read_text() for path in sorted(folder.glob("*.out")))


def wait_until(condition: Callable[[], object], folder: Path) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(logs(folder))
        time.sleep(0.5)


def start_slurm(folder: Path, stack: ExitStack) -> list[str]:
    """Returns what goes before SLURM's commands."""
    head, worker = two_hosts(folder, stack)
    (folder / "slurm.conf").write_text(CONFIGURATION.format(head=HEAD, worker=WORKER, folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but slurmd would look for one
    for name in ("spool-n1", "spool-n2"):
        (folder / name).mkdir()
    (folder / "ray").write_text(RAY.format(python=sys.executable, ray=BIN / "ray", folder=folder))
    (folder / "ray").chmod(0o755)
    os.environ.update(SLURM_CONF=f"{folder}/slurm.conf", PATH=f"{folder}:{BIN}:{os.environ['PATH']}")
    os.environ.update(SCRATCH=str(folder), RAY_TMPDIR=f"{folder}/t", TUNE_SR_CACHE=f"{folder}/cache")
    for place, (network, host, daemon) in enumerate(
        [
            (head, "first-host", "slurmctld -Di"),
            (head, "first-host", "slurmd -D -N n1"),
            (worker, "second-host", "slurmd -D -N n2"),
        ]
    ):
        apart = ["ip", "netns", "exec", network, "unshare", "--uts", "--pid", "--fork", "--mount-proc"]
        log = stack.enter_context((folder / f"daemon-{place}.out").open("w"))
        subprocess.Popen([*apart, "sh", "-c", f"hostname {host}; {daemon}; :"], stdout=log, stderr=log)
    return ["ip", "netns", "exec", head]


def main(folder: Path, stack: ExitStack) -> None:
    on_head, run = start_slurm(folder, stack), folder / "runs/calo"
    wait_until(
        lambda: b"2 idle" in subprocess.run([*on_head, "sinfo", "-o", "%D %T"], capture_output=True).stdout,
        folder,
    )
    recipe = re.search(
        r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL
    )
    (folder / "job.sh").write_text(recipe[1])
    values = {"training": {"epochs": 30}, "search": {"trials": 4}, "pruning": {"rounds": 1, "trials": 4}}
    write_space(folder / "space.yaml", values | {"data": TINY})
    submit = [*on_head, "sbatch", "--parsable", "--nodes=2", "--cpus-per-task=1"]

    job = timed([*submit, "job.sh"], cwd=folder)[1].strip()
    wait_until((run / "experiments/round_0/result.json").exists, folder)
    timed([*on_head, "scancel", job])
    wait_until(lambda: not timed([*on_head, "squeue", "--noheader"])[1], folder)
    assert not (run / "lock.json").exists() and not (run / "finished.json").exists(), logs(folder)

    status = subprocess.run([*submit, "--wait", "job.sh"], cwd=folder).returncode
    assert status == 0 and (run / "finished.json").exists(), logs(folder)
    assert tune_sr.load(run).trials["node"].str.partition("-host")[0].nunique() == 2
    print("The cancelled job released its lock. The next finished the search, with trials on both nodes.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, ExitStack() as cleanups:
        main(Path(scratch), cleanups)
