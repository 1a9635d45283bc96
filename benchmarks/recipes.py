"""Is a search in every round worth its cost? Recipes at equal total epochs, over three seeds.

All start from the same dense search. IDEAS vary one setting of a recipe each.
They run on the bundled sample, through the product's own rounds and ledger, in two plain processes.
"""

import contextlib
import io
import multiprocessing
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from common import SAMPLE, show

import tune_sr
from tune_sr import launch
from tune_sr.problem import Problem
from tune_sr.results.monitor import Monitor
from tune_sr.rounds import Rounds
from tune_sr.spec.space import load_space
from tune_sr.store.run import Run
from tune_sr.tasks import task_of
from tune_sr.training.devices import CPU
from tune_sr.training.evaluation import evaluate
from tune_sr.training.worker import Worker
from tune_sr.tuning.ledger import Ledger

LEVELS, BUDGET = [0.8, 0.93, 0.965], 12  # epochs for each round, over all its trials
DENSE = {
    "task": "super_resolution",
    "data": SAMPLE,
    "training": {"epochs": 12, "lr": {"loguniform": [3e-3, 6e-2]}, "flips": True},
    "search": {"trials": 3, "early_stopping": "none"},
    "checkpoints": {"keep": "all"},
    "plots": {"events": 0},
}
# One trial takes the last winner's values.
ONCE = {
    "sparsity": LEVELS,
    "method": "global",
    "trials": 1,
    "training": {"epochs": BUDGET},
}
RECIPES = {
    "search in every round": ONCE | {"trials": 3, "training": {"epochs": BUDGET // 3}},
    "tune once, rewind the rate": ONCE,
    "tune once, fine-tune": ONCE | {"carryover": "fine_tune"},
    "one shot": ONCE | {"sparsity": LEVELS[-1:], "training": {"epochs": BUDGET * len(LEVELS)}},
}
IDEAS = {
    "tune once, rewind the rate": ONCE,
    "gradual": ONCE | {"gradual": 0.6},
    "LAMP": ONCE | {"method": "lamp"},
    "per layer": ONCE | {"method": "layer"},
    "no flips in the rounds": ONCE | {"training": {"epochs": BUDGET, "flips": False}},
}


def search(space: dict[str, Any], out: Path) -> Any:
    def rounds_alone(problem: Problem, run: Run, monitor: Monitor, *_: object) -> None:
        def run_trials(ledger: Ledger) -> None:
            worker = Worker(problem, ledger.plan)
            while job := ledger.next_job():
                while ledger.record(job.number, worker.advance(job)):
                    pass

        Rounds(problem, run, monitor, run_trials).complete()

    launch._run_rounds = rounds_alone  # no latencies and no report
    with contextlib.redirect_stdout(io.StringIO()):
        return launch.launch(load_space(space), Run(out))


def ratios(results: Any) -> dict[str, float]:
    last = results.rounds.iloc[-1]
    return {
        s: last[f"{s}_misplaced_energy"] / last[f"baseline_{s}_misplaced_energy"] for s in ("val", "test")
    }


def averaged(space: dict[str, Any], results: Any) -> dict[str, float]:
    """The mean of the last round's two best trials' weights. They share a mask."""
    from common import problem_of

    from tune_sr.spec.trial import Training

    experiment, problem = results._winner(len(LEVELS))[0], problem_of(space)
    best = sorted(
        ((t.best("misplaced_energy", 1), t) for t in experiment.trials()),
        key=lambda pair: pair[0]["val_misplaced_energy"],
    )
    states = [results._problem.state(trial.checkpoint(row["epoch"]))["model"] for row, trial in best[:2]]
    model, task = results.model(len(LEVELS)), task_of(problem)
    model.load_state_dict(
        {name: torch.stack([state[name] for state in states]).mean(0) for name in states[0]}
    )
    objective, base = task.objective(model, Training(), CPU), results.rounds.iloc[-1]
    return {
        short: task.metric("misplaced_energy", evaluate(objective, problem.parts[name], 32))
        / base[f"baseline_{short}_misplaced_energy"]
        for short, name in (("val", "validation"), ("test", "test"))
    }


def dense_search(folder: Path, seed: int) -> list[dict[str, Any]]:
    return [{"recipe": "dense", "seed": seed} | ratios(search(DENSE | {"seed": seed}, folder / str(seed)))]


def follow(folder: Path, seed: int, name: str) -> list[dict[str, Any]]:
    pruning = (RECIPES | IDEAS)[name]
    space = DENSE | {"seed": seed, "pruning": pruning}
    results = search(space, shutil.copytree(folder / str(seed), folder / f"{seed} {name}"))
    assert results.epochs.query("round > 0").shape[0] == BUDGET * len(LEVELS)
    rows = [{"recipe": name, "seed": seed} | ratios(results)]
    if pruning["trials"] > 1:
        rows.append({"recipe": f"{name}, two best averaged", "seed": seed} | averaged(space, results))
    return rows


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
        main(list(RECIPES | IDEAS), pool.starmap, Path(scratch))
