"""A hand-written search for stacks.py: Ray Tune, OptunaSearch, and a DataLoader over tensors in memory.

It reuses its actors, uses the fused AdamW, validates in one pass, and saves only an epoch that is the best so
far. It prints the best validation accuracy.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uproot
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from ruamel.yaml import YAML
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tune_sr.backends.ray.local import local_ray


def read(data: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled events, with a signed logarithm and standardised."""
    with uproot.open(data["inputs"]["files"]) as file:
        tree = file[file.keys()[0]]
        columns = tree.arrays(filter_name=data["inputs"]["branch"], library="np")
        codes = tree[data["targets"]["branch"]].array(library="np")
    inputs = np.column_stack(list(columns.values())).astype(np.float64)
    inputs = np.sign(inputs) * np.log1p(np.abs(inputs) / np.abs(inputs).mean(0) * 10)
    inputs = ((inputs - inputs.mean(0)) / inputs.std(0)).astype(np.float32)
    order = np.random.default_rng(0).permutation(len(codes))
    return inputs[order], np.unique(codes, return_inverse=True)[1][order]


def train(config: dict[str, Any], events: Any, training: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    inputs, labels = map(torch.tensor, events)
    tenth = len(labels) // 10
    loader = DataLoader(TensorDataset(inputs[2 * tenth :], labels[2 * tenth :]), training["batch_size"], True)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3))
    optimizer = torch.optim.AdamW(model.parameters(), **config, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, training["epochs"] * len(loader))
    best = 0.0
    for _ in range(training["epochs"]):
        for batch, truth in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), truth).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            accuracy, checkpoint = (
                float((model(inputs[:tenth]).argmax(1) == labels[:tenth]).float().mean()),
                None,
            )
            if accuracy > best:
                torch.save(model.state_dict(), f"{folder}/model.pt")
                best, checkpoint = accuracy, tune.Checkpoint.from_directory(folder)
            tune.report({"accuracy": best}, checkpoint=checkpoint)


def main(space: dict[str, Any], folder: str) -> None:
    training = space["training"]
    results = tune.Tuner(
        tune.with_parameters(train, events=read(space["data"]), training=training),
        param_space={name: tune.loguniform(*training[name]["loguniform"]) for name in ("lr", "weight_decay")},
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            search_alg=OptunaSearch(seed=0),
            num_samples=space["search"]["trials"],
            max_concurrent_trials=2,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    print(results.get_best_result().metrics["accuracy"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, local_ray(False, {"log_to_driver": False}, {}):
        main(YAML(typ="safe").load(Path(sys.argv[1])), scratch)
