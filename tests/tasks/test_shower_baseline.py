"""The even split's noise thresholds, and which layers count as copied."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import FORMS, misplaced_energy, problem_of, search_serially, showers

from tune_sr.tasks.super_resolution.baseline import EvenSplit
from tune_sr.tasks.super_resolution.details import copied_layers


def sparse_showers(events=300):
    generator = np.random.default_rng(0)
    lit = (generator.random((events, 2, 6, 6)) < 0.1) * generator.exponential(200, (events, 2, 6, 6))
    return lit.repeat(2, 2).repeat(2, 3) * generator.uniform(0.1, 0.4, (events, 2, 12, 12))


def sums(fine):
    return fine.reshape(len(fine), -1, 6, 2, 6, 2).sum((3, 5))


def space_of(path, coarse, fine, weights=None, **changes):
    np.savez(path, coarse=coarse, fine=fine, w=np.ones(len(fine)) if weights is None else weights)
    data = {"inputs": str(path), "targets": str(path), "check_alignment": False}
    return showers(data=data | ({} if weights is None else {"weight": "w"}), **changes)


def cut_and_split(coarse, fine, threshold):
    """Return each event's Σ|error| in each layer."""
    return np.abs(np.where(coarse >= threshold, coarse, 0).repeat(2, 2).repeat(2, 3) / 4 - fine).sum((2, 3))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_cut_is_the_best_multiple_of_each_layers_noise(tmp_path, is_weighted):
    fine, generator = sparse_showers(), np.random.default_rng(1)
    is_loud = np.arange(300) % 2 == 0
    noise = np.array([5, 30])[:, None, None] * np.where(is_loud, 2, 1)[:, None, None, None]
    coarse = sums(fine) + noise * generator.normal(size=(300, 2, 6, 6))
    weights = np.where(is_loud & is_weighted, 1e-6, 1)
    problem = problem_of(space_of(tmp_path / "x.npz", coarse, fine, weights if is_weighted else None))
    train = problem.open_splits().train
    coarse, fine, weights = (values[train.indices] for values in (coarse, fine, weights))
    cuts = np.arange(0, 8, 0.05)[:, None, None, None] * np.array([5, 30])[:, None, None]
    best = min(weights @ cut_and_split(coarse, fine, cut).sum(1) for cut in cuts)
    predicted = problem.scorer.baseline(train)(train.take(np.arange(len(train)))[0]).numpy()
    assert weights @ np.abs(predicted - fine).sum((1, 2, 3)) == pytest.approx(best, rel=5e-3)


def test_the_thresholds_come_from_the_training_events_and_serve_new_ones(tmp_path, run_cli):
    fine, generator = sparse_showers(), np.random.default_rng(1)
    coarse = sums(fine) + 10 * generator.normal(size=(300, 2, 6, 6))
    space = space_of(tmp_path / "x.npz", coarse, fine, training={"epochs": 1}, search={"trials": 1})
    results = search_serially(space, tmp_path / "run")
    cuts, test = np.reshape(results._stored.summary.fitted["noise_above"], (2, 1, 1)), results.split["test"]
    wanted = cut_and_split(coarse[test], fine[test], cuts).sum() / 2 / fine[test].sum()
    assert results.rounds["baseline_test_misplaced_energy"][0] == pytest.approx(wanted, rel=1e-4)

    louder = sums(fine) + 50 * generator.normal(size=coarse.shape)
    louder[results.split["train"]] = coarse[results.split["train"]]
    other = problem_of(space_of(tmp_path / "other.npz", louder, fine))
    assert other.summary.fitted["noise_above"] == cuts.ravel().tolist()

    np.savez(tmp_path / "new.npz", coarse=2 * louder[test], fine=2 * fine[test])
    table = run_cli("evaluate", tmp_path / "run", "--input", tmp_path / "new.npz", "--csv")
    found = pd.read_csv(io.StringIO(table[table.index("round,") :]), nrows=1)["baseline_misplaced_energy"][0]
    wanted = cut_and_split(2 * louder[test], 2 * fine[test], cuts).sum() / 4 / fine[test].sum()
    assert found == pytest.approx(wanted, rel=1e-4)


def test_negative_signals_survive_the_cut(tmp_path):
    fine = sparse_showers() * np.where(np.arange(300) % 2, 1, -1)[:, None, None, None]
    coarse = sums(fine) + 10 * np.random.default_rng(1).normal(size=(300, 2, 6, 6))
    fitted = problem_of(space_of(tmp_path / "x.npz", coarse, fine)).summary.fitted
    assert all(15 < cut < 50 for cut in fitted["noise_above"] + fitted["noise_below"])


def test_real_noisy_showers_have_a_sound_baseline_and_no_copied_layer():
    problem = problem_of(showers(data={"inputs": str(FORMS / "noisy_lr.root")}))
    test, summary = problem.open_splits().test, problem.summary
    assert misplaced_energy(EvenSplit(summary), test) < 0.33 and copied_layers(summary) == []
    assert misplaced_energy(EvenSplit(replace(summary, fitted={})), test) > 1.2  # without the thresholds


@pytest.mark.parametrize("form", ["clean", "upsampled"])
def test_inputs_without_noise_get_no_cut_and_keep_their_copied_layer(form):
    summary = problem_of(showers(data={"inputs": str(FORMS / f"{form}_lr.root")})).summary
    assert "noise_above" not in summary.fitted and copied_layers(summary) == [1]


def test_a_sampling_fraction_is_no_noise(tmp_path):
    fine = sparse_showers() * (np.random.default_rng(1).random((300, 2, 12, 12)) < 0.3)
    assert (
        "noise_above" not in problem_of(space_of(tmp_path / "x.npz", 0.8 * sums(fine), fine)).summary.fitted
    )


def test_a_faint_layer_with_other_values_is_not_copied(tmp_path):
    fine = np.random.default_rng(0).random((30, 3, 4, 4)) * np.array([1000, 1, 1])[:, None, None]
    layers = {
        "E_L1": fine[:, 0].reshape(30, 2, 2, 2, 2).sum((2, 4)),
        "E_L2": fine[:, 1, ::-1],
        "E_L3": fine[:, 2],
    }
    np.savez(tmp_path / "x.npz", fine=fine, **layers)
    data = {"inputs": {"files": str(tmp_path / "x.npz"), "branch": "E"}, "targets": str(tmp_path / "x.npz")}
    summary = problem_of(showers(data=data)).summary
    assert summary.conserved and copied_layers(summary) == [2]
