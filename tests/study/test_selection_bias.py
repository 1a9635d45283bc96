"""The discount for the luck of a dense winner that was chosen from many trials."""

import numpy as np
import pytest
import torch
from helpers import search_serially

from tune_sr.study.chain.selection_bias import selection_bias, winners_luck


@pytest.mark.parametrize(("trials", "expected_maximum"), [(1, 0), (2, 0.564), (10, 1.539), (50, 2.249)])
def test_equal_trials_gain_the_expected_maximum_of_normal_noise(trials, expected_maximum):
    assert winners_luck([3.0] * trials, 0.1) == pytest.approx(0.1 * expected_maximum, abs=0.004)


def test_a_clear_winner_has_had_no_luck_and_no_round_is_judged_harder():
    differences = np.array([-0.1, 0.1, np.nan])
    assert selection_bias([0, *[5] * 40], [1], differences) == pytest.approx(0, abs=1e-9)
    assert selection_bias([0, *[5] * 40], [1] * 8, differences) == 0
    assert selection_bias([0] * 40, [1], np.full(3, np.nan)) == 0


@pytest.mark.parametrize("spread", [0, 1, 5])
def test_the_estimate_is_near_the_true_luck_or_somewhat_below(spread):
    generator = np.random.default_rng(0)
    quality, noise = generator.normal(size=(2, 200, 32))
    scores = spread * quality + noise
    true = 2.070 / np.hypot(1, spread)  # the expected maximum of 32, times the noise's share of it
    assert 0.65 * true < np.mean([winners_luck(one, 1) for one in scores]) < 1.15 * true


def test_a_search_allows_for_the_luck_of_its_dense_round(tmp_path):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(400, 6)).astype(np.float32)
    labels = (inputs[:, 0] + generator.normal(size=400) > 0).astype(int)
    space = {
        "task": "classification",
        "data": {"inputs": inputs, "targets": labels},
        "model": {"widths": [8]},
        "training": {"epochs": 3, "batch_size": 64, "lr": {"uniform": [0.05, 0.06]}},
        "search": {"trials": 12, "early_stopping": "none", "metric": "loss"},
        "pruning": {"sparsity": [0.3, 0.5], "trials": [1, 12]},
    }
    results = search_serially(space, tmp_path / "run")
    events = results.split["validation"]
    features, truth = torch.from_numpy(inputs[events]), torch.from_numpy(labels[events])
    dense, pruned = (
        torch.nn.functional.cross_entropy(results.model(number)(features), truth, reduction="none").detach()
        for number in (0, 1)
    )
    noise = float((dense - pruned).std()) / np.sqrt(2 * len(events))
    wanted = winners_luck(results.trials.query("round == 0")["val_loss"].tolist(), noise)
    assert wanted > 0
    assert results.rounds["selection_bias"].tolist() == pytest.approx([0, wanted, 0], rel=0.1)
