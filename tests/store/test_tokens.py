"""A token in a URL opens its file, and reaches nothing that is stored or shown."""

import base64
import http.server
import json
import os
import pickle
import threading
from pathlib import Path

import pytest
from helpers import blobs, search_serially, snapshot, write_space

import tune_sr
from tune_sr import InputError, SearchError, errors
from tune_sr.errors import redacted
from tune_sr.spec.usercode import with_objects
from tune_sr.store.code import UserCode
from tune_sr.study.space import load_space
from tune_sr.support import urls

TOKEN = "made-up-0815"
CODE = """
import io, urllib.request
import numpy as np, torch

class Fetched(torch.utils.data.Dataset):
    def __init__(self, url):
        self.url = url
        print("reading", url, "with", url.rpartition("=")[2])
    def __len__(self):
        return 120
    def __getitem__(self, n):
        if not hasattr(self, "arrays"):
            self.arrays = dict(np.load(io.BytesIO(urllib.request.urlopen(self.url).read())))
        return self.arrays["images"][n], self.arrays["labels"][n]

class Failing(torch.nn.Linear):
    def __init__(self, url):
        super().__init__(36, 3)
        self.url = url
    def forward(self, images):
        if self.training:
            raise OSError(f"no answer from {self.url}, for {self.url.rpartition('=')[2]}")
        return super().forward(images.flatten(1))
"""


class Guarded(http.server.SimpleHTTPRequestHandler):
    """Serves the working folder to those who give the server's token."""

    def send_head(self):
        user = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if self.server.token not in self.path + user:
            return self.send_error(403)
        if "&file=" in self.path:
            self.path = self.path.rpartition("=")[2]
        return super().send_head()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNE_SR_CACHE", str(tmp_path / "made/cache"))
    Path("fetching.py").write_text(CODE)
    blobs(tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.token, server.host = TOKEN, f"127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()
    forget()


def forget():
    """As in a new process."""
    urls._whole.clear()
    errors._tokens.clear()


def assert_kept(printed=""):
    assert [path for path, content in snapshot("made").items() if b"made-up" in content] == []
    assert "made-up" not in printed


def space_with(data, trials=1, **changes):
    return blobs(Path.cwd(), search={"trials": trials}, **changes) | {"data": data}


@pytest.mark.parametrize("form", ["http://{host}/blobs.npz?authz={token}", "http://{token}@{host}/blobs.npz"])
def test_a_signed_url_serves_a_search_and_a_resume_with_a_fresh_signature(server, run_cli, capsys, form):
    for trials, server.token in enumerate((TOKEN, "made-up-anew"), 1):
        url = form.format(host=server.host, token=server.token)
        results = search_serially(space_with({"inputs": url, "targets": url}, trials), "made/run")
        assert len(results.trials) == trials
        forget()
    printed = capsys.readouterr().out + run_cli(
        "predict", "made/run", "--input", url, "--output", "made/p.root"
    )
    printed += run_cli("export", "made/run", "--output", "made/best.yaml")
    assert_kept(printed)
    forget()
    assert "Write the whole URL" in run_cli("check", "made/best.yaml", status=2)


@pytest.mark.parametrize("is_object", [False, True])
def test_a_dataset_gets_its_url_whole(server, is_object):
    names = {}
    exec(CODE, names)
    for trials, server.token in enumerate((TOKEN, "made-up-anew")[: 2 - is_object], 1):
        url = f"http://{server.host}/blobs.npz?authz={server.token}"
        dataset = names["Fetched"](url) if is_object else {"name": "fetching.py:Fetched", "url": url}
        assert len(search_serially(space_with({"dataset": dataset}, trials), "made/run").trials) == trials
    assert_kept()


def test_a_worker_gets_the_url_from_the_driver(server):
    url = f"http://{server.host}/blobs.npz?authz={TOKEN}"
    space = load_space(space_with({"dataset": {"name": "fetching.py:Fetched", "url": url}}))
    sent = pickle.dumps(UserCode({}, urls=space.document.urls.whole))
    forget()
    arguments = space.settings.data.dataset.model_extra
    assert with_objects(arguments, print) == {"url": url.partition("?")[0]}
    assert with_objects(arguments, pickle.loads(sent).load) == {"url": url}


def test_errors_of_the_users_code_do_not_repeat_the_token(server):
    model = {"name": "fetching.py:Failing", "url": f"http://{server.host}/w.pt?sig={TOKEN}"}
    with pytest.raises(SearchError, match="no answer") as error:
        search_serially(blobs(Path.cwd(), model=model, search={"trials": 1}), "made/run")
    assert_kept(str(error.value))


def test_urls_that_differ_only_in_their_queries_stay_apart(server):
    Path("few").mkdir()
    blobs(Path("few"), events=30)
    first, second = (
        f"http://{server.host}/get?t={TOKEN}&file={name}" for name in ("blobs.npz", "few/blobs.npz")
    )
    for files, events in (([first, second], 150), (first, 120), (second, 30)):
        assert len(tune_sr.dataset(space_with({"inputs": files, "targets": files}))) == events


def test_refusals_do_not_repeat_the_token(server, run_cli):
    space, url = write_space(Path("s.yaml"), blobs(Path.cwd())), f"http://{server.host}/absent.npz?k={TOKEN}"
    for command in (
        ("check", space, "--set", f"data.inputs.files={url}"),
        ("check", space, "--set", f"training.epochs={url}"),
        ("check", space, "--set", f"search.initial_weights={url}"),
        ("init", url),
        ("compare", url),
        ("compare", f"s3://key:{TOKEN}/x@bucket/run"),
    ):
        assert_kept(run_cli(*command, status=2))
        forget()


def test_a_run_of_an_earlier_release_does_not_pass_its_token_on(server, run_cli):
    search_serially(blobs(Path.cwd(), search={"trials": 1}), "old")
    os.unlink("old/written.json")
    for path in (Path("old/run.json"), Path("old/space.yaml")):
        path.write_text(
            path.read_text().replace(os.path.abspath("blobs.npz"), f"http://h/b.npz?authz={TOKEN}")
        )
    before = snapshot("old")
    printed = run_cli("export", "old", "--output", "made/best.yaml")
    printed += run_cli("report", "old", "--output", "made/report.html")
    assert_kept(printed + json.dumps(tune_sr.load("old").space()))
    assert snapshot("old") == before


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://h/a.root?authz=abc: it failed", "see https://h/a.root?hidden: it failed"),
        ("url='https://abc@h:8443/a?X-Amz-Signature=1&b=2'", "url='https://hidden@h:8443/a?hidden'"),
        ("root://me:a/b@h//eos/a.root", "root://hidden@h//eos/a.root"),
        ("http://h/a?abc", "http://h/a?hidden"),
        ("https://h:80/a@2x.root?download=1", None),
        ("s3://runs/a?endpoint_override=h:9000&scheme=http", None),
        ("Did you mean http://h/a? No.", None),
    ],
)
def test_what_is_hidden(text, shown):
    assert redacted(text) == (shown or text) == str(InputError(text))
