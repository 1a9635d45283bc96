"""What the GPU paths need, as far as a CPU can show it."""

import pytest
import torch
from helpers import blobs, problem_of, search_serially, splits_of

from tune_sr.backends.ray.cluster import requested
from tune_sr.backends.ray.data_parallel import shared_gpus
from tune_sr.data.loading.batches import Loader
from tune_sr.data.splitting.splits import Split
from tune_sr.models.losses import EventLoss
from tune_sr.spec.training import Training
from tune_sr.study.checks.preflight import preflight
from tune_sr.support.generators import seeded
from tune_sr.training import devices


def test_a_resident_split_is_moved_in_pieces(tmp_path, monkeypatch):
    train, sizes = splits_of(blobs(tmp_path, 2000)).train, []
    monkeypatch.setattr(Loader, "moved", lambda self, tensor: sizes.append(len(tensor)) or tensor)
    monkeypatch.setattr(Split, "chunks", lambda self, chunks=Split.chunks: chunks(self, most=100))
    positions = torch.tensor([1399, 0, 700]).numpy()
    torch.testing.assert_close(Loader().batch(train, positions)[:2], train.batch(positions)[:2])
    assert max(sizes) == 100


def test_the_users_error_survives_a_device_that_refuses_every_call(tmp_path, monkeypatch):
    def asserted(*arguments):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def loss(logits, labels):
        if torch.is_grad_enabled():
            monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
            for name in ("synchronize", "empty_cache"):
                monkeypatch.setattr(torch.cuda, name, asserted)
            raise IndexError("label 7")
        return logits.mean()

    monkeypatch.setattr(EventLoss, "mean", lambda self, logits, labels, weights: loss(logits, labels))
    space = blobs(tmp_path, training={"loss": "torch.nn.functional:cross_entropy"})
    with pytest.raises(Exception, match=r"(?s)IndexError: label 7.*in loss"):
        search_serially(space, tmp_path / "run")


def test_a_users_loss_is_computed_outside_autocast(tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\ndef loss(logits, labels):\n"
        "    assert logits.dtype == torch.float32 and not torch.is_autocast_enabled('cpu')\n"
        "    return torch.nn.functional.binary_cross_entropy(logits.sigmoid(), torch.eye(3)[labels])\n"
    )
    space = blobs(tmp_path, training={"loss": f"{tmp_path}/own.py:loss", "precision": "bfloat16"})
    assert set(search_serially(space, tmp_path / "run").trials["status"]) == {"complete"}


@pytest.mark.parametrize("precision", ["tf32", "float32"])
def test_tf32_is_used_only_where_it_is_asked_for(monkeypatch, precision):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    switches = torch.backends.cuda.matmul, torch.backends.cudnn
    before = [switch.allow_tf32 for switch in switches]
    devices.begin_on(torch.device("cuda"), Training(precision=precision))
    found = [switch.allow_tf32 for switch in switches]
    for switch, value in zip(switches, before, strict=True):
        switch.allow_tf32 = value
    assert found == [precision == "tf32"] * 2


def test_a_seeded_block_queues_no_seed_for_a_gpu_that_the_caller_starts_later():
    before = list(torch.cuda._lazy_seed_tracker.get_calls())
    with seeded(1):
        pass
    assert torch.cuda._lazy_seed_tracker.get_calls() == before


def test_workers_on_one_node_see_each_others_gpus():
    found = shared_gpus([("a", ["3"]), ("b", ["0"]), ("a", ["1"])])
    assert found == [(["1", "3"], 1), (["0"], 0), (["1", "3"], 0)]


def test_one_worker_takes_one_gpu_and_says_so(tmp_path):
    problem = problem_of(blobs(tmp_path, resources={"gpus": 2}))
    assert requested(problem).gpus == 1
    assert "set gpus: 1 and workers: 2" in " ".join(preflight(problem, problem.open_splits()).warnings)
