"""`shares` on inputs that do not sum to the targets: noise, zero suppression and a sampling fraction."""

import runpy

import numpy as np
import pytest
import torch
import uproot
from c_programs import needs
from helpers import FORMS, problem_of, search_serially, showers

import tune_sr
from tune_sr import InputError
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import flatten
from tune_sr.data.statistics.calibration import calibrations_of
from tune_sr.export.check import export
from tune_sr.export.trained import load_trained
from tune_sr.models.losses import CellLoss
from tune_sr.tasks.super_resolution.scoring import ImagesWithLoss

EVENTS = 240
BLOCKS = [[2, 2], [1, 1], [4, 4]]


def showers_of(seed):
    """Return round showers of three layers, at random places and with a threshold of 1."""
    generator = np.random.default_rng(seed)
    centres, places = generator.uniform(2, 14, (2, EVENTS, 1, 1, 1)), np.arange(16)
    distance = np.hypot(places[:, None] - centres[0], places - centres[1])
    fine = generator.uniform(300, 900, (EVENTS, 3, 1, 1)) * np.exp(-1.5 * distance)
    return np.where(fine > 1, fine, 0).astype("f4")


FINE = showers_of(0)
SUMS = [FINE[:, n].reshape(EVENTS, 16 // a, a, 16 // b, b).sum((2, 4)) for n, (a, b) in enumerate(BLOCKS)]
NOISE = [np.random.default_rng(n).normal(size=layer.shape) for n, layer in enumerate(SUMS)]
SIGNS = np.where(np.arange(EVENTS) % 2, 1, -1)[:, None, None]
# The first layer has a sampling fraction, a pedestal and noise, the second noise, and the third is exact.
DETECTOR = [0.2 * SUMS[0] + 50 + 2 * NOISE[0], SUMS[1] + 5 * NOISE[1], SUMS[2]]


def space_of(folder, inputs, fine=FINE, **changes):
    np.savez(folder / "x.npz", fine=fine, **{f"E_L{n + 1}": one.astype("f4") for n, one in enumerate(inputs)})
    data = {"inputs": {"files": str(folder / "x.npz"), "branch": "E"}, "targets": str(folder / "x.npz")}
    sections = {"model": {"width": 16}, "training": {"epochs": 8, "lr": 0.02}, "search": {"trials": 1}}
    return showers(data=data, **sections | changes)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noisy")
    space = space_of(folder, DETECTOR, pruning={"sparsity": [0.7], "trials": 1})
    return folder, search_serially(space, folder / "run")


def predictions(results, number=0):
    test = results.split["test"]
    with torch.no_grad():
        return results.model(number)([torch.tensor(one[test]).float() for one in DETECTOR]).numpy(), test


def test_each_layer_is_calibrated(run):
    first, second, third = calibrations_of(run[1]._stored.summary)
    assert (first.gain, first.pedestal, first.noise) == pytest.approx((5, 50, 2), rel=0.1)
    assert (second.gain, second.pedestal, second.noise) == pytest.approx((1, 0, 5), rel=0.1)
    assert second.high > 5 and not second.is_signed and not third.is_estimated


def test_it_beats_the_calibrated_even_split_and_keeps_the_energy(run, run_cli):
    folder, results = run
    (predicted, test), row = predictions(results), results.rounds.iloc[0]
    response = predicted.sum() / FINE[test].sum()
    assert row["test_misplaced_energy"] == pytest.approx(
        np.abs(predicted - FINE[test]).sum() / 2 / FINE[test].sum()
    )
    assert row["test_misplaced_energy"] < 0.6 * row["baseline_test_misplaced_energy"] < 0.6 * 0.4
    assert row["test_energy_response"] == pytest.approx(response) and abs(response - 1) < 0.03
    (featured,) = results.rounds["test_energy_response"][results.rounds["recommended"]]
    assert f"energy response is {featured:.3f}" in run_cli("compare", folder / "run")


def test_cells_within_the_noise_stay_empty_and_an_exact_layer_stays_exact(run):
    (predicted, test), second = predictions(run[1]), calibrations_of(run[1]._stored.summary)[1]
    assert not predicted[:, 1][DETECTOR[1][test] < second.high].any() and predicted.min() == 0
    np.testing.assert_allclose(predicted[:, 2].reshape(-1, 4, 4, 4, 4).sum((2, 4)), SUMS[2][test], rtol=1e-5)


@pytest.mark.parametrize("number", [0, 1])
def test_the_exports_equal_the_model(run, number):
    needs("cc")
    trained = load_trained(run[1]._stored, run[1]._stored.winner(number))
    assert export(trained, ".c").deviation < 1e-5 and export(trained, ".onnx").deviation < 1e-5


def test_the_firmware_of_a_noisy_layer_gives_the_models_fine_cells(run_cli, tmp_path):
    needs("cc", "g++")
    sections = {
        "quantization": {"bits": 6, "target": "hls4ml"},
        "training": {"epochs": 1},
        "model": {"width": 4},
    }
    results = search_serially(space_of(tmp_path, DETECTOR[:1], FINE[:, :1], **sections), tmp_path / "run")
    run_cli("export", tmp_path / "run", "--output", tmp_path / "hls", "--format", "hls4ml")
    coarse = DETECTOR[0][results.split["validation"]].astype("f4")
    script = runpy.run_path(str(tmp_path / "hls/L1/prepare.py"))
    outputs = np.loadtxt(tmp_path / "hls/L1/tb_data/tb_output_predictions.dat")
    found = script["finish"](outputs) * script["energies"]({"E_L1": coarse}, outputs)[:, None]
    event, row, column = script["lit_cells"]({"E_L1": coarse})
    blocks = results.model()(torch.tensor(coarse)).detach().view(-1, 8, 2, 8, 2).numpy()
    np.testing.assert_allclose(found, blocks[event, row, :, column].reshape(-1, 4), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("loss", "flip", "activation", "signs"),
    [("l1", 0, "relu", 1), ("l1", 3, "relu", SIGNS), ("huber", 1, "silu", SIGNS), ("mse", 2, "relu", 1)],
)
def test_the_fast_path_equals_whole_images_with_gradients(tmp_path, loss, flip, activation, signs):
    inputs = [0.2 * signs * SUMS[0] + 50 + 2 * NOISE[0], signs * SUMS[1] + 5 * NOISE[1], signs * SUMS[2]]
    problem = problem_of(space_of(tmp_path, inputs, FINE * np.reshape(signs, (-1, 1, 1, 1))))
    assert calibrations_of(problem.summary)[1].is_signed == (signs is SIGNS)
    model = problem.models.build({"name": "shares", "width": 8, "activation": activation})
    ways = model.fast_path(CellLoss(loss), Loader()), ImagesWithLoss(model, Loader(), None, CellLoss(loss))
    batches = [way.batch(problem.open_splits().train, np.array([7, 0, 2, 3]), flip) for way in ways]
    losses = [way(batch).loss for way, batch in zip(ways, batches, strict=True)]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    gradients = [torch.autograd.grad(one, list(model.parameters())) for one in losses]
    torch.testing.assert_close(
        *gradients, rtol=1e-3, atol=1e-4 * max(one.abs().max() for one in gradients[1])
    )
    with torch.no_grad():
        for name, values in ways[1].per_event(batches[1]).items():
            np.testing.assert_allclose(ways[0].per_event(batches[0])[name], values, rtol=1e-4)


def test_a_mere_sampling_fraction_is_undone_exactly(tmp_path):
    problem = problem_of(space_of(tmp_path, [0.03 * one for one in SUMS]))
    inputs, truth = problem.open_splits().test.take(np.arange(20))
    predicted = problem.models.build({"name": "shares"})(inputs)
    torch.testing.assert_close(predicted.sum((2, 3)), truth.sum((2, 3)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("loss", ["l1", "torch.nn:L1Loss"])
def test_the_cells_that_pass_a_zero_suppression_keep_their_energy(tmp_path, loss):
    inputs = [np.where(one > 45, one, 0) for one in SUMS]
    space = space_of(tmp_path, inputs, training={"epochs": 5, "lr": 0.02, "loss": loss})
    row = search_serially(space, tmp_path / "run").rounds.iloc[0]
    assert row["test_energy_response"] == pytest.approx(sum(map(np.sum, inputs)) / FINE.sum(), abs=0.02)
    assert row["test_misplaced_energy"] < 0.7 * row["baseline_test_misplaced_energy"]


def test_a_stated_threshold_counts_in_units_of_the_noise(run):
    stored = run[1]._stored
    model = stored.models.build({"name": "shares", "threshold": 3})
    assert [one.high for one in model.calibrations] == pytest.approx([56, 15, 0], rel=0.1)


def test_splits_refuses_noise(tmp_path):
    with pytest.raises(InputError, match=r"do not sum to the inputs.*Use model.name: shares"):
        problem_of(space_of(tmp_path, DETECTOR, model={"name": "splits"}))


def coarsened(folder, fine=FINE, noise=(3, 0, 10), seed=0):
    np.savez(folder / "fine.npz", fine=fine)
    data = {"inputs": {"coarsen": BLOCKS, "noise": list(noise)}, "targets": str(folder / "fine.npz")}
    return showers(data=data, seed=seed, training={"epochs": 1}, search={"trials": 1})


def test_the_noise_beside_coarsen_follows_from_the_seed_and_the_event(tmp_path):
    inputs = tune_sr.dataset(coarsened(tmp_path))[:][0]
    noise = [own.numpy() - sums for own, sums in zip(inputs, SUMS, strict=True)]
    assert [one.std() for one in noise] == pytest.approx([3, 0, 10], rel=0.05, abs=1e-3)
    assert abs(np.corrcoef(noise[0][1:].ravel(), noise[0][:-1].ravel())[0, 1]) < 0.05
    backwards = tune_sr.dataset(coarsened(tmp_path, FINE[::-1]))[:][0]
    assert torch.equal(flatten(backwards).flip(0), flatten(inputs))
    assert not torch.equal(tune_sr.dataset(coarsened(tmp_path, seed=1))[:][0][0], inputs[0])


def test_predict_adds_the_same_noise_to_fine_images(run_cli, tmp_path):
    space = coarsened(tmp_path)
    wanted = search_serially(space, tmp_path / "run").model()(tune_sr.dataset(space)[:][0]).detach()
    run_cli("predict", tmp_path / "run", "--input", tmp_path / "fine.npz", "--output", tmp_path / "p.root")
    np.testing.assert_allclose(
        uproot.open(tmp_path / "p.root")["EventTree"]["fine"].array(), wanted, atol=1e-3
    )


def test_noise_needs_coarsen_and_a_value_for_each_layer(tmp_path):
    with pytest.raises(InputError, match=r"has 2 values, but the coarse image .* has 3 layers"):
        problem_of(coarsened(tmp_path, noise=(1, 2)))
    with pytest.raises(InputError, match="Add 'coarsen'"):
        problem_of(showers(data={"inputs": {"files": str(FORMS / "clean_lr.root"), "noise": 1}}))
