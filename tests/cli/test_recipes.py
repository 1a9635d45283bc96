"""The search that `init` writes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import problem_of, search_serially
from ruamel.yaml import YAML

from tune_sr.cli.recipes import recipe
from tune_sr.study.space import load_space


def table(events=400, columns=5):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(events, columns)).astype(np.float32)
    return values, values[:, 0] * values[:, 1] + 0.2 * generator.normal(size=events)


def space_for(inputs, targets, task="classification", train=None):
    """`train` stands in for the number of training events."""
    space = {"task": task, "data": {"inputs": inputs, "targets": targets}}
    problem = problem_of(space)
    summary = replace(problem.summary, events=problem.summary.events | ({"train": train} if train else {}))
    return space | YAML(typ="safe").load(recipe(problem.task, problem.settings, summary))


def test_the_search_for_a_table_finds_a_small_network_despite_useless_columns(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values, product = table(1500, 12)
    values[::3, 2:5], values[:, 5:8] = -999, np.exp(5 * values[:, 5:8])
    frame = pd.DataFrame(values).add_prefix("x").assign(label=(product > 0).astype(int))
    frame.to_csv("table.csv", index=False)
    run_cli("init", "table.csv")
    space = YAML(typ="safe").load(tmp_path / "space.yaml")
    space["search"]["trials"], space["pruning"]["trials"], space["training"]["epochs"] = 2, 1, 8
    rounds = search_serially(space, tmp_path / "run").rounds
    assert rounds["nonzero_weights"].tolist() == [12 * 64 + 64 * 32 + 32 * 2, 1000, 500, 250]
    best = rounds.query("recommended").iloc[0]
    assert best["round"] > 0 and best["test_roc_auc"] > 0.92


@pytest.mark.parametrize(
    ("edges", "metric", "tolerance"),
    [([0], "roc_auc", 0.002), ([1], None, 0.002), ([-0.3, 0.3], None, 0.01), (None, None, 0.02)],
)
def test_the_metric_and_the_tolerance_suit_the_targets(edges, metric, tolerance):
    values, product = table()
    task, targets = ("classification", np.digitize(product, edges)) if edges else ("regression", product)
    settings = load_space(space_for(values, targets, task)).settings
    assert (settings.search.metric, settings.pruning.tolerance) == (metric, tolerance)
    assert settings.model["standardize"] == "each"


def test_the_search_stays_valid_and_bounded_for_a_table_of_any_size():
    values, product = table(columns=150)
    steps = []
    for events in (3, 300, 30_000, 3_000_000, 10**9):
        space = space_for(values, (product > 0).astype(int), train=events)
        settings, (first, second) = load_space(space).settings, space["model"]["widths"]
        weights = 150 * first + first * second + second * 2
        kept = [weights - round(level * weights) for level in settings.pruning.levels()]
        assert kept[-4:] == [4000, 1000, 500, 250]
        trials = settings.search.trials + len(kept) * settings.pruning.trials
        steps.append(trials * settings.training["epochs"] / settings.training["batch_size"])
    assert steps == sorted(steps, reverse=True) and steps[0] > 100 * steps[-1]


def test_images_keep_their_own_model_and_a_short_search():
    values, product = table(columns=36)
    space = space_for(values.reshape(-1, 6, 6), (product > 0).astype(int))
    assert "model" not in space and space["search"]["trials"] == 6
