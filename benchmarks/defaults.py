"""What `init` and `search` give on a table without any editing, beside XGBoost on the same split.

defaults.py [FILE[:TARGET]...] takes the bundled shower shapes unless files are named. It needs xgboost.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xgboost
from common import SEARCH, SPACES, problem_of, show, timed
from sklearn.metrics import roc_auc_score

import tune_sr
from tune_sr.data.loading.events import flatten

SHAPES = SPACES / "data/shapes.root"
TREES = {"n_estimators": 1500, "learning_rate": 0.03, "early_stopping_rounds": 50, "n_jobs": 2}


def auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean AUC of each class against the rest."""
    return np.mean([roc_auc_score(labels == index, own) for index, own in enumerate(probabilities.T)])


def mean_error(truth: np.ndarray, predicted: np.ndarray) -> float:
    return np.abs(predicted.ravel() - truth).mean()


def compare(table: str, folder: Path) -> dict[str, Any]:
    file, _, target = table.partition(":")
    init = [
        sys.executable,
        "-m",
        "tune_sr",
        "init",
        Path(file).resolve(),
        *["--target", target] * bool(target),
    ]
    options = {"cwd": folder, "env": os.environ | {"TUNE_SR_CACHE": str(folder / "cache")}}
    timed(init, **options)
    seconds, _ = timed([*SEARCH, "space.yaml", "--out", "run"], **options)
    results, problem = tune_sr.load(folder / "run"), problem_of(folder / "space.yaml")
    classes, arrays = problem.summary.classes, {}
    for name, split in problem.open_splits()._asdict().items():
        inputs, targets = split.take(np.arange(len(split)))
        truth = targets.numpy().ravel()
        arrays[name] = flatten(inputs).numpy(), np.searchsorted(classes, truth) if classes else truth
        if name == "test":
            with torch.no_grad():
                outputs = results.model()(inputs).double()
    trees = (xgboost.XGBClassifier if classes else xgboost.XGBRegressor)(**TREES)
    trees.fit(*arrays["train"], eval_set=[arrays["validation"]], verbose=False)
    features, truth = arrays["test"]
    score = auc if classes else mean_error
    ours = (outputs.softmax(1) if classes else outputs).numpy()
    theirs = (trees.predict_proba if classes else trees.predict)(features)
    resamples = np.random.default_rng(0).integers(len(truth), size=(200, len(truth)))
    differences = [
        score(truth[drawn], ours[drawn]) - score(truth[drawn], theirs[drawn]) for drawn in resamples
    ]
    return {
        "table": Path(table).name,
        "events": sum(problem.summary.events.values()),
        "inputs": features.shape[1],
        "seconds": round(seconds),
        "weights": results.rounds.query("recommended")["nonzero_weights"].item(),
        "test": "AUC" if classes else "mean error",
        "tune_sr": score(truth, ours),
        "XGBoost": score(truth, theirs),
        "error of the difference": np.std(differences),
    }


if __name__ == "__main__":
    for argument in sys.argv[1:] or [f"{SHAPES}:pdg", f"{SHAPES}:energy"]:
        with tempfile.TemporaryDirectory() as scratch:
            show([compare(argument, Path(scratch))])
