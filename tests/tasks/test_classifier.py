"""The classifier that tells drawn showers from true ones."""

import numpy as np
import pytest
from helpers import ROOT, splits_of
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tune_sr.data.layout import Layout
from tune_sr.data.loading.events import flatten
from tune_sr.tasks.super_resolution.classifier import Contest
from tune_sr.tasks.super_resolution.physics import Physics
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


def layered(generator, events):
    """Return showers of 45 layers, as (events, layers, cells)."""
    depth = np.arange(45) + 0.5
    profile = depth ** generator.normal(4, 0.5, (events, 1)) * np.exp(-depth / 3.5)
    profile *= generator.lognormal(0, 0.3, profile.shape) * 1e4 / profile.sum(1, keepdims=True)
    return (profile[..., None] * generator.dirichlet(np.ones(4), (events, 45))).astype(np.float32)


@pytest.mark.parametrize(("events", "swapped"), [(150, [3, 4]), (600, [36, 37]), (600, [])])
def test_it_finds_swapped_layers_as_well_as_a_regression_on_their_energies(events, swapped):
    generator = np.random.default_rng(0)
    drawn, true = layered(generator, events), layered(generator, events)
    drawn[:, swapped] = drawn[:, swapped[::-1]]
    physics = Physics(Layout(("E",), ((45, 2, 2),)), 1e-4, 1e4)
    found = physics.metric("classifier_auc", physics.per_event(*np.reshape([drawn, true], (2, events, -1))))
    labels, energies = np.repeat([1, 0], events), np.log(np.vstack([drawn, true]).sum(2))
    regression = make_pipeline(StandardScaler(), LogisticRegression())
    scores = cross_val_predict(regression, energies, labels, method="decision_function")
    assert found == pytest.approx(roc_auc_score(labels, scores), abs=0.04)
    assert (found > 0.65) == bool(swapped)


def test_choosing_among_regressions_leaves_chance_at_one_half():
    samples = np.random.default_rng(0).normal(size=(60, 2, 100, 10))
    found = [Contest.between(*sample, None, energies=4).auc() for sample in samples]
    assert np.mean(found) == pytest.approx(0.5, abs=0.02)


def test_copies_within_a_group_teach_it_nothing():
    drawn, true = np.random.default_rng(0).normal(size=(2, 60, 40)).repeat(8, 1)
    assert Contest.between(drawn, true, None).auc() > 0.85
    assert Contest.between(drawn, true, None, np.arange(480) // 8).auc() < 0.62


def test_right_energies_do_not_hide_a_faint_fault_in_the_rest():
    drawn, true = np.random.default_rng(0).normal(size=(2, 600, 60))
    drawn[:, 0] += 0.5
    drawn[:, -6:] = true[:, -6:]
    assert Contest.between(drawn, true, None, energies=6).auc() > 0.56
