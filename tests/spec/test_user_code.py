import os
import py_compile
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, blobs, merged, problem_of, search_serially, showers, splits_of, write_space

import tune_sr
from tune_sr import InputError, SearchError


@pytest.fixture
def own(tmp_path):
    return shutil.copytree(
        ROOT / "tests/data/own", tmp_path / "my code", ignore=shutil.ignore_patterns("__pycache__")
    )


def stripes(**changes):
    base = {
        "task": "classification",
        "data": {"dataset": "mine.py:Stripes"},
        "model": {"name": "mine.py:Net", "channels": 6},
        "training": {"epochs": 3, "batch_size": 7, "lr": 0.01},
    }
    return merged(base, changes)


@pytest.mark.parametrize("structured", [False, True])
def test_a_users_network_is_pruned_on_dict_batches_and_outlives_its_source(own, tmp_path, structured):
    space = stripes(
        data={
            "dataset": {"name": "mine:Stripes", "keys": ["x", "y"], "events": 72},
            "input_key": "x",
            "target_key": "y",
        },
        training={"loss": "mine.py:smooth_loss"},  # 50 training events: the last batch has one
        search={"metric": "mine.py:margin", "mode": "max"},
        pruning={"sparsity": [0.5], "structured": structured},
    )
    results = search_serially(write_space(own / "s.yaml", space), tmp_path / "run")
    assert results.rounds["val_margin"][1] == results.epochs.query("round == 1")["val_margin"].max() > 0.5
    assert results.rounds["sparsity"][1] >= 0.5
    dense, sparse = results.model(0), results.model(1)
    assert all(
        value.all() for name, value in sparse.named_parameters() if value.ndim == 1 and "weight" in name
    )
    steps = [int(model.body[0][1].num_batches_tracked) for model in (dense, sparse)]
    assert steps == (7 * results.rounds["epoch"].cumsum()).tolist()
    shutil.rmtree(own)
    program = (
        "import tune_sr, torch; print(tune_sr.load('run').model(1)(torch.ones(2, 1, 6, 6)).sum().item())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert float(printed) == pytest.approx(sparse(torch.ones(2, 1, 6, 6)).sum().item(), abs=1e-5)


def test_attention_and_tied_weights_on_tuple_batches(own, tmp_path, run_cli):
    space = stripes(
        data={"dataset": {"name": "mine.py:Stripes", "keys": None}},
        pruning={"sparsity": [0.75], "method": "layer"},
    )
    results = search_serially(
        write_space(own / "s.yaml", space | {"model": "mine.py:Attention"}), tmp_path / "run"
    )
    model = results.model(1)
    assert model.twin.weight is model.first.weight
    assert [int(w.count_nonzero()) for w in (model.first.weight, model.encoder.self_attn.in_proj_weight)] == [
        16,
        48,
    ]
    assert results.rounds["macs_dense"].tolist() == [6 * (48 + 4 * 64 + 2 * 128) + 2 * 64 + 24] * 2
    assert results.rounds["macs_effective"][1] == results.rounds["macs_dense"][1] / 4
    run_cli("export", tmp_path / "run", "--output", tmp_path / "m.onnx")


def test_own_super_resolution_with_own_loss_and_metric(own, tmp_path):
    space = showers(
        training={"loss": "torch.nn:SmoothL1Loss"},
        search={"metric": "mine.py:peak_error", "mode": "min", "trials": 1},
    )
    results = search_serially(
        write_space(own / "s.yaml", space | {"model": {"name": "mine.py:Upscale"}}), tmp_path / "run"
    )
    inputs, truth = splits_of(showers()).test.take(np.arange(6))
    peaks = (results.model()(inputs) - truth).abs().amax((1, 2, 3))
    assert results.rounds["test_peak_error"][0] == pytest.approx(peaks.mean().item())
    with pytest.raises(
        SearchError, match=r"returned \[8, 1, 64, 64\], but the targets have the shape \[8, 6, 64, 64\]"
    ):
        search_serially(
            write_space(own / "s.yaml", space | {"model": {"name": "mine.py:Upscale", "layers": 1}}),
            tmp_path / "b",
        )


def test_a_search_starts_from_trained_weights(own, tmp_path):
    first = search_serially(blobs(tmp_path), tmp_path / "a")
    torch.save({"state_dict": first.model().state_dict()}, tmp_path / "w.pt")
    space = blobs(tmp_path, training={"lr": 1e-30}, search={"initial_weights": str(tmp_path / "w.pt")})
    torch.testing.assert_close(
        search_serially(space, tmp_path / "b").model().state_dict(), first.model().state_dict()
    )
    with pytest.raises(InputError, match=r"initial_weights: these weights do not fit"):
        problem_of(space | {"model": {"widths": [3]}})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": {"name": "min.py:Net"}}, "Did you mean 'mine.py'"),
        ({"model": {"name": "mine.py:Nett"}}, "Did you mean 'Net'"),
        ({"model": {"name": "no.such.module:Net"}}, "no module"),
        (
            {"model": {"chanels": 3}},
            "model.chanels: your code takes no such argument. Did you mean 'channels'",
        ),
        ({"data": {"input_key": "image"}}, "Set data.input_key"),
    ],
)
def test_a_wrong_name_exits_2(own, run_cli, changes, words):
    assert words in run_cli("check", write_space(own / "s.yaml", stripes(**changes)), status=2)


def test_an_error_in_users_code_shows_their_traceback(own, tmp_path, run_cli):
    space = write_space(own / "s.yaml", stripes(model={"broken": True}))
    assert 'mine.py", line 18, in forward' in run_cli("check", space, status=1)
    with pytest.raises(SearchError, match=r"(?s)ZeroDivisionError.*mine\.py\", line 18"):
        search_serially(space, tmp_path / "run")
    (own / "mine.py").write_text("import a_package_that_is_missing\n")
    assert 'mine.py", line 1, in <module>' in run_cli("check", space, status=1)


@pytest.mark.parametrize("name", ["mine.py", "parts.py"])
def test_an_edit_that_keeps_the_size_and_the_time_is_not_hidden_by_bytecode(own, tmp_path, name):
    source = own / name
    text, before = source.read_text(), source.stat()
    source.write_text("raise SystemExit".ljust(before.st_size))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    source.write_text(text)
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    results = search_serially(write_space(own / "s.yaml", stripes()), tmp_path / "run")
    assert results.trials["status"].tolist() == ["complete"]


def test_mended_code_may_go_on_until_it_has_results(own, tmp_path):
    space, good = write_space(own / "s.yaml", stripes()), (own / "parts.py").read_text()
    (own / "parts.py").write_text("raise RuntimeError('not yet')\n")
    with pytest.raises(SearchError, match="not yet"):
        search_serially(space, tmp_path / "run")
    (own / "parts.py").write_text(good)
    assert search_serially(space, tmp_path / "run").trials["status"].tolist() == ["complete"]
    (own / "parts.py").write_text(good.replace("ReLU", "GELU"))
    with pytest.raises(InputError, match="its code has changed"):
        search_serially(space, tmp_path / "run")
    search_serially(space, tmp_path / "other")
    kinds = [type(tune_sr.load(tmp_path / name).model().body[0][2]) for name in ("run", "other", "run")]
    assert kinds == [torch.nn.ReLU, torch.nn.GELU, torch.nn.ReLU]


def test_a_package_with_relative_imports(own, tmp_path):
    (own / "nets").mkdir()
    (own / "nets/__init__.py").touch()
    (own / "nets/sizes.py").write_text("CLASSES = 3\n")
    (own / "nets/flat.py").write_text(
        "from torch import nn\nfrom .sizes import CLASSES\nmake = lambda: "
        "nn.Sequential(nn.Flatten(), nn.Linear(36, CLASSES))\n"
    )
    for name in ("nets/flat.py:make", "nets.flat:make"):
        problem = problem_of(write_space(own / "s.yaml", blobs(tmp_path, model={"name": name})))
        assert set(problem.code.bundles[name].files) == {"nets/__init__.py", "nets/sizes.py", "nets/flat.py"}
        assert problem.models.build({"name": name})[1].out_features == 3


ODD = """
import torch
from torch import nn

def twins():
    return [((torch.rand(3) + n % 2, torch.rand(3)), n % 2) for n in range(20)]

def words():
    return [(torch.rand(3), "pion")] * 20

def net():
    return nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(6, 5)), nn.Linear(5, 2))
"""


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_equal_layers_are_stacked_weight_norm_is_carried_and_texts_are_refused(own, tmp_path):
    (own / "odd.py").write_text(ODD)
    space = stripes(data={"dataset": "odd.py:twins"}, pruning={"rounds": 1}) | {"model": "odd.py:net"}
    assert search_serially(write_space(own / "s.yaml", space), tmp_path / "run").rounds[
        "nonzero_weights"
    ].tolist() == [45, 40]
    with pytest.raises(InputError, match="do not make a batch"):
        problem_of(write_space(own / "s.yaml", space | {"data": {"dataset": "odd.py:words"}}))
