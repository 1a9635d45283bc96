"""Workers of a local Ray come from the fork server, and from Ray itself where they cannot."""

import os
import sys

import psutil
import pytest
import ray

from tune_sr.backends.ray.forks import fork_server
from tune_sr.backends.ray.local import local_ray
from tune_sr.backends.ray.private import can_fork
from tune_sr.spec.settings import Resources

pytestmark = pytest.mark.ray


def fresh_worker(**variables):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": variables})
    class Probe:
        def look(self):
            return {
                "parent": os.getppid(),
                "warm": "torch" in sys.modules,
                "path": sys.path,
                "variables": dict(os.environ),
                "status": os.system("exit 3") >> 8,
            }

    return ray.get(Probe.remote().look.remote(), timeout=120)


@pytest.mark.skipif(not can_fork(), reason="this version of Ray starts its own workers")
def test_workers_are_forked_where_they_can_be(tmp_path):
    before = set(psutil.Process().children())
    with fork_server(Resources()) as forks:
        (server,) = set(psutil.Process().children()) - before
        with local_ray(False, {}, forks):
            forked = fresh_worker(COLOUR="red")
            assert (forked["parent"], forked["warm"], forked["status"]) == (server.pid, True, 3)
            assert forked["variables"]["COLOUR"] == "red"
            assert "COLOUR" not in fresh_worker(SHAPE="round")["variables"]

            other_modules = fresh_worker(PYTHONPATH=str(tmp_path))
            assert not other_modules["warm"] and str(tmp_path) in other_modules["path"]

            for process in (server, *server.children()):
                process.kill()
            assert not fresh_worker(COLOUR="blue")["warm"]


def test_trials_on_a_gpu_get_no_fork_server():
    with fork_server(Resources(gpus=1)) as forks:
        assert forks == {}
