"""What `predict` writes, and which files it refuses for their scale."""

import json

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import uproot
from helpers import search_serially, showers
from pyarrow import parquet

from tune_sr.data.layout import Layout
from tune_sr.data.statistics.magnitudes import magnitudes
from tune_sr.data.storage.cache import Hits

EVENTS = 400
INPUTS = ["energy", "px", "width", "tagged"]
ENDINGS = [".root", ".h5", ".parquet"]


def table(events=EVENTS, seed=0):
    generator = np.random.default_rng(seed)
    is_pion = np.arange(events) % 2 == 1
    return {
        "energy": 1e3 * 1e3 ** generator.random(events),
        "px": generator.normal(0, 2e4, events),
        "width": np.where(generator.random(events) < 0.1, -5555, generator.normal(1 + is_pion, 0.1)),
        "tagged": generator.random(events) < 0.1,
        "kind": np.where(is_pion, "π", "photon"),
    }


def write(path, columns):
    """Write Parquet, which holds every type of column."""
    ak.to_parquet(ak.Array(columns), path, extensionarray=False)
    return path


def read(path):
    """Return the columns of a prediction as lists, read by the format's own library."""
    if path.suffix == ".root":
        tree = uproot.open(path).values()[0]
        return {name: tree[name].array().tolist() for name in tree.keys()}  # noqa: SIM118
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pydict()
    with h5py.File(path) as file:
        return {
            name: [row.decode() if isinstance(row, bytes) else row.tolist() for row in values[:]]
            for name, values in file.items()
        }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    path = str(write(folder / "train.parquet", table()))
    space = {
        "task": "classification",
        "data": {"inputs": {"files": path, "branch": INPUTS}, "targets": {"files": path, "branch": "kind"}},
        "training": {"epochs": 2, "batch_size": 32, "lr": 0.01},
        "search": {"trials": 1},
    }
    return folder / "run", search_serially(space, folder / "run")


@pytest.fixture
def predict(run, run_cli, tmp_path):
    """Predict on a file for each dict of columns. Return the prediction, or the words of the refusal."""

    def predicted(*tables, options=(), ending=".root", status=0):
        files = [write(tmp_path / f"new_{number}.parquet", one) for number, one in enumerate(tables)]
        output = tmp_path / f"out{ending}"
        printed = run_cli("predict", run[0], "--input", *files, "--output", output, *options, status=status)
        return printed if status else read(output)

    return predicted


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_format_holds_the_predictions_and_the_copied_branches(run, predict, monkeypatch, ending):
    monkeypatch.setattr("tune_sr.predict.predictions.CHUNK_CELLS", 5 * 7)
    counts = np.repeat([2, 0, 1, 3], [7, 7, 5, 11])
    kept = {
        "hits": ak.unflatten(np.arange(counts.sum(), dtype=np.int16), counts),
        "fired": ak.unflatten(np.arange(counts.sum()) % 3 == 0, counts),
        "grid": np.arange(30 * 6.0).reshape(30, 2, 3),
        "seed": 2**62 + np.arange(30),
    }
    new = table(30, seed=1) | kept | {"event": np.uint64(2**63) + np.arange(30, dtype=np.uint64)}
    found = predict(new, new, options=("--keep", "kind", "tagged", *kept), ending=ending)
    with torch.no_grad():
        wanted = run[1].model()(torch.tensor(np.stack([new[name] for name in INPUTS], 1))).softmax(1).numpy()
    np.testing.assert_allclose(found["probabilities"][30:], wanted, atol=1e-5)
    assert found["predicted_kind"] == 2 * np.array(["photon", "π"])[wanted.argmax(1)].tolist()
    for name in ("event", "kind", "tagged", *kept):
        assert found[name] == 2 * new[name].tolist()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.float64([0.5, 1e17]), np.float64([3, 4])),
        (np.int32([1, -2]), np.int64([2**60 + 1, 4])),
        (np.int32([1, 2]), np.uint64([2**64 - 1, 4])),
        (np.int32([2**30 + 1, 2]), np.float32([0.5, 4])),
    ],
)
def test_event_numbers_keep_their_values_in_files_of_different_types(predict, first, second):
    found = predict(table(2) | {"event": first}, table(2) | {"event": second})
    assert found["event"] == [*first.tolist(), *second.tolist()]


@pytest.mark.parametrize("other", [np.int8([-1, 2]), np.float64([1, 2])])
def test_event_numbers_that_no_one_type_holds_are_refused(predict, tmp_path, other):
    large = table(2) | {"event": np.uint64([2**64 - 1, 4])}
    assert "apart" in predict(large, table(2) | {"event": other}, status=2)
    assert not (tmp_path / "out.root").exists()


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_row_with_missing_inputs_is_kept_without_a_class(run, run_cli, tmp_path, ending):
    frame = pd.DataFrame(table(20) | {"event": np.arange(20)}).astype({"tagged": float, "event": "Int64"})
    frame.loc[0], frame.loc[7, "px"] = None, np.inf
    frame.to_parquet(tmp_path / "new.parquet")
    output = tmp_path / f"out{ending}"
    assert "2 of them" in run_cli("predict", run[0], "--input", tmp_path / "new.parquet", "--output", output)
    found = read(output)
    assert np.isnan(found["probabilities"]).any(1).nonzero()[0].tolist() == [0, 7]
    assert [place for place, kind in enumerate(found["kind"]) if not kind] == [0, 7]
    assert found["event"][1:] == list(range(1, 20))


def test_the_tree_can_be_chosen(run, run_cli, tmp_path):
    with uproot.recreate(tmp_path / "two.root") as file:
        for name, events in (("signal", 3), ("background", 5)):
            columns = {key: table(events)[key] for key in INPUTS}
            file.mktree(name, {key: values.dtype for key, values in columns.items()}).extend(columns)
    arguments = ("predict", run[0], "--input", tmp_path / "two.root", "--output", tmp_path / "out.h5")
    assert "--tree" in run_cli(*arguments, status=2)
    run_cli(*arguments, "--tree", "background")
    assert len(read(tmp_path / "out.h5")["kind"]) == 5


def test_a_centred_window_comes_with_each_events_centre(run_cli, tmp_path):
    generator = np.random.default_rng(0)
    x, energy = (
        generator.normal(size=(60, 3)) + 50 * generator.normal(size=(60, 1)),
        generator.random((60, 3)),
    )
    lists = {name: ak.from_regular(values) for name, values in {"x": x, "e": energy}.items()}
    path = str(write(tmp_path / "hits.parquet", lists | {"label": np.arange(60) % 2}))
    hits = {"value": "e", "coordinates": "x", "centre": "x", "edges": [{"low": -8, "high": 8, "bins": 8}]}
    data = {"inputs": {"files": path, "hits": hits}, "targets": {"files": path, "branch": "label"}}
    space = {"task": "classification", "data": data, "training": {"epochs": 1}, "search": {"trials": 1}}
    search_serially(space, tmp_path / "run")
    run_cli("predict", tmp_path / "run", "--input", path, "--output", tmp_path / "out.parquet")
    np.testing.assert_allclose(read(tmp_path / "out.parquet")["centre_x"], np.average(x, 1, energy))


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("name", ["energy", "px", "width"])
def test_a_branch_in_another_unit_is_refused_by_name(predict, name, factor):
    new = table(100, seed=1)
    other = new | {name: new[name] * factor}
    refusal = predict(new, other, status=2)
    assert f"new_1.parquet: the values of {name} " in refusal and "--any-scale" in refusal
    assert len(predict(other, options=["--any-scale"])["kind"]) == 100


def test_honest_files_pass(predict):
    new = table(100, seed=1)
    changes = [
        {"energy": np.full(100, 1e7)},
        {"energy": np.full(100, 200.0)},
        {"px": np.zeros(100), "tagged": np.ones(100, bool)},
        {"width": np.full(100, -5555.0)},
        {"width": np.where(np.arange(100) < 90, -99999, new["width"]), "px": np.full(100, -3e38)},
    ]
    assert len(predict(*(new | change for change in changes), table(1) | {"px": [3.0]})["kind"]) == 501


def test_a_sorted_file_is_judged_as_a_whole(predict, monkeypatch):
    monkeypatch.setattr("tune_sr.data.decoding.chunks.CHUNK_CELLS", 4 * 20)
    new = table(200, seed=1)
    new["px"][:20] /= 1e4
    assert len(predict(new)["kind"]) == 200


def test_a_run_without_magnitudes_goes_by_its_kept_events(run, predict):
    path = run[0] / "run.json"
    stored = path.read_text()
    header = json.loads(stored)
    del header["facts"]["magnitudes"]
    path.write_text(json.dumps(header))
    try:
        new = table(100, seed=1)
        assert len(predict(new)["kind"]) == 100
        assert "px" in predict(new | {"px": new["px"] / 1000}, status=2)
    finally:
        path.write_text(stored)


def magnitude(values, classes=None):
    return magnitudes(Hits.of(np.float32(values)[:, None]), Layout(("x",), ((1,),)), classes)["x"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda generator, count: generator.normal(size=count),
        lambda generator, count: generator.exponential(size=count),
        lambda generator, count: 1e4 ** generator.random(count),
        lambda generator, count: generator.lognormal(0, 2, count),
        lambda generator, count: 1 + generator.pareto(3, count),
    ],
)
def test_samples_of_the_training_distribution_pass_and_other_units_do_not(draw):
    generator = np.random.default_rng(0)
    training = magnitude(draw(generator, 2000))
    for count in [1, 2, 5, 10, 30, 1000] * 30:
        values = draw(generator, count)
        assert not magnitude(values).is_far_from(training, is_selection=False)
        for factor in (1e-3, 1e3) if count > 30 else ():
            assert magnitude(values * factor).is_far_from(training, is_selection=False)


def test_a_rare_class_alone_and_a_file_before_its_cut_pass():
    generator = np.random.default_rng(0)
    is_rare, values = np.arange(2000) < 10, generator.uniform(1, 2, 2000)
    training = magnitude(np.where(is_rare, 1e4, 1) * values, is_rare)
    assert not magnitude(1e4 * values).is_far_from(training, is_selection=False)
    spectrum = generator.lognormal(0, 2, 100_000)
    assert not magnitude(spectrum).is_far_from(magnitude(spectrum[spectrum > 200]), is_selection=True)


@pytest.mark.parametrize("missing", ["NA", ""])
def test_a_csv_row_of_missing_values_shifts_no_answer(run, run_cli, predict, tmp_path, missing):
    frame = pd.DataFrame(table(20) | {"event": np.arange(20)}).astype({"tagged": float})
    frame.loc[[0, 19]] = None
    frame.to_csv(tmp_path / "new.csv", index=False, na_rep=missing)
    assert "2 of them" in run_cli(
        "predict", run[0], "--input", tmp_path / "new.csv", "--output", tmp_path / "csv.h5"
    )
    found = read(tmp_path / "csv.h5")
    assert found["kind"] == ["", *predict(table(20))["kind"][1:19], ""]
    assert found["event"][1:19] == list(range(1, 19))


def test_images_are_the_same_in_every_format(run_cli, tmp_path):
    space = showers(training={"epochs": 1}, search={"trials": 1})
    search_serially(space, tmp_path / "run")
    inputs = space["data"]["inputs"]
    for ending in ENDINGS:
        run_cli("predict", tmp_path / "run", "--input", inputs, "--output", tmp_path / f"out{ending}")
    wanted = uproot.open(tmp_path / "out.root")["EventTree/cell_Energy"].array(library="np")
    np.testing.assert_array_equal(ak.from_parquet(tmp_path / "out.parquet")["cell_Energy"].to_numpy(), wanted)
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["cell_Energy"][:], wanted)


@pytest.mark.parametrize(
    ("seen", "count", "width", "is_selection"),
    [(2400, 3000, 2, True), (48, 60, 1, False), (2400, 5, 1, False)],
)
def test_another_unit_is_told_after_a_cut_and_from_few_events(seen, count, width, is_selection):
    generator, refused = np.random.default_rng(0), []
    for _ in range(50):
        training, values = (
            magnitude(generator.lognormal(9, width, seen)),
            generator.lognormal(9, width, count),
        )
        assert not magnitude(values).is_far_from(training, is_selection=is_selection)
        refused += [
            magnitude(values * by).is_far_from(training, is_selection=is_selection) for by in (1e-3, 1e3)
        ]
    assert np.mean(refused) > 0.95


def test_a_column_of_an_array_and_a_target_in_another_unit_are_refused(run_cli, tmp_path):
    def events(seed, pt_unit=1, target_unit=1):
        generator = np.random.default_rng(seed)
        pt, eta, count = (
            generator.exponential(3e3, 400),
            generator.normal(size=400),
            generator.poisson(40, 400),
        )
        path = tmp_path / f"{seed}.npz"
        np.savez(path, cells=np.float32([pt / pt_unit, eta, count]).T, energy=pt * np.cosh(eta) / target_unit)
        return str(path)

    path, run = events(0), tmp_path / "run"
    data = {"inputs": {"files": path, "branch": "cells"}, "targets": {"files": path, "branch": "energy"}}
    search_serially(
        {"task": "regression", "data": data, "training": {"epochs": 1}, "search": {"trials": 1}}, run
    )
    assert "Scored on 400" in run_cli("evaluate", run, "--input", events(1))
    assert "values of cells[0] " in run_cli("evaluate", run, "--input", events(2, pt_unit=1e3), status=2)
    in_gev = events(3, target_unit=1e3)
    assert "values of energy " in run_cli("evaluate", run, "--input", in_gev, status=2)
    assert "Scored on 400" in run_cli("evaluate", run, "--input", in_gev, "--any-scale")
