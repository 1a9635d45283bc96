"""The front of accuracy against parameters, beside Optuna's NSGA-II and random search, at equal epochs.

Our search runs first, through the product's ledger. The peers then get the epochs that it used, and train
whole trials with the same epoch loop. NSGA-II's default population of 50 would be all of them, so it gets 10.
"""

import math
import multiprocessing
import tempfile
from pathlib import Path

import optuna
import pandas as pd
from common import SPACES, problem_of, search_serially, show

from tune_sr.spec.training import Training
from tune_sr.store.run import Experiment, Run
from tune_sr.training.job import Job, Start
from tune_sr.training.worker import begin_trial, set_up

EPOCHS, TRIALS, BATCH, WIDEST = 8, 50, 512, 96
RATES, TRANSFORMS = (3e-4, 0.1), ["log", "sqrt", "linear"]
REFERENCE = (math.log10(12_000), 0.8)  # above the largest network, and the least accuracy that counts
SHAPES = str(SPACES / "data/shapes.root")


def space_for(seed):
    branches = ["e_L*", "width_*", "cells_*", "ratio_*", "peak_L2", "core_L2"]
    return {
        "task": "classification",
        "seed": seed,
        "data": {
            "inputs": {"files": SHAPES, "branch": branches},
            "targets": {"files": SHAPES, "branch": "pdg"},
        },
        "model": {
            "widths": [{"int": [2, WIDEST]}, {"int": [2, WIDEST]}],
            "transform": {"choice": TRANSFORMS},
        },
        "training": {"epochs": EPOCHS, "batch_size": BATCH, "lr": {"loguniform": list(RATES)}},
        "search": {"objectives": ["accuracy", "parameters"], "trials": TRIALS},
    }


def hypervolume(points):
    """In decades of parameters times points of validation accuracy."""
    volume, best = 0.0, REFERENCE[1]
    for parameters, accuracy in sorted(points):
        volume += max(0, accuracy - best) * (REFERENCE[0] - math.log10(parameters))
        best = max(best, accuracy)
    return 100 * volume


def peer(sampler, problem, trials):
    node, start = set_up(problem), Start(Experiment(Run("."), 0))

    def objective(trial):
        model = {
            "name": "mlp",
            "widths": [trial.suggest_int(name, 2, WIDEST) for name in ("first", "second")],
        }
        model["transform"] = trial.suggest_categorical("transform", TRANSFORMS)
        training = Training(epochs=EPOCHS, batch_size=BATCH, lr=trial.suggest_float("lr", *RATES, log=True))
        ours = begin_trial(problem, node, start, Job(trial.number, model, training, trial.number))
        rows = [ours.advance().row for _ in range(EPOCHS)]
        parameters = sum(one.numel() for one in ours.compressed.model.parameters())
        return parameters, max(row.val["accuracy"] for row in rows if row)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
    study.optimize(objective, trials)
    return hypervolume(one.values for one in study.trials)


def compare(seed):
    with tempfile.TemporaryDirectory() as out:
        trials = search_serially(space_for(seed), Path(out)).trials
    ours = hypervolume(trials[["parameters", "val_accuracy"]].dropna().to_numpy().tolist())
    problem, whole = problem_of(space_for(seed)), math.ceil(trials["epochs"].sum() / EPOCHS)
    samplers = {
        "NSGA-II": optuna.samplers.NSGAIISampler(population_size=10, seed=seed),
        "random": optuna.samplers.RandomSampler(seed=seed),
    }
    peers = {name: peer(sampler, problem, whole) for name, sampler in samplers.items()}
    return {"seed": seed, "epochs": trials["epochs"].sum(), "tune_sr": ours} | peers


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        table = pd.DataFrame(pool.map(compare, range(5), 1))
    show(table)
    show(table.drop(columns="seed").agg(["mean", "std"]).reset_index())
