"""Several target images, such as charged and neutral, as parts of each cell's energy."""

import numpy as np
import pytest
import torch
import uproot
from helpers import FORMS, problem_of, search_serially, showers

from tune_sr import InputError
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import flatten
from tune_sr.models.losses import CellLoss
from tune_sr.tasks.super_resolution.scoring import ImagesWithLoss

GENERATOR = np.random.default_rng(0)
FINE = GENERATOR.exponential(size=(80, 2, 2, 4, 4)) * GENERATOR.uniform(1, 9, (80, 1, 1, 1, 1))
FINE = (FINE * np.array([[30, 3], [1, 9]])[..., None, None]).astype("f4")  # event, part, layer, row, column


def coarse_of(fine):
    return fine.reshape(*fine.shape[:-2], 2, 2, 2, 2).sum((-3, -1))


def space_of(folder, targets, inputs=None, model="shares", **data):
    """`inputs` are branches, or else a block to coarsen by."""
    branches = inputs if isinstance(inputs, dict) else {}
    np.savez(folder / "x.npz", **targets, **branches)
    files = str(folder / "x.npz")
    data["targets"] = {"files": files, "branch": list(targets)}
    data["inputs"] = {"files": files, "branch": list(branches)} if branches else {"coarsen": inputs or [2, 2]}
    training = {"epochs": 8, "lr": 0.02}
    return showers(data=data, model={"name": model}, training=training, search={"trials": 1})


def named(*names):
    """Return FINE as two branches of two layers, or as four of one."""
    images = FINE if len(names) == 2 else FINE.reshape(-1, 4, 4, 4)
    return dict(zip(names, images.swapaxes(0, 1), strict=True))


TOTAL, APART = {"lr": coarse_of(FINE.sum(1))}, {"lr": coarse_of(FINE).reshape(-1, 4, 2, 2)}
IN_DEPTH = {"lr": coarse_of(FINE.sum(2))}
EITHER = FINE + FINE.swapaxes(1, 2)  # its parts and its layers sum alike
NOISY = {"lr": 1e-3 * (TOTAL["lr"] + GENERATOR.normal(0, 50, TOTAL["lr"].shape))}


@pytest.mark.parametrize(
    ("targets", "inputs", "data", "wanted"),
    [
        (named("a", "b"), TOTAL, {}, (1, 2)),
        (named("a", "b"), NOISY, {}, (1, 2)),
        (named("a", "b"), IN_DEPTH, {}, (1, 1)),
        (named("a", "b"), APART, {}, (1, 1)),
        (named("a", "b"), APART, {"parts": 2}, (2, 2)),
        (named("a", "b"), None, {"parts": 2}, (1, 2)),
        (named("a", "b"), None, {"parts": 1}, (1, 1)),
        (named("a_L1", "a_L2", "b_L1", "b_L2"), TOTAL, {}, (1, 2)),
        (named("cellCh_L1", "cellCh_L2", "cellNu_L1", "cellNu_L2"), None, {}, (1, 2)),
        (named("charged", "neutral"), APART, {}, (2, 2)),
        (named("charged", "neutral"), [1, 1], {}, (1, 2)),
        (named("ecal", "hcal"), None, {}, (1, 1)),
        (named("ecal_L1", "ecal_L2", "hcal_L1", "hcal_L2"), None, {}, (1, 1)),
        (named("E_L1", "E_L2", "E_L3", "E_L4"), None, {}, (1, 1)),
        (named("layer_0", "layer_1", "layer_2", "layer_3"), IN_DEPTH, {}, (1, 1)),
        (named("a", "b", "c", "d"), [4, 2, 2], {}, (1, 1)),
        ({"both": FINE}, TOTAL, {}, (1, 2)),
    ],
)
def test_parts_are_told_from_layers(tmp_path, targets, inputs, data, wanted):
    summary = problem_of(space_of(tmp_path, targets, inputs, "cnn", **data)).summary
    assert (summary.inputs.parts, summary.targets.parts) == wanted
    assert summary.conserved == (inputs is not NOISY)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": named("a", "b")}, "cannot tell whether.*Set data.parts"),
        ({"targets": {"both": EITHER}, "inputs": {"lr": coarse_of(EITHER.sum(1))}}, "cannot tell whether"),
        ({"targets": named("a", "b"), "parts": 3}, "not 3 images on one grid"),
        ({"targets": named("ch_L1", "nu_L1", "ch_L2", "nu_L2")}, "List all layers of one image before"),
        ({"targets": named("charged", "neutral"), "model": "splits"}, "Use model.name: shares"),
    ],
)
def test_what_is_unclear_or_cannot_be_served_is_refused(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        problem_of(space_of(tmp_path, **arguments))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    space = space_of(folder, named("charged", "neutral"))
    return folder, search_serially(space, folder / "run", publish=True)


def test_the_model_learns_the_parts_and_conserves_their_sum(run):
    folder, results = run
    row, truth = results.rounds.iloc[0], FINE[results.split["test"]]
    coarse = coarse_of(truth.sum(1))
    predicted = results.model(0)(torch.from_numpy(coarse)).detach().numpy()
    np.testing.assert_allclose(coarse_of(predicted.sum(1)), coarse, rtol=1e-5)
    even = coarse.repeat(2, 2).repeat(2, 3)[:, None] / 8
    wanted = {
        "baseline_test_misplaced_energy": np.abs(even - truth).sum() / 2 / truth.sum(),
        "test_misplaced_energy": np.abs(predicted - truth).sum() / 2 / truth.sum(),
        "test_misplaced_energy_L2": np.abs(predicted - truth)[:, :, 1].sum() / 2 / truth[:, :, 1].sum(),
    }
    for part, name in enumerate(("charged", "neutral")):
        own, true = predicted[:, part], truth[:, part]
        wanted[f"test_misplaced_energy_{name}"] = np.abs(own - true).sum() / 2 / true.sum()
        wanted[f"test_energy_response_{name}"] = own.sum() / true.sum()
    assert row[list(wanted)].to_dict() == pytest.approx(wanted, rel=1e-4)
    assert row["test_misplaced_energy"] < 0.7 * row["baseline_test_misplaced_energy"]
    assert "test_misplaced_energy_L3" not in row and row["test_layer_energy_error"] < 1e-5
    report = (folder / "run/report.html").read_text()
    assert all(words in report for words in ("sum of its parts", "The part neutral.", "Of the part charged"))
    assert "Its energy response" not in report  # That of the sum is 1 by construction.


def test_predictions_and_exports_have_a_branch_for_each_part(run, run_cli, tmp_path):
    folder, results = run
    run_cli("predict", folder / "run", "--input", folder / "x.npz", "--output", tmp_path / "p.root")
    written = uproot.open(tmp_path / "p.root")["EventTree"].arrays(library="np")
    wanted = results.model(0)(torch.from_numpy(TOTAL["lr"])).detach()
    np.testing.assert_allclose(np.stack([written["charged"], written["neutral"]], 1), wanted, rtol=1e-4)
    assert "misplaced_energy" in run_cli("evaluate", folder / "run", "--input", folder / "x.npz")
    for ending in ("onnx", "c"):  # each export is compared with the model
        run_cli("export", folder / "run", "--output", tmp_path / f"m.{ending}")


@pytest.mark.parametrize(("model", "inputs"), [("cnn", TOTAL), ("shares", APART), ("splits", APART)])
def test_the_other_models_and_inputs_train(tmp_path, model, inputs):
    space = space_of(tmp_path, named("charged", "neutral"), inputs, model)
    space["training"]["epochs"] = 3
    row = search_serially(space, tmp_path / "run").rounds.iloc[0]
    assert row["test_misplaced_energy"] < 0.5 and "test_misplaced_energy_L3" not in row


@pytest.mark.parametrize("flip", [0, 3])
def test_real_charged_and_neutral_showers_take_the_fast_path(flip):
    targets = {"files": str(FORMS / "clean_hr.root"), "branch": ["cellCh_Energy", "cellNu_Energy"]}
    problem = problem_of(showers(data={"targets": targets}))
    assert problem.settings.model["name"] == "shares" and problem.summary.fitted["copied"] == []
    model, train = problem.models.build({"name": "shares", "width": 8}), problem.open_splits().train
    ways = model.fast_path(CellLoss("l1"), Loader()), ImagesWithLoss(model, Loader(), None, CellLoss("l1"))
    torch.testing.assert_close(*(way(way.batch(train, np.arange(4), flip)).loss for way in ways))
    inputs = train.take(np.arange(4))[0]
    torch.testing.assert_close(model(inputs).sum(1)[:, 1], inputs[1])
    assert not flatten(model([0 * layer for layer in inputs])).any()


def test_a_neutral_target_alone_is_refused_only_if_its_events_are_shuffled(tmp_path):
    with uproot.open(FORMS / "clean_hr.root") as file:
        charged, neutral = (
            file["EventTree"][f"cell{name}_Energy"].array(library="np") for name in ("Ch", "Nu")
        )
    totals = [part.sum((1, 2, 3), keepdims=True) for part in (charged, neutral)]
    charged *= (1.2 * totals[1].max() - totals[1]) / totals[0] * GENERATOR.uniform(0.9, 1.1, totals[0].shape)
    inputs = {"lr": (charged + neutral).reshape(-1, 6, 32, 2, 32, 2).sum((3, 5))}
    assert np.corrcoef(inputs["lr"].sum((1, 2, 3)), totals[1].ravel())[0, 1] < 0.3
    assert problem_of(space_of(tmp_path, {"neutral": neutral}, inputs)).summary.mismatch > 0.5
    for shuffled in (np.roll(neutral, 1, 0), np.concatenate([neutral[:20], neutral[:19:-1]])):
        with pytest.raises(InputError, match="different orders"):
            problem_of(space_of(tmp_path, {"neutral": shuffled}, inputs))


def test_the_names_of_two_layered_images_are_enough():
    files = str(FORMS / "clean_lr.root")
    data = {
        "inputs": {"coarsen": [2, 2]},
        "targets": {"files": files, "branch": ["cellCh_Energy", "cellNu_Energy"]},
    }
    summary = problem_of(showers(data=data)).summary
    assert summary.targets.parts == 2 and len(summary.inputs.layers) == 6 and summary.conserved
