"""`data.conditions`: numbers that a super-resolution model sees beside the coarse image."""

import numpy as np
import onnxruntime
import pytest
import torch
import uproot
from c_programs import needs
from helpers import blobs, problem_of, search_serially, showers

from tune_sr import InputError
from tune_sr.data.loading.batches import ROWS, Loader, mirrors_of
from tune_sr.export.check import export
from tune_sr.export.trained import load_trained
from tune_sr.models.losses import CellLoss
from tune_sr.tasks.super_resolution.scoring import ImagesWithLoss

EVENTS = 200
GENERATOR = np.random.default_rng(0)
ANGLE = GENERATOR.uniform(-0.4, 0.4, EVENTS).astype("f4")
BEAM = (10 ** GENERATOR.uniform(3, 6, (EVENTS, 2))).astype("f4")
COARSE = (GENERATOR.exponential(50, (EVENTS, 2, 3, 3)) * (GENERATOR.random((EVENTS, 2, 3, 3)) < 0.6)).astype(
    "f4"
)
LEFT = (0.5 + ANGLE)[:, None, None, None]  # Nothing in the coarse image tells this share.
FINE = np.stack([COARSE * LEFT, COARSE * (1 - LEFT)], -1).reshape(EVENTS, 2, 3, 6)
BRANCHES = {"coarse": COARSE, "angle": ANGLE, "beam": BEAM, "fine": FINE}


def write(path, **branches):
    with uproot.recreate(path) as file:
        file.mktree("events", {name: (values.dtype, values.shape[1:]) for name, values in branches.items()})
        file["events"].extend(branches)
    return str(path)


def space_of(folder, model="shares", data=None, **changes):
    path = write(folder / "x.root", **BRANCHES)
    data = {"inputs": path, "targets": path, "conditions": ["beam", "angle"]} | (data or {})
    sections = {"training": {"epochs": 8, "lr": 0.02}, "search": {"trials": 1}} | changes
    return showers(data=data, model={"name": model, "width": 24 if model == "splits" else 8}, **sections)


def inputs_of(events):
    return [torch.from_numpy(values[events]) for values in (COARSE, BEAM, ANGLE[:, None])]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conditions")
    space = space_of(folder, pruning={"sparsity": [0.6], "trials": 1})
    return folder, search_serially(space, folder / "run")


def test_shares_learns_what_only_a_condition_tells(run):
    rounds = run[1].rounds
    assert (rounds["test_misplaced_energy"] < 0.4 * rounds["baseline_test_misplaced_energy"]).all()


@pytest.mark.parametrize("model", ["splits", "cnn"])
def test_the_other_models_use_them_and_export_them(tmp_path, model):
    training = {"epochs": 24 if model == "splits" else 6, "lr": 0.02}
    results = search_serially(space_of(tmp_path, model, training=training), tmp_path / "run")
    with torch.no_grad():
        fine = results.model()(inputs_of(slice(None)))
    assert np.corrcoef(fine[..., ::2].sum((1, 2, 3)) / fine.sum((1, 2, 3)), ANGLE)[0, 1] > 0.8
    assert export(load_trained(results._stored, results._stored.winner()), ".onnx").deviation < 1e-3


@pytest.mark.parametrize("flip", [0, 3])
def test_the_fast_path_equals_whole_images_and_mirrors_no_condition(tmp_path, flip):
    problem = problem_of(space_of(tmp_path, training={"flips": True}))
    assert mirrors_of(problem.summary) == ROWS  # A mirror of the columns would have to negate the angle.
    model, train = problem.models.build({"name": "shares", "width": 8}), problem.open_splits().train
    ways = model.fast_path(CellLoss("l1"), Loader()), ImagesWithLoss(model, Loader(), None, CellLoss("l1"))
    torch.testing.assert_close(*(way(way.batch(train, np.arange(9), flip)).loss for way in ways))


def test_they_reach_predict_and_the_exports(run, run_cli, tmp_path):
    needs("cc")
    folder, results = run
    wanted = results.model(1)(inputs_of(slice(50))).detach().numpy()
    new = write(tmp_path / "new.root", angle=ANGLE[:50], coarse=COARSE[:50], beam=BEAM[:50])
    run_cli("predict", folder / "run", "--round", 1, "--input", new, "--output", tmp_path / "p.root")
    np.testing.assert_allclose(uproot.open(tmp_path / "p.root")["events"]["fine"].array(), wanted, rtol=1e-4)
    for ending in ("onnx", "c", "pt2"):  # each export is compared with the model
        printed = run_cli("export", folder / "run", "--round", 1, "--output", tmp_path / f"m.{ending}")
        assert "with the conditions beam, angle" in printed
    given = {"coarse": COARSE[:50], "beam": BEAM[:50], "angle": ANGLE[:50, None]}
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, given)[0]
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
    assert "misplaced_energy" in run_cli("evaluate", folder / "run", "--input", folder / "x.root")


def test_a_quantised_round_exports_them(tmp_path):
    needs("cc")
    space = space_of(tmp_path, quantization={"bits": 6, "target": "hls4ml"}, training={"epochs": 1})
    stored = search_serially(space, tmp_path / "run")._stored
    trained = load_trained(stored, stored.winner())
    assert export(trained, ".c").deviation < 1e-5 and export(trained, ".onnx").deviation < 1e-5


@pytest.mark.parametrize(
    ("branches", "message"),
    [
        ({"coarse": COARSE, "beam": BEAM}, "lacks the run's conditions, beam, angle"),
        ({"coarse": COARSE, "beam": BEAM[:, 0], "angle": ANGLE}, "but the run's conditions are"),
        ({"coarse": COARSE, "beam": BEAM / 1000, "angle": ANGLE}, "the values of beam are typically"),
    ],
)
def test_predict_refuses_conditions_that_are_missing_or_in_another_unit(
    run, run_cli, tmp_path, branches, message
):
    new = write(tmp_path / "new.root", **branches)
    arguments = ("--input", new, "--output", tmp_path / "p.root")
    assert message in run_cli("predict", run[0] / "run", *arguments, status=2)


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ("angel", "there is no branch 'angel'.*angle"),
        (["angle", "angle"], "name each branch once"),
        ("fine", "fine is among the inputs or the targets"),
    ],
)
def test_unsound_conditions_are_refused(tmp_path, conditions, message):
    with pytest.raises(InputError, match=message):
        problem_of(space_of(tmp_path, data={"conditions": conditions}))


def test_other_tasks_take_such_numbers_as_inputs(tmp_path):
    with pytest.raises(InputError, match="applies to super-resolution only"):
        problem_of(blobs(tmp_path, data={"conditions": "labels"}))
