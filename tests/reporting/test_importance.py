"""Which hyperparameters mattered."""

import numpy as np
import pandas as pd

from tune_sr.reporting.importance import importances
from tune_sr.tasks.metric import Metric

METRIC = Metric("score", "max")


def trials(count, score, seed=0):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.random((count, 3)), columns=["training.a", "training.b", "training.c"])
    table["model.kind"] = generator.choice(["p", "q", "r"], count)
    return table.assign(status="complete", val_score=score(table) + 0.02 * generator.normal(size=count))


def test_it_finds_an_optimum_and_a_choice_and_nothing_else():
    found = importances(
        trials(64, lambda t: 0.1 * (t["model.kind"] == "q") - 2 * (t["training.a"] - 0.5) ** 2), METRIC
    )
    assert found["training.a"] > 0.6 > found["model.kind"] > 0.05
    assert found["training.b"] == found["training.c"] == 0


def test_a_value_that_a_sampler_settles_on_gets_no_credit_for_another():
    table = trials(64, lambda t: t["training.a"])
    table["training.b"] = table["training.a"] + 0.3 * table["training.b"]
    found = importances(table, METRIC)
    assert found["training.a"] > 0.9 and found["training.b"] < 0.01


def test_diverged_trials_count_and_noise_seldom_does():
    table = trials(30, lambda t: 0)
    table.loc[table["training.c"] > 0.5, ["status", "val_score"]] = "diverged", np.nan
    assert importances(table, METRIC)["training.c"] > 0.5
    alarms = [any(importances(trials(12, lambda t: 0, seed), METRIC).values()) for seed in range(60)]
    assert np.mean(alarms) < 0.2
