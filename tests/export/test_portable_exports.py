"""Exports of branches with any names, and ONNX files that older runtimes load."""

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from helpers import search_serially

from tune_sr.export.check import export
from tune_sr.export.targets import target_for
from tune_sr.export.trained import load_trained

NAMES = ["lambda", "µ", "self", "a.b", "a_b", "2nd", "E [GeV]", "int", "x²", "torch", "A_b", "*/", "output"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A quantised round, which every format serves."""
    folder, generator = tmp_path_factory.mktemp("names"), np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(200, len(NAMES))), columns=NAMES)
    table.assign(label=table["µ"] > 0).to_parquet(folder / "t.parquet")
    files = str(folder / "t.parquet")
    space = {
        "task": "classification",
        "data": {"inputs": {"files": files, "branch": NAMES}, "targets": {"files": files, "branch": "label"}},
        "model": {"name": "mlp", "widths": [8]},
        "training": {"epochs": 2, "lr": 0.02},
        "search": {"trials": 1},
        "quantization": 8,
    }
    stored = search_serially(space, folder / "run")._stored
    return load_trained(stored, stored.winner(0))


@pytest.mark.parametrize("kind", [".onnx", ".c", "qonnx"])
def test_any_name_of_a_branch_reaches_the_export(trained, kind):
    assert export(trained, kind).deviation < 1e-3


def test_a_program_takes_its_branches_by_the_nearest_python_names(trained, tmp_path):
    (tmp_path / "m.pt2").write_bytes(export(trained, ".pt2").written.content)
    names = [
        "lambda_",
        "μ",
        "self_",
        "a_b_",
        "a_b",
        "_2nd",
        "E__GeV_",
        "int",
        "x2",
        "torch_",
        "A_b",
        "__",
        "output",
    ]
    branches = dict(zip(names, map(torch.tensor, trained.example), strict=True))
    found = torch.export.load(tmp_path / "m.pt2").module()(**branches)
    np.testing.assert_allclose(found.detach(), trained.reference.run(trained.example)[0], atol=1e-5)


@pytest.mark.parametrize(("kind", "way"), [(".onnx", 0), (".onnx", 1), ("qonnx", 0)])
def test_every_onnx_file_has_versions_that_onnxruntime_1_15_knows(trained, kind, way):
    model = onnx.load_from_string(target_for(kind).writers[way](trained, "m").content)
    onnx.checker.check_model(model)
    assert model.ir_version <= 9 and {entry.domain: entry.version for entry in model.opset_import}[""] <= 19
