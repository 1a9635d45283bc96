"""Markers of missing values and large offsets, among the inputs and among the targets."""

import re

import numpy as np
import pytest
import torch
from helpers import problem_of, search_serially, showers

from tune_sr.data.statistics.markers import find_markers, marker_among_targets
from tune_sr.errors import InputError
from tune_sr.models.layers import ClampedStandardiseEach, StandardiseEach

LARGEST = float(np.finfo(np.float32).max)
MARKERS = [-99999, -999, 9999, -5555, 1e30, -1e30, LARGEST, -LARGEST]
EVENTS = 1500
LABELS = np.arange(EVENTS) % 2


def features(marker=0.0, share=0.0, offset=0.0):
    """Four columns. The first two tell the class at five standard deviations, and hold the marker."""
    generator = np.random.default_rng(0)
    values = generator.normal(size=(EVENTS, 4)) + offset
    values[:, :2] += 5 * LABELS[:, None] - 2.5
    marked = generator.random(EVENTS) < share
    values[marked, :2] = marker
    return values.astype(np.float32), marked


def space_of(folder, inputs, targets=LABELS, task="classification", cut=None, **sections):
    """`inputs` is a dict of branches."""
    path = str(folder / "events.npz")
    np.savez(path, **inputs, y=targets)
    data = {"inputs": {"files": path, "branch": list(inputs)}, "targets": {"files": path, "branch": "y"}}
    return {
        "task": task,
        "data": data | ({"cut": cut} if cut else {}),
        "training": {"epochs": 3, "batch_size": 32, "lr": 0.01},
        "search": {"trials": 1},
    } | sections


def as_columns(values):
    return {f"x{place}": column for place, column in enumerate(values.T)}


def accuracy(results, values, chosen):
    with torch.no_grad():
        logits = results.model(0)(torch.tensor(values))
    assert logits.isfinite().all()
    return (logits.argmax(1).numpy() == LABELS)[chosen].mean()


def markers_in(values):
    distinct, counts = np.unique(np.float32(values), return_counts=True)
    return distinct[find_markers(distinct, counts)].tolist()


@pytest.mark.parametrize("transform", ["log", "sqrt", "linear"])
@pytest.mark.parametrize("share", [0.002, 0.5, 0.95])
@pytest.mark.parametrize("marker", MARKERS)
def test_a_marker_leaves_the_other_events_as_they_are_without_it(marker, share, transform):
    values, marked = features(marker, share)
    values = torch.tensor(values[:, :1])
    layer, clean = ClampedStandardiseEach(transform, 1), StandardiseEach(transform, 1)
    layer.fit(values)
    clean.fit(values[~marked])
    found, wanted = layer(values), clean(values[~marked])
    shift = (found[~marked] - wanted).mean()
    torch.testing.assert_close(found[~marked] - shift, wanted, atol=1e-4, rtol=0)
    assert found.abs().max() < 10
    assert (found[marked][0] - found[~marked]).abs().min() > 1


@pytest.mark.parametrize("marker", [-999, LARGEST])
def test_the_robust_transform_is_a_logarithm_of_the_distance_from_the_median(marker):
    measured = np.float32(50 + np.random.default_rng(0).standard_t(4, size=501))
    values = torch.from_numpy(np.float32([*measured, *[marker] * 700]))[:, None]
    values = torch.cat([values, torch.ones_like(values)], 1)
    layer = ClampedStandardiseEach("robust", 2)
    layer.fit(values)
    distance = np.float64(measured) - np.median(measured)
    unit = np.sort(np.abs(distance))[250] / 2
    wanted, found = np.sign(distance) * np.log1p(np.abs(distance) / unit), layer(values).numpy()
    assert found[:501, 0] - found[:501, 0].mean() == pytest.approx(
        (wanted - wanted.mean()) / wanted.std(), abs=1e-4
    )
    assert np.abs(found[501, 0] - found[:501, 0]).min() == pytest.approx(2, abs=1e-4)
    assert not found[:, 1].any()


def test_markers_are_told_from_honest_values():
    generator = np.random.default_rng(0)
    normal = generator.normal(size=500)
    assert markers_in([*normal, -999, -9999, LARGEST]) == [-9999, -999, LARGEST]
    assert markers_in([0, 1, 1, -99]) == [-99]
    assert markers_in([*(0.5 + 0.01 * normal), -1, -1]) == [-1]
    assert markers_in([*(1e4 + normal), 0, 0]) == [0]
    for honest in (
        [11, 13, 211, 321, -211],
        [-1, 1],
        [-10, 10],
        [1, 2, 100, 1000],
        [0, 0, 0, 25.1, 25.2],
        [*np.zeros(900), *generator.uniform(20, 30, 100)],
        generator.lognormal(0, 3, 5000),
        1e20 * generator.uniform(1, 100, 50),
    ):
        assert markers_in(honest) == []


@pytest.mark.parametrize(
    ("form", "model", "marker", "share"),
    [
        ("columns", {"name": "mlp"}, -LARGEST, 0.5),
        ("columns", {"name": "mlp", "transform": "linear"}, 1e30, 0.002),
        ("array", {"name": "mlp", "transform": "linear"}, LARGEST, 0.5),
        ("image", {"name": "cnn", "depth": 1}, -99999, 0.5),
    ],
)
def test_a_search_learns_despite_markers_and_exports_agree(tmp_path, run_cli, form, model, marker, share):
    values, marked = features(marker, share)
    values = values.reshape(-1, 1, 2, 2) if form == "image" else values
    inputs = as_columns(values) if form == "columns" else {"x": values}
    results = search_serially(space_of(tmp_path, inputs, model=model), tmp_path / "run")
    assert accuracy(results, values, ~marked) > 0.99
    for ending in ("onnx",) if form == "image" else ("c", "onnx"):
        assert "Checked" in run_cli("export", tmp_path / "run", "--output", tmp_path / f"model.{ending}")


@pytest.mark.parametrize("standardize", ["each", "all"])
def test_a_marker_that_training_never_saw_gives_a_finite_answer(tmp_path, standardize):
    model = {"name": "mlp", "standardize": standardize, "transform": "linear"}
    results = search_serially(space_of(tmp_path, as_columns(features()[0]), model=model), tmp_path / "run")
    values, marked = features(-LARGEST, 0.1)
    assert accuracy(results, values, ~marked) > 0.99


@pytest.mark.parametrize(
    ("form", "transform", "offset"),
    [
        ("columns", "log", 1e6),
        ("columns", "linear", [1e6, -1e4, 0, 3]),
        ("array", "sqrt", 1e6),
        ("array", "log", [1e4, 1e4, 0, 0]),
    ],
)
def test_inputs_with_a_large_offset_are_learnt_and_exported(tmp_path, run_cli, form, transform, offset):
    values = features(offset=np.array(offset))[0]
    inputs = as_columns(values) if form == "columns" else {"x": values}
    space = space_of(tmp_path, inputs, model={"name": "mlp", "transform": transform})
    assert accuracy(search_serially(space, tmp_path / "run"), values, slice(None)) > 0.99
    assert "Checked" in run_cli("export", tmp_path / "run", "--output", tmp_path / "model.c")


def test_a_sparse_image_keeps_one_scale(tmp_path):
    generator = np.random.default_rng(0)
    images = generator.lognormal(size=(EVENTS, 400)) * (
        generator.random((EVENTS, 400)) < np.geomspace(1e-3, 1, 400)
    )
    assert not problem_of(space_of(tmp_path, {"x": images})).summary.tabular


def test_weights_without_a_clamp_compute_what_they_did():
    values = torch.tensor(features(-999, 0.1)[0])
    old, new = StandardiseEach("log", 4), ClampedStandardiseEach("log", 4)
    old.fit(values)
    new.load_state_dict(old.state_dict())
    assert new.is_fitted and torch.equal(new(values), old(values))


@pytest.mark.parametrize("marker", [-999, -99.9, 1e30, -LARGEST])
def test_a_marker_among_the_targets_is_refused_with_a_cut_that_removes_it(tmp_path, marker):
    inputs, targets = as_columns(features()[0]), np.random.default_rng(1).uniform(1e3, 1e5, EVENTS)
    targets[7] = marker
    with pytest.raises(InputError, match=r"target y is .* in 1 of 1,500 events.*data\.cut") as refusal:
        problem_of(space_of(tmp_path, inputs, targets, "regression"))
    cut = re.search(r"'(.*)'", str(refusal.value))[1]
    summary = problem_of(space_of(tmp_path, inputs, targets, "regression", cut)).summary
    assert sum(summary.events.values()) == EVENTS - 1


def test_markers_among_targets_are_found_inside_their_range_and_honest_targets_pass():
    generator = np.random.default_rng(0)
    momenta = generator.normal(0, 5000, 2000)
    assert marker_among_targets(np.append(momenta, [-999] * 20)) == -999
    assert marker_among_targets(np.append(np.abs(momenta), [-1] * 20)) == -1
    assert marker_among_targets(np.append(momenta, 1e20)) == 1e20
    for honest in (
        momenta.round(),
        np.append(np.zeros(500), 91 + 1e-5 * momenta),
        np.repeat([10, 20, 50, 10_000], 100),
        np.clip(momenta / 5000, -1, 1),
        generator.pareto(1, 100_000),
        generator.integers(-1, 40, 2000),
        np.repeat([0.0, -1000], 100),
        np.repeat([1.0, -100, -1000], 100),
    ):
        assert marker_among_targets(honest) is None


def test_fixed_point_exports_agree_on_inputs_with_markers_and_offsets(tmp_path, run_cli):
    values, marked = features(-LARGEST, 0.3, offset=1e4)
    space = space_of(tmp_path, as_columns(values), model={"name": "mlp", "widths": [8]})
    results = search_serially(space | {"quantization": {"bits": 8}}, tmp_path / "run")
    assert accuracy(results, values, ~marked) > 0.99
    for arguments in (["model.c"], ["model.pt2"], ["model.onnx", "--format", "qonnx"]):
        output = tmp_path / arguments[0]
        assert "Checked" in run_cli("export", tmp_path / "run", "--output", output, *arguments[1:])


def test_a_marker_in_an_image_is_refused_for_super_resolution(tmp_path):
    images = np.random.default_rng(0).lognormal(size=(40, 4, 4))
    images[31, 2, 2] = -999
    np.save(tmp_path / "fine.npy", images)
    with pytest.raises(InputError, match=r"hold -999\. .* data\.cut"):
        problem_of(showers(data={"inputs": {"coarsen": [2, 2]}, "targets": str(tmp_path / "fine.npy")}))


def test_a_quantised_cnn_on_layers_of_different_sizes_is_exported(tmp_path, run_cli):
    values = features(-999, 0.1)[0]
    layers = {"coarse": values.reshape(-1, 2, 2), "fine": np.resize(values, (EVENTS, 5, 4))}
    space = space_of(tmp_path, layers, model={"name": "cnn", "depth": 1}, quantization={"bits": 8})
    search_serially(space | {"training": {"epochs": 1}}, tmp_path / "run")
    for arguments in ([], ["--format", "qonnx"]):
        assert "Checked" in run_cli("export", tmp_path / "run", "--output", tmp_path / "m.onnx", *arguments)
