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
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch
from common import SAMPLE, show

import tune_sr
from tune_sr import launch
from tune_sr.plans import Winner, plan_round
from tune_sr.problem import Problem
from tune_sr.results.monitor import Monitor
from tune_sr.rounds import Rounds
from tune_sr.spec.space import load_space
from tune_sr.store.run import Experiment, Run
from tune_sr.tasks import task_of
from tune_sr.training.devices import CPU
from tune_sr.training.evaluation import evaluate
from tune_sr.training.worker import Worker
from tune_sr.tuning import sampler
from tune_sr.tuning.ledger import Ledger
from tune_sr.tuning.session import Runner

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
ONCE = {"sparsity": LEVELS, "method": "global", "trials": 1, "training": {"epochs": BUDGET}}
EVERY_ROUND = ONCE | {"trials": 3, "training": {"epochs": BUDGET // 3}}
ONE_SHOT = ONCE | {"sparsity": LEVELS[-1:], "training": {"epochs": BUDGET * len(LEVELS)}}
RECIPES = {
    "search in every round": EVERY_ROUND,
    "tune once, rewind the rate": ONCE,
    "tune once, fine-tune": ONCE | {"carryover": "fine_tune"},
    "one shot": ONE_SHOT,
}
IDEAS = {
    "search the criterion too": EVERY_ROUND,
    "search with earlier rounds' trials": EVERY_ROUND,
    "search in every round, LAMP": EVERY_ROUND | {"method": "lamp"},
    "one shot, LAMP": ONE_SHOT | {"method": "lamp"},
    "gradual": ONCE | {"gradual": 0.6},
    "LAMP": ONCE | {"method": "lamp"},
    "per layer": ONCE | {"method": "layer"},
    "no flips in the rounds": ONCE | {"training": {"epochs": BUDGET, "flips": False}},
}


class Serial(Runner):
    def run_trials(self, problem: Problem, lease: Any, ledger: Ledger) -> None:
        while job := ledger.next_job():
            worker = self.worker(problem, ledger.plan, job.number)
            while ledger.record(job.number, worker.advance(job)):
                pass

    def worker(self, problem: Problem, plan: Any, number: int) -> Worker:
        return Worker(problem, plan)


def earlier(experiment: Experiment) -> list[Experiment]:
    return [Experiment(experiment.run, number) for number in range(experiment.round)]


class Criteria(Serial):
    """Each of a round's three trials starts from the mask of another method."""

    def worker(self, problem: Problem, plan: Any, number: int) -> Worker:
        pruning = problem.settings.pruning.model_copy(update={"method": ("global", "lamp", "layer")[number]})
        varied = replace(problem, settings=problem.settings.model_copy(update={"pruning": pruning}))
        chain = [Winner(one, one.result()) for one in earlier(plan.experiment)]
        return Worker(problem, plan_round(varied, plan.experiment, chain))


class Remembering(Serial):
    """TPE also sees the earlier rounds' trials. Each counts by how far it is behind its round's best."""

    def run_trials(self, problem: Problem, lease: Any, ledger: Ledger) -> None:
        def behind(records: list[Any]) -> list[tuple[Any, float]]:
            scores = [record.best("misplaced_energy", 1)["val_misplaced_energy"] for record in records]
            return [(record, score - min(scores)) for record, score in zip(records, scores, strict=True)]

        def remembering(tree: Any, fixed: Any, history: Any, *rest: Any) -> Any:
            return suggest(tree, fixed, past + behind([record for record, _ in history]), *rest)

        past = [entry for one in earlier(ledger.plan.experiment) for entry in behind(one.trials())]
        suggest = sampler.suggest
        with mock.patch.object(sampler, "suggest", remembering):
            super().run_trials(problem, lease, ledger)


RUNNERS = {"search the criterion too": Criteria, "search with earlier rounds' trials": Remembering}


def search(space: dict[str, Any], out: Path, runner: type[Serial] = Serial) -> Any:
    def rounds_alone(problem: Problem, run: Run, monitor: Monitor, lease: Any, own: Runner) -> None:
        Rounds(problem, run, monitor, lambda ledger: own.run_trials(problem, lease, ledger)).complete()

    launch._run_rounds = rounds_alone  # no latencies and no report
    with contextlib.redirect_stdout(io.StringIO()):
        return launch.launch(load_space(space), Run(out), runner=runner())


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
    out = shutil.copytree(folder / str(seed), folder / f"{seed} {name}")
    results = search(space, out, RUNNERS.get(name, Serial))
    assert results.epochs.query("round > 0").shape[0] == BUDGET * len(LEVELS)
    rows = [{"recipe": name, "seed": seed} | ratios(results)]
    if name == "search in every round":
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
