"""The check of an export judges each kind of event by itself, and each output by its usual size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import blobs, search_serially

from tune_sr.export.branches import BranchModel
from tune_sr.export.check import deviation
from tune_sr.export.trained import load_trained


def trained_of(space, folder):
    stored = search_serially(space, folder / "run")._stored
    return load_trained(stored, stored.winner(0))


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    return trained_of(
        blobs(folder, model={"name": "mlp"}, search={"trials": 1}, quantization={"bits": 8}), folder
    )


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regressor")
    cells, file = np.random.default_rng(0).random((80, 4), dtype=np.float32), str(folder / "cells.npz")
    np.savez(file, cells=cells, pair=cells[:, :2])
    data = {"inputs": {"files": file, "branch": "cells"}, "targets": {"files": file, "branch": "pair"}}
    return trained_of(blobs(folder, task="regression", data=data, search={"trials": 1}), folder)


def spoiled(trained, is_wrong, error=0.1):
    def runtime(branches):
        cells = branches[0].reshape(len(branches[0]), -1)
        wrong = np.broadcast_to(is_wrong(cells), len(cells))[:, None]
        return [np.where(wrong, output + error, output) for output in trained.reference.run(branches)]

    return runtime


@pytest.mark.parametrize(
    ("is_wrong", "kind"),
    [
        (lambda cells: ~cells.any(1) & (len(cells) > 1), "an empty event in a batch"),
        (lambda cells: ~cells.any(1) & (len(cells) == 1), "an empty event by itself"),
        (lambda cells: cells.any(1) & (len(cells) == 1), "batches of one event"),
        (lambda cells: (cells < 0).any(1), "negative cells"),
    ],
)
def test_one_wrong_kind_of_event_is_refused_in_fixed_point_too(quantised, is_wrong, kind):
    with pytest.raises(ValueError, match=kind):
        deviation(quantised, spoiled(quantised, is_wrong))


def test_a_tipped_rounding_in_one_event_passes_but_no_nan_does(quantised):
    def is_first(cells):
        return (cells == quantised.events[0]).all(1)

    assert deviation(quantised, spoiled(quantised, is_first)) > 0.05
    with pytest.raises(ValueError, match="validation events"):
        deviation(quantised, spoiled(quantised, is_first, np.nan))


class Scaled(torch.nn.Module):
    """Two quantities of very different sizes, both zero for an empty event."""

    def forward(self, inputs):
        return inputs.flatten(1).abs().mean(1, keepdim=True) * torch.tensor([1e4, 1e-2])


def test_each_quantity_is_judged_by_its_own_usual_size(regressor):
    stored = regressor.stored
    trained = replace(regressor, reference=BranchModel(Scaled(), stored.task, stored.summary))
    usual = trained.reference.run(trained.reference.branches(trained.events))[0].mean(0)
    assert deviation(trained, spoiled(trained, lambda cells: True, 1e-5 * usual)) < 1e-4
    with pytest.raises(ValueError, match="differ from the trained model"):
        deviation(trained, spoiled(trained, lambda cells: True, np.array([0, 0.05]) * usual))
