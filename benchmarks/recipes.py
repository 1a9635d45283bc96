"""Is a search in every round worth its cost? Recipes at equal total epochs, over three seeds.

All start from the same dense search. VARIANTS change one setting of a recipe each. Arguments choose some.
They run on the bundled sample, through the product's own rounds and ledger, in two plain processes.
"""

import multiprocessing
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from common import SAMPLE, search_serially, show

import tune_sr

LEVELS, BUDGET = [0.8, 0.93, 0.965], 12  # epochs for each round, over all its trials
DENSE = {
    "task": "super_resolution",
    "data": SAMPLE,
    "training": {"epochs": 12, "lr": {"loguniform": [3e-3, 6e-2]}, "flips": True},
    "search": {"trials": 3, "early_stopping": "none"},
    "plots": {"events": 0},
}
# One trial takes the last winner's values.
ONCE = {"sparsity": LEVELS, "method": "global", "trials": 1, "training": {"epochs": BUDGET}}
EVERY_ROUND = ONCE | {"trials": 3, "training": {"epochs": BUDGET // 3}}
ONE_SHOT = ONCE | {"sparsity": LEVELS[-1:], "training": {"epochs": BUDGET * len(LEVELS)}}
RECIPES = {
    "search in every round": EVERY_ROUND,
    "scout in every round": ONCE | {"trials": 4, "scout_epochs": 1, "training": {"epochs": BUDGET - 3}},
    "tune once, rewind the rate": ONCE,
    "tune once, fine-tune": ONCE | {"carryover": "fine_tune"},
    "one shot": ONE_SHOT,
}
VARIANTS = {
    "one shot, LAMP": ONE_SHOT | {"method": "lamp"},
    "gradual": ONCE | {"gradual": 0.6},
    "gradual, regrowth": ONCE | {"gradual": 0.6, "regrow": 0.1},
    "gradual, Taylor": ONCE | {"gradual": 0.6, "criterion": "taylor"},
    "LAMP": ONCE | {"method": "lamp"},
    "per layer": ONCE | {"method": "layer"},
    "no flips in the rounds": ONCE | {"training": {"epochs": BUDGET, "flips": False}},
}


def ratios(results: Any) -> dict[str, float]:
    last = results.rounds.iloc[-1]
    return {
        s: last[f"{s}_misplaced_energy"] / last[f"baseline_{s}_misplaced_energy"] for s in ("val", "test")
    }


def dense_search(folder: Path, seed: int) -> list[dict[str, Any]]:
    return [
        {"recipe": "dense", "seed": seed}
        | ratios(search_serially(DENSE | {"seed": seed}, folder / str(seed)))
    ]


def follow(folder: Path, seed: int, name: str) -> list[dict[str, Any]]:
    pruning = (RECIPES | VARIANTS)[name]
    space = DENSE | {"seed": seed, "pruning": pruning}
    out = shutil.copytree(folder / str(seed), folder / f"{seed} {name}")
    results = search_serially(space, out)
    assert results.epochs.query("round > 0").shape[0] == BUDGET * len(LEVELS)
    return [{"recipe": name, "seed": seed} | ratios(results)]


def main(names: list[str], spread: Callable[..., Any], folder: Path) -> None:
    found = spread(dense_search, [(folder, seed) for seed in range(3)], 1)
    found += spread(follow, [(folder, seed, name) for name in names for seed in range(3)], 1)
    table = pd.DataFrame([row for rows in found for row in rows])
    reference = table[table["recipe"] == "tune once, rewind the rate"].set_index("seed")["test"]
    # Paired: a seed fixes the split and the dense winner.
    table["minus"] = table["test"] - table["seed"].map(reference)
    groups = table.groupby("recipe", sort=False)
    show(
        groups.agg(
            val=("val", "mean"),
            test=("test", "mean"),
            minus_rewind=("minus", "mean"),
            its_std=("minus", "std"),
        ).reset_index()
    )


if __name__ == "__main__":
    tune_sr.dataset(DENSE)
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(2) as pool:
        main(sys.argv[1:] or list(RECIPES | VARIANTS), pool.starmap, Path(scratch))
