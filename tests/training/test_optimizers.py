"""Any optimiser, by name."""

import pytest
import torch
from helpers import Interrupted, assert_same_run, blobs, search_serially

from tune_sr import InputError

NAMES = [
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
]


def two_rates(model, lr, slow=0.0):
    first, *rest = model.parameters()
    return torch.optim.SGD([{"params": [first], "lr": slow * lr}, {"params": rest}], lr)


def space_with(tmp_path, optimizer, **sections):
    sections = {"search": {"trials": 1}, "model": {"widths": [8]}} | sections
    return blobs(tmp_path, training={"optimizer": optimizer, "batch_size": 42}, **sections)


@pytest.mark.parametrize("name", NAMES)
def test_each_of_torchs_trains_a_masked_network_and_resumes_exactly(tmp_path, name):
    space = space_with(tmp_path, f"torch.optim:{name}", pruning={"sparsity": [0.5], "trials": 1})
    whole = search_serially(space, tmp_path / "whole")
    assert whole.rounds["sparsity"].tolist() == [0, 0.5] and whole.epochs["val_loss"].nunique() == 4
    if name in ("LBFGS", "Muon", "RMSprop"):
        with pytest.raises(Interrupted):
            search_serially(space, tmp_path / "cut", stop_after=3)
        assert_same_run(search_serially(space, tmp_path / "cut"), whole)


def test_its_arguments_are_searched(tmp_path):
    optimizer = {"name": "torch.optim:RMSprop", "alpha": {"grid": [0.5, 0.99]}}
    trials = search_serially(space_with(tmp_path, optimizer, search={"trials": 2}), tmp_path / "run").trials
    assert trials["training.optimizer.alpha"].tolist() == [0.5, 0.99]
    assert set(trials["training.optimizer"]) == {"torch.optim:RMSprop"}


def test_the_schedule_keeps_the_ratio_between_groups(tmp_path):
    space = space_with(tmp_path, f"{__file__}:two_rates", checkpoints={"every_epoch": True})
    search_serially(space, tmp_path / "run")
    first, second = (
        torch.load(path)["model"] for path in sorted(tmp_path.glob("run/experiments/*/checkpoints/*.pt"))
    )
    changed = [name for name in first if not torch.equal(first[name], second[name])]
    assert len(changed) == 3 and "net.0.weight" in first and "net.0.weight" not in changed


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ("rmsprop", "torch.optim:RMSprop"),
        ({"name": "torch.optim:RMSprop", "alpah": 0.9}, "alpah.*alpha"),
        ({"name": "torch.optim:RMSprop", "alpha": -1}, "Invalid alpha"),
        ({"name": "torch.optim:RMSprop", "lr": 0.1}, "training.lr"),
        ({"name": "torch.optim:RMSProp"}, "RMSprop"),
        ({"name": "adam", "alpha": 1}, "unknown key"),
    ],
)
def test_mistakes_are_refused_before_any_trial(tmp_path, optimizer, message):
    with pytest.raises(InputError, match=message):
        search_serially(space_with(tmp_path, optimizer), tmp_path / "run")
    assert not (tmp_path / "run").exists()
