"""What every export format must do."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from contracts import space_for
from helpers import search_serially

import tune_sr
from tune_sr import SearchError
from tune_sr.export.branches import BranchModel
from tune_sr.export.check import export
from tune_sr.export.targets import ENDINGS, target_for
from tune_sr.export.trained import load_trained
from tune_sr.tasks import TASKS

pytestmark = pytest.mark.parametrize("suffix", ENDINGS)


@pytest.fixture(scope="module", params=TASKS)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    space = space_for(folder, request.param, pruning={"sparsity": [0.9]})
    return space, search_serially(space, folder / "run"), folder / "run"


def test_what_was_written_computes_what_the_model_does_for_any_batch(run, suffix):
    space, results, _ = run
    stored = results._stored
    runtime = export(load_trained(stored, stored.winner(1)), suffix).written.runtime
    model, inputs = (
        BranchModel(results.model(1), stored.task, stored.summary),
        tune_sr.dataset(space)[:][0].numpy(),
    )
    for batch in (inputs[:37], inputs[:1], 0 * inputs[:2], -inputs[:3]):
        for found, wanted in zip(runtime([batch]), model.run([batch]), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


def test_an_export_that_differs_from_the_model_is_refused(run, suffix, monkeypatch):
    stored = run[1]._stored
    trained = load_trained(stored, stored.winner(1))
    other = run[1].model(1)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.normal_()
    first_way = replace(target_for(suffix), writers=target_for(suffix).writers[:1])
    monkeypatch.setattr("tune_sr.export.check.target_for", lambda _: first_way)
    with pytest.raises(SearchError, match="differ from the trained model"):
        export(replace(trained, reference=BranchModel(other, stored.task, stored.summary)), suffix)


def test_the_command_writes_it_and_leaves_nothing_else(run, suffix, run_cli, tmp_path):
    printed = run_cli("export", run[2], "--output", tmp_path / "new folder" / f"m{suffix}", "--round", 0)
    assert "Wrote round 0" in printed and "Checked on" in printed
    assert (tmp_path / "new folder" / f"m{suffix}").stat().st_size > 500
    assert {path.stem for path in (tmp_path / "new folder").iterdir()} == {"m"}
