"""A search on two `ray start` hosts in separate network namespaces, with s3:// storage.

The worker cannot see the data files, the user's code, this package's source or the driver's cache.
Needs root, iproute2 and the test extra. With ray[default] installed, it submits the search as a Ray job.
"""

import importlib.util
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from common import ROOT, SEARCH, TINY, timed, write_space

HEAD, WORKER = "10.213.0.1", "10.213.0.2"  # they exist inside the two namespaces alone
BIN = Path(sys.executable).parent


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


def end(namespace: str) -> None:
    for process in subprocess.run(
        ["ip", "netns", "pids", namespace], capture_output=True, text=True
    ).stdout.split():
        with suppress(psutil.Error):
            psutil.Process(int(process)).kill()
    ip("netns", "delete", namespace)


def two_hosts(folder: Path, stack: ExitStack) -> tuple[str, str]:
    """The namespaces of HEAD and WORKER. It sets the variables with which Ray contacts nothing else."""
    head, worker = (f"tune-sr-{role}-{os.getpid()}" for role in ("head", "worker"))
    for name in (head, worker):
        ip("netns", "add", name)
        stack.callback(end, name)
    ip("-n", head, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", worker)
    for name, address in ((head, HEAD), (worker, WORKER)):
        ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
        for device in ("lo", "wire"):
            ip("-n", name, "link", "set", device, "up")
    # Ray then asks no metadata address.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=str(folder), RAY_USAGE_STATS_ENABLED="0", AWS_EC2_METADATA_DISABLED="true")
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9/"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # Linux's default: 0 allows one node only
    return head, worker


def main(folder: Path, stack: ExitStack) -> None:
    head, worker = two_hosts(folder, stack)
    private = folder / "private"
    private.mkdir()
    (private / "own.py").write_text(
        "def loss(predicted, truth):\n    return (predicted - truth).abs().mean()\n"
    )
    values = {
        "training": {"epochs": 3, "loss": "own.py:loss"},
        "search": {"trials": 3},
        "pruning": {"rounds": 1, "trials": 2},
    }
    space = write_space(
        private / "space.yaml",
        values | {"data": {side: shutil.copy(path, private) for side, path in TINY.items()}},
    )
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    keys = [
        "AWS_ACCESS_KEY_ID=testing",
        "AWS_SECRET_ACCESS_KEY=testing",
        f"AWS_ENDPOINT_URL=http://{HEAD}:5000",
        "AWS_DEFAULT_REGION=us-east-1",
    ]
    on_head = ["ip", "netns", "exec", head, "env", *keys, f"TUNE_SR_CACHE={private}/cache"]
    hidden = [
        "sh",
        "-c",
        'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"',
        "sh",
        private,
        ROOT / "tune_sr",
    ]
    on_worker = ["ip", "netns", "exec", worker, *hidden, "env", f"TUNE_SR_CACHE={folder}/worker-cache"]
    start = [BIN / "ray", "start", "--object-store-memory=200000000"]
    subprocess.Popen(
        [*on_head, BIN / "moto_server", "-H", HEAD, "-p", "5000"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    timed(
        [*on_head, *start, "--head", "--num-cpus=0", f"--node-ip-address={HEAD}", f"--temp-dir={folder}/ray"]
    )
    timed([*on_worker, *start, f"--address={HEAD}:6379", "--num-cpus=2", f"--node-ip-address={WORKER}"])
    time.sleep(2)
    timed([*on_head, sys.executable, "-c", "import boto3; boto3.client('s3').create_bucket(Bucket='runs')"])
    if importlib.util.find_spec("aiohttp_cors"):
        print("Through ray job submit:")
        submit = [BIN / "ray", "job", "submit", "--address=http://127.0.0.1:8265", "--"]
        seconds, printed = timed([*on_head, *submit, *SEARCH, space, "--out", "s3://runs/hosts"])
    else:
        seconds, printed = timed(
            [*on_head, *SEARCH, space, "--out", "s3://runs/hosts", "--address", f"{HEAD}:6379"]
        )
    trials = timed(
        [
            *on_head,
            sys.executable,
            "-c",
            "import tune_sr; print(tune_sr.load('s3://runs/hosts').trials.iloc[:, :7])",
        ]
    )[1]
    fetched = len(list(folder.glob("worker-cache/*/meta.json")))
    assert fetched == 2 and "failed" not in trials
    print(
        f"{printed}\n{trials}\n{seconds:.0f} s. "
        f"The worker fetched {fetched} cache entries and the user's code through S3."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, ExitStack() as cleanups:
        main(Path(scratch), cleanups)
