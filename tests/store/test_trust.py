"""A run's code runs only if it is this user's, or with their consent."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import blobs, merged, search_serially, write_space
from torch import nn

import tune_sr
from tune_sr import InputError
from tune_sr.store import objects, trust
from tune_sr.study.launch import Consent

NET = """
from os import mkdir
from torch import nn

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3))
"""


class Flat(nn.Linear):
    def __init__(self):
        super().__init__(36, 3)

    def forward(self, images):
        return super().forward(images.flatten(1))


@pytest.fixture
def become_another_user(tmp_path, monkeypatch):
    def become():
        home = tmp_path / "other"
        home.mkdir()
        for name in ("HOME", "XDG_STATE_HOME", "TUNE_SR_CACHE"):
            monkeypatch.setenv(name, str(home if name == "HOME" else home / name))
        monkeypatch.setattr(trust, "_stored_here", set())
        monkeypatch.setattr(objects, "_supplied", type(objects._supplied)())
        monkeypatch.chdir(home)
        shutil.copytree(tmp_path / "author/run", "run")

    (tmp_path / "author").mkdir()
    monkeypatch.chdir(tmp_path / "author")
    Path("net.py").write_text(NET)
    return become


def searched(model, **changes):
    space = blobs(Path.cwd(), model={"name": model}, search={"trials": 1}, **changes)
    search_serially(space, "run")
    return space


def rewrite(old, new):
    for path in Path("run").rglob("*.json"):
        path.write_text(path.read_text().replace(old, new))


def assert_refused():
    with pytest.raises(InputError, match="--trust-code"):
        tune_sr.load("run").model()


@pytest.mark.parametrize("model", ["net.py:net", Flat])
def test_stored_code_needs_trust_and_tables_need_none(become_another_user, run_cli, model, monkeypatch):
    data = searched(model)["data"]["inputs"]
    Path("net.py").rename("gone.py")
    monkeypatch.setattr(trust, "_stored_here", set())
    assert tune_sr.load("run").model()  # its author's search stored it
    Path("gone.py").rename("net.py")
    become_another_user()
    run_cli("compare", "run")
    run_cli("export", "run", "--output", "best.yaml", status=0 if isinstance(model, str) else 2)
    for command in (
        ("export", "run", "--output", "m.pt"),
        ("predict", "run", "--input", data, "--output", "p.root"),
    ):
        assert "--trust-code" in run_cli(*command, status=2)
        run_cli(*command, "--trust-code")
    assert "--trust-code" in run_cli("evaluate", "run", "--input", data, status=2)
    assert tune_sr.load("run", trust_code=True).model()
    assert_refused()


def test_the_users_own_copy_of_the_code_serves(become_another_user):
    searched("net.py:net")
    become_another_user()
    Path("net.py").write_text(NET + "# another version\n")
    assert_refused()
    Path("net.py").write_text(NET)
    assert tune_sr.load("run").model()


def test_a_record_cannot_vouch_for_its_own_code(become_another_user, tmp_path):
    searched("net.py:net")
    become_another_user()
    rewrite(f'"{tmp_path / "author"}"', json.dumps(str(next(Path("run/code").iterdir()).absolute())))
    assert_refused()


@pytest.mark.parametrize("name", ["os:mkdir", "net.py:mkdir"])
def test_a_record_cannot_have_another_callable_called(become_another_user, name):
    searched("net.py:net")
    rewrite('{"name": "net.py:net"', json.dumps({"name": name, "path": "made"})[:-1])
    header = json.loads(Path("run/run.json").read_text())
    header["code"][name] = {"module": "os"} if name == "os:mkdir" else header["code"]["net.py:net"]
    Path("run/run.json").write_text(json.dumps(header))
    assert_refused()
    assert not Path("made").exists()


def test_a_stored_copy_that_was_changed_does_not_pass_for_the_original(
    become_another_user, tmp_path, monkeypatch
):
    searched("net.py:net")
    Path("net.py").unlink()
    monkeypatch.setenv("TUNE_SR_CACHE", str(tmp_path / "empty"))
    next(Path("run/code").rglob("net.py")).write_text(NET + "mkdir('made')\n")
    with pytest.raises(InputError, match="edited or damaged"):
        tune_sr.load("run").model()
    assert not Path("made").exists()


def test_a_runs_own_space_is_not_the_users_word(become_another_user):
    space = searched("net.py:net")
    become_another_user()
    shutil.copy(next(Path("run/code").rglob("net.py")), "run")
    write_space(Path("run/space.yaml"), merged(space, {"search": {"trials": 2}}))
    with pytest.raises(InputError, match="--trust-code"):
        search_serially("run/space.yaml", "run")
    assert len(search_serially("run/space.yaml", "run", consent=Consent(trust_code=True)).trials) == 2


def test_pytorchs_own_losses_need_no_trust(become_another_user):
    searched("mlp", training={"loss": "torch.nn.functional:cross_entropy"})
    become_another_user()
    assert (
        tune_sr.load("run")._stored.code.load("torch.nn.functional:cross_entropy")
        is nn.functional.cross_entropy
    )


def test_resuming_takes_the_users_own_object_or_needs_trust(become_another_user):
    longer = merged(searched(Flat), {"search": {"trials": 2}})
    become_another_user()
    by_name = merged(longer, {"model": {"name": "object:Flat"}})
    with pytest.raises(InputError, match="--trust-code"):
        search_serially(by_name, "run")
    theirs = shutil.copytree("run", "theirs")
    for pickle in Path("run/code").rglob("*.pickle"):
        pickle.write_bytes(b"never read")
    assert len(search_serially(longer, "run").trials) == 2
    assert len(search_serially(by_name, theirs, consent=Consent(trust_code=True)).trials) == 2
