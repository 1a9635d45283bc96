"""`training.flips` mirrors only the axes along which the events are symmetric."""

import awkward as ak
import numpy as np
import pytest
import uproot
from helpers import ROOT, problem_of, search_serially, showers

from tune_sr import InputError
from tune_sr.data.loading.batches import COLUMNS, ROWS, mirrors_of
from tune_sr.study.checks.flips import flip_notes


def space_of(folder, task, inputs, targets, **data):
    np.savez(folder / "x.npz", **inputs, y=targets)
    files = str(folder / "x.npz")
    sources = {"inputs": {"files": files, "branch": list(inputs)}, "targets": {"files": files, "branch": "y"}}
    return {"task": task, "data": sources | data, "training": {"flips": True}}


def points(events=400):
    """Return images with one hit anywhere, and its row, its column and its energy."""
    generator = np.random.default_rng(0)
    (row, column), energy = generator.integers(6, size=(2, events)), generator.uniform(1, 9, events)
    images = np.zeros((events, 6, 6), "f4")
    images[np.arange(events), row, column] = energy
    return images, row, column, energy


IMAGES, ROW, COLUMN, ENERGY = points()


@pytest.mark.parametrize(
    ("task", "targets", "wanted"),
    [
        ("regression", ENERGY, ROWS | COLUMNS),
        ("regression", np.abs(ROW - 2.5), ROWS | COLUMNS),
        ("regression", ROW - 2.5, COLUMNS),
        ("regression", np.column_stack([ENERGY, 100.0 + COLUMN]), ROWS),
        ("regression", np.arctan2(ROW - 2.5, COLUMN - 2.5), 0),
        ("regression", (ROW - 2.5) * (COLUMN - 2.5), 0),
        ("classification", (ENERGY > 5).astype(int), ROWS | COLUMNS),
        ("classification", np.array([7, 22, -3])[COLUMN // 2], ROWS),
    ],
)
def test_an_axis_that_the_targets_depend_on_is_not_mirrored(tmp_path, task, targets, wanted):
    assert mirrors_of(problem_of(space_of(tmp_path, task, {"x": IMAGES}, targets)).summary) == wanted


def test_a_signed_angle_of_incidence_holds_its_axis(tmp_path):
    generator = np.random.default_rng(0)
    start, slope = generator.uniform(10, 54, (400, 1, 1)), generator.normal(0, 0.3, 400)
    distance = np.arange(64) + 0.5 - start - slope[:, None, None] * np.arange(-1, 2)[:, None]
    images = np.exp(-(distance**2))[:, :, None].repeat(2, 2)
    assert mirrors_of(problem_of(space_of(tmp_path, "regression", {"x": images}, slope)).summary) == ROWS


def test_a_signed_number_beside_the_image_holds_its_axis(tmp_path):
    problem = problem_of(space_of(tmp_path, "regression", {"x": IMAGES, "eta": ROW - 2.5}, ENERGY))
    assert mirrors_of(problem.summary) == COLUMNS
    assert "not mirror the rows" in flip_notes(problem.settings, problem.summary)[0]


def test_real_showers_are_mirrored_both_ways():
    sample = {
        side: str(ROOT / f"tune_sr/sample/sample_{end}.root")
        for side, end in (("inputs", "lr"), ("targets", "hr"))
    }
    assert mirrors_of(problem_of(showers(data=sample)).summary) == ROWS | COLUMNS


@pytest.mark.parametrize("model", ["shares", "cnn", "splits"])
def test_a_radius_is_learnt_under_flips_though_no_setting_names_it(tmp_path, model):
    fine = np.random.default_rng(0).uniform(1, 9, (160, 4, 1)) * np.array([9, 1])
    np.savez(tmp_path / "x.npz", fine=fine)
    space = showers(
        data={"inputs": {"coarsen": [1, 2]}, "targets": str(tmp_path / "x.npz")},
        model={"name": model},
        training={"flips": True, "epochs": 6, "lr": 0.02},
        search={"trials": 1},
    )
    assert search_serially(space, tmp_path / "run").rounds["test_misplaced_energy"][0] < 0.1


def test_a_cylinder_keeps_its_columns_however_few_the_events(tmp_path):
    cylinder = {"low": 0, "high": 6, "bins": 6}
    space = space_of(tmp_path, "regression", {"x": IMAGES[:20]}, ENERGY[:20], cylinder=cylinder)
    assert mirrors_of(problem_of(space).summary) == ROWS


@pytest.mark.parametrize(
    ("names", "edges", "wanted"),
    [
        (["hit_eta", "hit_row"], [0, 1, 2, 3, 4, 5, 6], ROWS | COLUMNS),
        (["hit_eta", "hit_r"], [0, 1, 2, 3, 4, 5, 6], ROWS),
        (["hitR", "hit_phi"], [0, 1, 2, 3, 4, 5, 6], COLUMNS),
        (["layer", "strip"], [0, 1, 2, 3, 4, 5, 6], COLUMNS),
        (["x", "y"], [0, 1, 3, 6], 0),
    ],
)
def test_a_hit_list_keeps_its_radius_its_depth_and_its_uneven_bins(tmp_path, names, edges, wanted):
    lists = {
        name: ak.unflatten(values[:20] + 0.5, 1)
        for name, values in zip([*names, "e"], (ROW, COLUMN, ENERGY), strict=True)
    }
    with uproot.recreate(tmp_path / "hits.root") as file:
        file["events"] = lists | {"target": ENERGY[:20]}
    files, hits = str(tmp_path / "hits.root"), {"value": "e", "coordinates": names, "edges": [edges] * 2}
    data = {"inputs": {"files": files, "hits": hits}, "targets": {"files": files, "branch": "target"}}
    assert mirrors_of(problem_of({"task": "regression", "data": data}).summary) == wanted


@pytest.mark.parametrize(
    "inputs", [{"a": ROW, "b": COLUMN}, {"flat": IMAGES.reshape(-1, 36)}, {"x": IMAGES, "list": IMAGES[:, 0]}]
)
def test_inputs_that_are_not_images_are_refused(tmp_path, inputs):
    with pytest.raises(InputError, match=r"training\.flips: mirrors images.*Remove 'flips'"):
        problem_of(space_of(tmp_path, "regression", inputs, ENERGY))
