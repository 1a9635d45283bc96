"""How should the pruning rounds spend their time? Recipes at equal CPU time, over three seeds.

recipes.py showers|shapes|FILE.csv [RECIPE...] runs on one core. A CSV file needs a column `label`. With each
seed, all recipes start from the same dense winner. The first recipe sets the time, and the others' epochs are
scaled to match it. The runs stay in runs/recipes, and finished ones are not repeated.
"""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd
from common import ROOT, SAMPLE, SPACES, problem_of, search_serially, show
from ruamel.yaml import YAML

from tune_sr.backends.serial import SerialBackend
from tune_sr.cli.recipes import recipe

SEEDS, EQUAL_WITHIN = 3, 0.1
SHOWERS = {
    "task": "super_resolution",
    "data": SAMPLE,
    "training": {"epochs": 12, "lr": {"loguniform": [3e-3, 6e-2]}, "flips": True},
    "search": {"trials": 3, "early_stopping": "none"},
    "pruning": {"sparsity": [0.8, 0.93, 0.965]},
}
# Each recipe has a first guess of its epochs, and its keys of `pruning`.
ON_SHOWERS = {
    "one trial": (12, {"trials": 1}),
    "three trials": (4, {"trials": 3}),
    "three scouts": (9, {"trials": 4, "scout_epochs": 1}),
    "global": (12, {"trials": 1, "method": "global"}),
    "gradual Taylor": (8, {"trials": 1, "method": "global", "criterion": "taylor", "gradual": 0.6}),
    "fine-tune": (12, {"trials": 1, "carryover": "fine_tune"}),
    "one shot": (36, {"trials": 1, "sparsity": [0.965]}),
}
ON_TABLES = {
    "12 trials": (24, {"trials": 12}),
    "one trial": (50, {"trials": 1}),
    "12 trials, gradual": (22, {"trials": 12, "gradual": 0.6}),
}


class Timed(SerialBackend):
    """Counts the CPU time of drawing, training and recording trials."""

    seconds = 0.0

    def run_trials(self, *arguments: Any) -> None:
        started = time.process_time()
        super().run_trials(*arguments)
        self.seconds += time.process_time() - started


def table_space(name: str) -> dict[str, Any]:
    """What `init` writes for the table, with a shorter dense round."""
    if name == "shapes":
        data = YAML(typ="safe").load(SPACES / "trigger.yaml")["data"]
        data = {
            side: data[side] | {"files": str(SPACES / "data/shapes.root")} for side in ("inputs", "targets")
        }
    else:
        inputs = {"files": name, "branch": "*", "exclude": "label"}
        data = {"inputs": inputs, "targets": {"files": name, "branch": "label"}}
    space = {"task": "classification", "data": data | {"split": {"validation": 0.15, "test": 0.15}}}
    problem = problem_of(space)
    space |= YAML(typ="safe").load(recipe(problem.task, problem.settings, problem.summary))
    del space["pruning"]["gradual"]  # the recipes decide
    return space | {"search": {"trials": 12, "metric": "roc_auc", "early_stopping": "none"}}


def follow(space: dict[str, Any], folder: Path, name: str, epochs: int, pruning: dict[str, Any]) -> Any:
    """The last round's scores under one recipe."""
    dense, out = folder / str(space["seed"]), folder / f"{space['seed']} {name} {epochs}"
    if not (out / "scores.json").exists():
        search_serially(space | {"pruning": None}, dense)
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(dense, out)
        backend, pruning = Timed(), space["pruning"] | pruning | {"training": {"epochs": epochs}}
        last = search_serially(space | {"pruning": pruning}, out, backend).rounds.iloc[-1]
        if "val_roc_auc" in last:
            scores = {split: last[f"{split}_roc_auc"] for split in ("val", "test")}
        else:
            columns = {split: f"{split}_misplaced_energy" for split in ("val", "test")}
            scores = {split: last[column] / last[f"baseline_{column}"] for split, column in columns.items()}
        (out / "scores.json").write_text(json.dumps(scores | {"seconds": backend.seconds}))
    return {"recipe": name, "seed": space["seed"], "epochs": epochs} | json.loads(
        (out / "scores.json").read_text()
    )


def main(data: str, *names: str) -> None:
    space, recipes = (SHOWERS, ON_SHOWERS) if data == "showers" else (table_space(data), ON_TABLES)
    folder, first = ROOT / "runs/recipes" / Path(data).stem, next(iter(recipes))
    rows: list[dict[str, Any]] = []
    for name in dict.fromkeys([first, *(names or recipes)]):
        epochs, pruning = recipes[name]
        seconds = follow(space | {"seed": 0}, folder, name, epochs, pruning)["seconds"]
        if rows and abs(seconds / rows[0]["seconds"] - 1) > EQUAL_WITHIN:
            epochs = max(1, round(epochs * rows[0]["seconds"] / seconds))
        rows += [follow(space | {"seed": seed}, folder, name, epochs, pruning) for seed in range(SEEDS)]
    table = pd.DataFrame(rows)
    reference = table[table["recipe"] == first].set_index("seed")
    for split in ("val", "test"):  # paired, since a seed fixes the split and the dense winner
        table[f"{split}_diff"] = table[split] - table["seed"].map(reference[split])
    groups = table.drop(columns="seed").groupby("recipe", sort=False)
    show(groups.mean().join(groups[["val_diff", "test_diff"]].std().add_suffix("_std")).reset_index())


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
