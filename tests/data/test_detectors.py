"""Barrels, cylinders, and files on servers."""

import functools
import http.server
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import awkward as ak
import boto3
import numpy as np
import pytest
from helpers import FORMS, ROOT, showers, write_space
from moto.server import ThreadedMotoServer
from test_tables import write_ttree

import tune_sr
from tune_sr import InputError
from tune_sr.data.layout import Layout
from tune_sr.tasks.super_resolution.physics import Physics

BARREL = "ECalBarrelCollection"
# Energy, radius, and eta and phi from the shower's axis. The last two lie outside the window.
PATTERN = np.array(
    [
        [4, 1810, 0.015, 0.015],
        [4, 1890, -0.015, -0.015],
        [5, 1810, 0.005, -0.005],
        [5, 1810, -0.005, 0.005],
        [1, 1810, 0.3, 0],
        [1, 1810, -0.3, 0],
    ]
)


@pytest.fixture
def barrel(tmp_path):
    """One shower in every direction, also across ±π."""
    eta = np.linspace(-1, 1, 40)[:, None] + PATTERN[:, 2]
    phi = np.linspace(-np.pi, np.pi, 40)[:, None] + PATTERN[:, 3]
    energy, radius = np.broadcast_to(PATTERN[:, 0], eta.shape), PATTERN[:, 1]
    fields = {
        "energy": energy,
        "position.x": radius * np.cos(phi),
        "position.y": radius * np.sin(phi),
        "position.z": radius * np.sinh(eta),
    }
    hits = ak.zip({name: ak.Array(values.tolist()) for name, values in fields.items()})
    return write_ttree(tmp_path / "edm.root", {BARREL: hits, "label": np.arange(40) % 2})


def _space(path, edges, **more):
    hits = {"value": f"{BARREL}.energy", "position": f"{BARREL}.position", "coordinates": ["r", "eta", "phi"]}
    inputs = {"files": str(path), "hits": hits | {"edges": [[1800, 1850, 1900], *edges]} | more}
    return {
        "task": "classification",
        "data": {"inputs": inputs, "targets": {"files": str(path), "branch": "label"}},
    }


def test_a_window_follows_each_shower_and_says_what_it_drops(barrel, run_cli, tmp_path):
    space = _space(
        barrel, [{"low": -0.02, "high": 0.02, "bins": 4}] * 2, centre=["eta", "phi"], outside="drop"
    )
    wanted = np.zeros((40, 2, 4, 4))
    wanted[:, [0, 1, 0, 0], [3, 0, 2, 1], [3, 0, 1, 2]] = [4, 4, 5, 5]
    np.testing.assert_array_equal(tune_sr.dataset(space)[:][0], wanted)
    assert "10% of the energy" in run_cli("check", write_space(tmp_path / "s.yaml", space))


@pytest.mark.parametrize(("low", "high"), [(0, 6.283), (-3.14, 3.14)])
def test_phi_wraps_into_its_edges(barrel, low, high):
    images = tune_sr.dataset(_space(barrel, [[-2, 2], {"low": low, "high": high, "bins": 8}]))[:][0]
    assert (images.sum((1, 2, 3)) == 20).all() and images[25].sum((0, 1)).argmax() == (1 if low == 0 else 5)


def test_init_finds_the_barrel(barrel, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Task: classification" in run_cli("init", barrel)
    images = tune_sr.dataset("space.yaml")[:][0]
    assert images.shape == (40, 4, 32, 32) and (images.sum((1, 2, 3)) >= 18).all()


def test_split_objects_and_leaf_lists_are_read_beside_a_branch_of_histograms():
    """ROOT 6.40 wrote it.

    Event n has rec.a = n + 0.5, rec.b = 2n, and hits with the energies 1 to 3 + n % 2.
    """
    path = ROOT / "tests/data/split_objects.root"
    space = _space(path, [[-1, 1], [-1, 1]])
    assert tune_sr.dataset(space)[:][0].sum((1, 2, 3)).tolist() == [6, 10] * 20
    space["data"]["inputs"] = {"files": str(path), "branch": ["rec.a", "rec.b"]}
    assert tune_sr.dataset(space)[3][0].flatten().tolist() == [3.5, 6]


def test_on_a_cylinder_centres_and_widths_are_in_x_and_y():
    physics = Physics(Layout(("showers",), ((2, 4, 2),)), 0.1, 10.0, ("rows",), radii=((0, 2, 6),) * 2)
    cells = np.zeros((1, 2, 4, 2), np.float32)
    cells[0, 0, 2, 1], cells[0, 1, 3, 1] = 3, 1  # at the radius 4, and at 45° and 135°
    found, side = physics.observe(cells.reshape(1, -1)), 4 / np.sqrt(2)
    names = ("centroid_column", "centroid_row", "width_column", "width_row")
    np.testing.assert_allclose(
        [found[name][0] for name in names], [side / 2, side, side * 0.75**0.5, 0], atol=1e-9
    )


class _Whole(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class _InParts(_Whole):
    def do_GET(self):
        if "Range" not in self.headers:
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        part = (FORMS / self.path[1:]).read_bytes()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", len(part))
        self.end_headers()
        return self.wfile.write(part)


@contextmanager
def _web(handler):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(handler, directory=FORMS)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def _assert_serves(folder, inputs="clean_lr.root"):
    found = tune_sr.dataset(
        showers(data={"inputs": f"{folder}/{inputs}", "targets": f"{folder}/clean_hr.root"})
    )[:]
    wanted = tune_sr.dataset(showers())[:]
    assert found[1].equal(wanted[1]) and found[0][2].equal(wanted[0][2])
    with pytest.raises(InputError, match=r"absent\.root: cannot be reached"):
        tune_sr.dataset(showers(data={"inputs": f"{folder}/absent.root"}))


@pytest.mark.parametrize("handler", [_Whole, _InParts])
def test_files_come_from_a_web_server(handler):
    with _web(handler) as url:
        _assert_serves(url)


def test_files_come_from_s3(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        for name, value in {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        client = boto3.client("s3", region_name="us-east-1")
        client.create_bucket(Bucket="showers")
        for name in ("clean_lr.root", "clean_hr.root"):
            client.upload_file(FORMS / name, "showers", f"data/{name}")
        _assert_serves("s3://showers/data", "*_lr.root")
    finally:
        server.stop()


@pytest.mark.skipif(not shutil.which("xrootd"), reason="needs the xrootd server")
def test_files_come_from_xrootd(tmp_path):
    pytest.importorskip("fsspec_xrootd")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    served = shutil.copytree(FORMS, tmp_path / "served")
    # The server refuses to run as the superuser.
    command = ["unshare", "--user", "xrootd", "-I", "v4", "-p", str(port), "-a", tmp_path, served]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            assert server.poll() is None
            _assert_serves(f"root://127.0.0.1:{port}/{served}", "clean_l*.root")
        finally:
            server.terminate()


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="password") as error:
        tune_sr.dataset(showers(data={"inputs": "https://me:hunter2@127.0.0.1:1/a.root"}))
    assert "hunter2" not in str(error.value)
