"""A hand-written search: Ray Tune, OptunaSearch, ASHA and torch.nn.utils.prune, on dense tensors.

It takes a space of search_time.py, follows the same recipe, and prints each round's validation metric.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peers import EveryCell, read_all, step
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from ruamel.yaml import YAML
from torch.nn.utils import prune

from tune_sr.backends.ray.local import local_ray
from tune_sr.support.seeds import derive


def layers(model: torch.nn.Module) -> list[tuple[torch.nn.Module, str]]:
    return [(module, "weight") for module in model.modules() if isinstance(module, torch.nn.Conv2d)]


def train(config: dict[str, Any], data: Any, split: Any, start: Any, sparsity: float, epochs: int) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    coarse, fine = [torch.from_numpy(layer) for layer in data[0]], torch.from_numpy(data[1])
    model = EveryCell(64, convolve=True)  # the quicker of its two forms
    if start:
        model.load_state_dict(start)
        prune.global_unstructured(layers(model), prune.L1Unstructured, amount=sparsity)
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"], weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * -(-len(split["train"]) // 32))
    for _ in range(epochs):
        for index in torch.from_numpy(np.random.default_rng().permutation(split["train"])).split(32):
            step(model, optimizer, [layer[index] for layer in coarse], fine[index])
            schedule.step()
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            batches = torch.tensor(split["validation"]).split(32)
            error = sum((model([layer[i] for layer in coarse]) - fine[i]).abs().sum() for i in batches)
            weights = {
                f"{name}.{key}": getattr(module, key).detach()
                for name, module in model.named_modules()
                if isinstance(module, torch.nn.Conv2d)
                for key in ("weight", "bias")
            }
            torch.save(weights, f"{folder}/model.pt")
            metric = float(error / (2 * sum(fine[i].sum() for i in batches)))
            tune.report({"misplaced": metric}, checkpoint=tune.Checkpoint.from_directory(folder))


def main(space: dict[str, Any], folder: str) -> None:
    coarse, fine = read_all(space["data"])
    order = np.random.default_rng(derive(0, "split")).permutation(len(fine))  # as tune_sr splits them
    held_out = round(0.15 * len(fine))
    split = {"validation": order[held_out : 2 * held_out], "train": order[2 * held_out :]}
    data, start, first, found = ([layer.numpy() for layer in coarse], fine.numpy()), None, None, []
    rounds = [(0.0, space["search"]["trials"], space["training"]["epochs"])]
    rounds += [
        (s, space["pruning"]["trials"], space["pruning"]["training"]["epochs"])
        for s in space["pruning"]["sparsity"]
    ]
    for sparsity, trials, epochs in rounds:
        results = tune.Tuner(
            tune.with_parameters(
                train, data=data, split=split, start=start, sparsity=sparsity, epochs=epochs
            ),
            param_space={"lr": tune.loguniform(*space["training"]["lr"]["loguniform"])},
            tune_config=tune.TuneConfig(
                metric="misplaced",
                mode="min",
                search_alg=OptunaSearch(points_to_evaluate=first, seed=len(found)),
                scheduler=ASHAScheduler(
                    max_t=epochs, grace_period=min(epochs, max(2, epochs // 4)), reduction_factor=2
                ),
                num_samples=trials,
                max_concurrent_trials=2,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        best = results.get_best_result()
        start, first = torch.load(f"{best.checkpoint.path}/model.pt"), [best.config]
        found.append(best.metrics["misplaced"])
    print(json.dumps(found))


if __name__ == "__main__":
    here = {"env_vars": {"PYTHONPATH": str(Path(__file__).resolve().parent)}}
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_ray(False, {"log_to_driver": False, "runtime_env": here}, {}),
    ):
        main(YAML(typ="safe").load(Path(sys.argv[1])), scratch)
