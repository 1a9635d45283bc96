import os
import subprocess

import pytest
import torch
from helpers import blobs, search_serially, showers
from hypothesis import settings

from tune_sr.cli import main as cli
from tune_sr.support.processes import collect_rarely

collect_rarely()
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Each core takes whole files. Those that start Ray are the longest, so they go first."""
    files = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in files)


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    os.environ["TUNE_SR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.pop("RAY_ADDRESS", None)
    torch.set_num_threads(1)  # the other core runs tests too


@pytest.fixture(scope="module", autouse=True)
def _small_cache(tmp_path_factory):
    """Each new entry has the whole cache measured."""
    os.environ["TUNE_SR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _exact_floats():
    torch.set_flush_denormal(False)  # an earlier test may have set this process up as a worker


@pytest.fixture
def run_cli(capsys):
    """Run a command in this process, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = cli.main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert found == status, printed.out + printed.err
        assert status != 2 or "Traceback" not in printed.err
        return printed.out if status == 0 else printed.err

    return run


@pytest.fixture
def s3(monkeypatch):
    """With the empty bucket `runs`."""
    from flaky_s3 import FlakyS3

    server = FlakyS3()
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    server.new_bucket()
    yield server
    server.close()


@pytest.fixture
def small_disk(tmp_path):
    """Gives a folder that is mounted with some options, such as size=4k or ro."""
    folder = tmp_path / "disk"
    folder.mkdir()

    def mounted(options):
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", options, "none", folder], capture_output=True
        ).returncode:
            pytest.skip("needs the right to mount")
        return folder

    yield mounted
    subprocess.run(["umount", "--lazy", folder], capture_output=True)


@pytest.fixture(scope="session")
def shower_run(tmp_path_factory):
    """A finished super-resolution run. Tests must leave it as it is."""
    space = showers(
        pruning={"sparsity": [0.5, 0.97], "trials": 2, "tolerance": 10, "kept_gain": 0},
        plots={"histograms": True},
    )
    out = tmp_path_factory.mktemp("showers") / "run"
    return space, out, search_serially(space, out, publish=True)


@pytest.fixture(scope="session")
def blob_run(tmp_path_factory):
    """A finished classification with all controls and two replicates. Tests must leave it as it is."""
    folder = tmp_path_factory.mktemp("blobs")
    space = blobs(
        folder,
        model={"name": "mlp", "widths": [16, 8], "dropout": {"uniform": [0, 0.2]}},
        training={"lr": {"loguniform": [0.003, 0.03]}},
        search={"trials": 6},
        pruning={"sparsity": [0.5, 0.9], "trials": 2},
        controls={"kinds": ["dense_longer", "one_shot", "random_mask", "reinit", "narrow"], "rounds": [2]},
        replicates=2,
    )
    return space, folder / "run", search_serially(space, folder / "run", publish=True)
