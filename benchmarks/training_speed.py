"""Training events per second on one core, beside hand-written peers. All take turns in one process."""

import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from common import PAIRS, SPACES, problem_of, show, trial_of
from peers import EventByEvent, EveryCell, read_all, step
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

from tune_sr.compression.masks import top_masks
from tune_sr.compression.weights import prunable

REPEATS, BATCH = 9, 32


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def rates(contenders: dict[str, Callable[[], float]]) -> dict[str, float]:
    passes = [{name: rate() for name, rate in contenders.items()} for _ in range(REPEATS + 1)][1:]
    return {name: float(np.median([one[name] for one in passes])) for name in contenders}


def matrix_rate() -> float:
    a = torch.randn(1024, 1024)
    return 10 * 2 * 1024**3 / seconds(lambda: [a @ a for _ in range(10)])


def shares(out: Path) -> None:
    problem = problem_of({"task": "super_resolution", "data": PAIRS})
    trial = trial_of(problem, out, epochs=100, batch_size=BATCH)
    train = trial.splits.train
    model, (coarse, fine) = trial.compressed.model, read_all(PAIRS, 1000)
    twin = EveryCell(64, problem.summary.log_mean, problem.summary.log_std)
    with torch.no_grad():
        for own, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            own.copy_(theirs)
        torch.testing.assert_close(
            twin([x[:4] for x in coarse]), model([x[:4] for x in coarse]), rtol=1e-3, atol=1e-3
        )

    def peer(net: nn.Module, batches: Callable[[], object]) -> Callable[[], float]:
        optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        return lambda: (
            5
            * BATCH
            / seconds(lambda: [step(net, optimizer, *batch) for batch in itertools.islice(batches(), 5)])
        )

    def in_memory() -> object:
        return (
            ([layer[index] for layer in coarse], fine[index])
            for index in torch.randperm(len(fine)).split(BATCH)
        )

    loader = DataLoader(EventByEvent(PAIRS), BATCH, shuffle=True)
    found = rates(
        {
            "tune_sr": lambda: len(train) / trial.advance().row.train_seconds,
            "every cell, Linear": peer(twin, in_memory),
            "every cell, 1×1 convolutions": peer(EveryCell(64, convolve=True), in_memory),
            "every cell, ROOT event by event": peer(EveryCell(64, convolve=True), lambda: loader),
            "flops": matrix_rate,
        }
    )
    flops = found.pop("flops")
    show(
        [
            {"shares": name, "events/s": rate, "tune_sr is": found["tune_sr"] / rate}
            for name, rate in found.items()
        ]
    )
    # Forward, weight gradients, and input gradients for all layers but the first.
    counts = trial.trainee.batch(train, np.arange(len(train))).counts
    sizes = [[weight.numel() for weight in prunable(head).values()] for head in model.all_heads()]
    per_event = sum(2 * (3 * sum(own) - own[0]) * lit.mean() for own, lit in zip(sizes, counts, strict=False))
    used = found["tune_sr"] * per_event
    print(
        "hit cells' arithmetic: "
        f"{used / 1e9:.1f} GFLOP/s, {used / flops:.0%} of a 1024³ product's {flops / 1e9:.1f}\n"
    )


def lenet(out: Path, sparsity: float, batch: int = 256) -> None:
    """The masks are those of global pruning after two dense epochs."""
    problem = problem_of(SPACES / "fashion_mnist.yaml")
    problem.settings.model.update(dropout=0.0, transform="linear")
    trial = trial_of(problem, out, epochs=20, batch_size=batch)
    train = trial.splits.train
    for _ in range(2):
        trial.advance()
    magnitudes = {name: weight.detach().abs() for name, weight in prunable(trial.compressed.model).items()}
    trial.methods[0].use_masks(top_masks(magnitudes, {}, round(266_200 * (1 - sparsity)), "global"))
    images, labels = train.take(np.arange(len(train)))
    loader = DataLoader(
        TensorDataset((images.flatten(1) - images.mean()) / images.std(), labels), batch, shuffle=True
    )
    net = nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10))
    prune.global_unstructured(
        [(layer, "weight") for layer in net[::2]], prune.L1Unstructured, amount=sparsity
    )
    optimizers = {
        "peer": torch.optim.AdamW(net.parameters()),
        "peer, fused AdamW": torch.optim.AdamW(net.parameters(), fused=True),
    }

    def peer(optimizer: torch.optim.Optimizer) -> Callable[[], float]:
        return lambda: seconds(
            lambda: [step(net, optimizer, *pair, nn.functional.cross_entropy) for pair in loader]
        )

    found = rates(
        {"tune_sr": lambda: trial.advance().row.train_seconds}
        | {name: peer(one) for name, one in optimizers.items()}
    )
    show(
        [
            {f"LeNet, {sparsity:.0%} sparse": name, "s/epoch": value, "tune_sr is": value / found["tune_sr"]}
            for name, value in found.items()
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        shares(Path(folder))
        for level in (0.9, 0.98):
            lenet(Path(folder), level)
