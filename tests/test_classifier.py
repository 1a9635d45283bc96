"""The classifier that tells drawn showers from true ones."""

import numpy as np
import pytest
from helpers import ROOT, splits_of

from tune_sr.data.events import flatten
from tune_sr.tasks.super_resolution.classifier import Contest
from tune_sr.tasks.super_resolution.texture import texture


def interval(contest, generator):
    events = len(contest.weights)
    return np.quantile(contest.resampled(generator.integers(events, size=(100, events))), [0.025, 0.975])


def test_two_samples_of_geant4_cannot_be_told_apart_and_a_blurred_one_can():
    data = {"inputs": {"coarsen": [1, 2, 2]}, "targets": str(ROOT / "tune_sr/sample/sample_hr.root")}
    split = splits_of({"task": "super_resolution", "data": data}).train
    layout, images = split.events.layouts[1], split.take(np.arange(600))[1]

    def features(images):
        cells = flatten(images).numpy()
        return texture(layout, cells, np.flatnonzero(cells >= 0.125), np.array([0.125, 1e4]), range(6))

    first, second = features(images[:300]), features(images[300:])
    low, high = interval(Contest.between(first, second, None), np.random.default_rng(0))
    assert 0.35 < low < 0.5 < high < 0.65
    blurred = features(0.9 * images[:300] + 0.1 * images[:300].roll(1, -1))
    assert Contest.between(blurred, second, None).auc() > 0.9


def test_the_interval_covers_chance_as_often_as_it_says():
    generator = np.random.default_rng(0)
    contests = [Contest.between(*generator.normal(size=(2, 150, 8)), None) for _ in range(200)]
    low, high = np.transpose([interval(contest, generator) for contest in contests])
    assert np.mean([contest.auc() for contest in contests]) == pytest.approx(0.5, abs=0.01)
    assert 0.9 <= np.mean((low < 0.5) & (high > 0.5)) < 0.995


def test_it_comes_near_the_best_auc_and_follows_the_weights():
    drawn, true = np.random.default_rng(0).normal(size=(2, 4000, 3))
    drawn[:2000, 0] += 1  # the best AUC for those is Φ(1/√2)
    weights = np.repeat([1.0, 0.0], 2000)
    assert Contest.between(drawn, true, weights).auc() == pytest.approx(0.760, abs=0.02)
    assert Contest.between(drawn, true, 1 - weights).auc() == pytest.approx(0.5, abs=0.03)
    assert np.isnan(Contest.between(drawn[:20], true[:20], None).auc())
