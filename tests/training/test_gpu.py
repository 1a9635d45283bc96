"""Whole searches on CUDA, without Ray. They are skipped where there is no GPU."""

import numpy as np
import pytest
import torch
from helpers import Interrupted, blobs, search_serially, showers
from torch import nn

from tune_sr.support.generators import seeded
from tune_sr.support.nested import tensors_in

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = {"resources": {"gpus": 1}, "search": {"trials": 1}}
WAYS = [{}, {"gradual": 0.5}, {"structured": True}, {"carryover": "weight_rewind"}]


def _search(space, out):
    """It is cut off in its pruning round, and resumed."""
    with pytest.raises(Interrupted):
        search_serially(space, out, stop_after=space["training"]["epochs"] + 1)
    results = search_serially(space, out)
    assert set(results.trials["status"]) == {"complete"} and results.rounds["sparsity"][1] >= 0.5
    assert "cuda" in next(out.glob("experiments/round_1/logs/*.txt")).read_text()
    return results.rounds


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("name", ["shares", "cnn"])
def test_super_resolution_learns_what_it_does_on_a_cpu(tmp_path, name, way):
    space = showers(model={"name": name}, training={"lr": 0.01}, pruning={"sparsity": [0.5]} | way, **ON_GPU)
    found = _search(space, tmp_path / "gpu")["val_misplaced_energy"]
    wanted = search_serially(space | {"resources": {}}, tmp_path / "cpu").rounds["val_misplaced_energy"]
    np.testing.assert_allclose(found, wanted, rtol=0.05)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "torch.optim:RMSprop"])
def test_a_classifier_trains_in_every_precision(tmp_path, precision, optimizer):
    training = {
        "precision": precision,
        "optimizer": optimizer,
        "epochs": 5,
        "clip_norm": 5,
        "class_weights": "balanced",
    }
    space = blobs(tmp_path, training=training, pruning={"sparsity": [0.9], "gradual": 0.5}, **ON_GPU)
    assert _search(space, tmp_path / "run")["val_accuracy"][0] > 0.9


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("model", ["mlp", Recurrent])
def test_a_regressor_trains_on_weighted_events(tmp_path, model, way):
    cells = np.random.default_rng(0).random((400, 3, 2))
    data = {"inputs": cells, "targets": 1000 * cells.sum((1, 2)), "weight": cells[:, 0, 0]}
    space = {"task": "regression", "data": data, "model": model, "training": {"epochs": 8, "lr": 0.02}}
    rounds = _search(space | {"pruning": {"sparsity": [0.5]} | way} | ON_GPU, tmp_path / "run")
    assert (rounds["val_mae"] < 0.5 * rounds["baseline_val_mae"]).all()


def test_checkpoints_hold_no_cuda_tensor(tmp_path):
    search_serially(blobs(tmp_path, training={"precision": "tf32"}, **ON_GPU), tmp_path / "run")
    saved = torch.load(next((tmp_path / "run").rglob("*.pt")), weights_only=True)
    assert {tensor.device.type for tensor in tensors_in(saved)} == {"cpu"}


def test_a_seeded_block_leaves_the_callers_cuda_generator():
    torch.rand(1, device="cuda")
    before = torch.cuda.get_rng_state()
    with seeded(1):
        torch.rand(1, device="cuda")
    assert torch.cuda.get_rng_state().equal(before)
