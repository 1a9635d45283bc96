"""The CaloChallenge's files, from `init` to the file that its evaluation reads."""

import contextlib
import runpy

import h5py
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import yaml
from c_programs import STRICT, needs, sparsified
from challenge_files import DEEP, UNEVEN, simulated_hits, voxels_of, with_voxels, write_showers, xml_of
from helpers import merged, problem_of, search_serially

import tune_sr
from tune_sr.cli import main as cli
from tune_sr.data.loading.batches import ROWS, Loader, mirrors_of
from tune_sr.data.loading.events import flatten
from tune_sr.data.readers.binning import read_binnings
from tune_sr.errors import InputError
from tune_sr.export.branches import BranchModel
from tune_sr.export.description import Description, Port
from tune_sr.export.targets.c.library import build
from tune_sr.export.targets.c.sources import generate
from tune_sr.export.timing import one_by_one
from tune_sr.models.losses import CellLoss
from tune_sr.tasks.super_resolution.cylinder import as_disc
from tune_sr.tasks.super_resolution.scoring import ImagesWithLoss

EVENTS = 200
SHORT = {"training": {"epochs": 4}, "search": {"trials": 1, "concurrency": 1}, "pruning": {"sparsity": [0.5]}}


def initialised(folder, layers, events=EVENTS, **shower):
    """Return the space that `init` writes, shortened, with the incident energies and the showers."""
    stored = write_showers(folder / "showers.hdf5", layers, events, **shower)
    (folder / "binning.xml").write_text(xml_of(layers))
    with contextlib.chdir(folder):
        assert cli.main(["init", "showers.hdf5", "binning.xml"]) == 0
    (folder / "binning.xml").unlink()
    space = yaml.safe_load((folder / "space.yaml").read_text())
    space["data"]["targets"]["files"] = str(folder / "showers.hdf5")
    space["training"]["lr"] = 0.01
    return merged(space, SHORT), *stored


def layers_of(showers):
    shapes = [(angles, len(edges) - 1) for _, angles, edges in with_voxels(UNEVEN)]
    pieces = np.split(showers, np.cumsum([a * b for a, b in shapes])[:-1], axis=1)
    return [piece.reshape(-1, *shape) for piece, shape in zip(pieces, shapes, strict=True)]


def block_sums(showers, across=2):
    def summed(layer):
        by_angle = np.add.reduceat(layer, np.arange(0, layer.shape[1], 2), axis=1)
        return np.add.reduceat(by_angle, np.arange(0, layer.shape[2], across), axis=2)

    return np.hstack([summed(layer).reshape(len(showers), -1) for layer in layers_of(showers)])


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return initialised(tmp_path_factory.mktemp("uneven"), UNEVEN)


@pytest.fixture(scope="module")
def run(uneven, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "run"
    return folder, search_serially(uneven[0], folder)


def variant(space, across=2, model="shares", noise=None, **changes):
    inputs = {"coarsen": [2, across], "noise": noise}
    return merged(space, {"data": {"inputs": inputs}, "model": {"name": model, "width": 8}} | changes)


def test_init_describes_each_layer_and_the_last_block_takes_the_rings_that_are_left(uneven):
    space, incident, showers = uneven
    data = space["data"]
    assert data["targets"]["shape"] == [[1, 4], [6, 6], [6, 19], [1, 3], [1, 1]]
    assert data["cylinder"] == [edges for _, _, edges in with_voxels(UNEVEN)]
    assert (data["periodic"], data["conditions"]) == (["rows"], ["incident_energies"])
    inputs, targets = tune_sr.dataset(space)[:]
    assert [tuple(one.shape[1:]) for one in inputs] == [(1, 2), (3, 3), (3, 10), (1, 2), (1, 1), (1,)]
    np.testing.assert_allclose(targets, showers, rtol=1e-6)
    np.testing.assert_allclose(flatten(inputs), np.hstack([block_sums(showers), incident]), rtol=1e-5)


def test_the_centre_of_the_voxels_is_that_of_the_hits(uneven):
    _, layer, x, y, energy = simulated_hits(50, 5, seed=1, centre=(20, -12))
    physics = problem_of(uneven[0]).scorer.physics
    found = physics.observe(np.float32(voxels_of(UNEVEN, layer, x, y, energy)))
    weights = energy * np.isin(layer, (1, 2)) * (np.hypot(x, y) < np.where(layer == 1, 80, 200))
    for name, places in (("centroid_column", x), ("centroid_row", y)):
        assert found[name].mean() == pytest.approx(np.average(places, 1, weights).mean(), abs=2)


def test_a_disc_shows_a_hit_where_it_is():
    layers, hit = [(0, 8, [0, 10, 20, 40])], np.array([[[0]], [[-12]], [[25]], [[1]]])
    disc = as_disc(voxels_of(layers, *hit).reshape(8, 3), layers[0][2], 80, is_logarithmic=False)
    assert disc[40 - 25, 40 - 12] == 1 and np.isnan(disc[0, 0])
    assert np.nanmean(disc) == pytest.approx(0.75 / 8, rel=0.05)


def test_predict_writes_the_file_that_the_evaluation_reads(run, run_cli, tmp_path):
    incident, showers = write_showers(tmp_path / "new.hdf5", UNEVEN, 30, seed=5)
    run_cli("predict", run[0], "--input", tmp_path / "new.hdf5", "--output", tmp_path / "out.hdf5")
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert set(file) == {"showers", "incident_energies"}
        np.testing.assert_array_equal(file["incident_energies"], incident, strict=True)
        predicted = file["showers"][:]
    assert predicted.shape == showers.shape
    np.testing.assert_allclose(block_sums(predicted), block_sums(showers), rtol=1e-5)

    run_cli("export", run[0], "--output", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    coarse = run[1]._stored.summary.inputs.branches(np.float32(np.hstack([block_sums(showers), incident])))
    named = {port.name: branch for port, branch in zip(session.get_inputs(), coarse, strict=True)}
    np.testing.assert_allclose(session.run(["showers"], named)[0], predicted, rtol=1e-3, atol=1e-4)
    assert "on 30 events" in run_cli("evaluate", run[0], "--input", tmp_path / "new.hdf5")


def test_the_report_has_the_fields_plots_with_the_right_numbers(uneven, run, run_cli, tmp_path):
    run_cli("report", run[0], "--output", tmp_path / "report.html", "--figures", tmp_path / "figures")
    incident, showers = (values[run[1].split["test"]] for values in uneven[1:])

    def drawn(name, series):
        table = pd.read_csv(tmp_path / "figures" / f"{name}.csv")
        return table[table["series"] == series]

    ratios, bins = showers.sum(1) / incident[:, 0], drawn("histogram_energy_over_incident", "truth")
    np.testing.assert_allclose([bins["x_low"].min(), bins["x_high"].max()], [min(ratios), max(ratios)], 1e-5)
    np.testing.assert_array_equal(bins["y"], np.histogram(ratios, len(bins))[0])
    layers = [layer.mean(0) for layer in layers_of(showers)]
    np.testing.assert_allclose(drawn("layer_energy", "truth")["y"], list(map(np.sum, layers)), rtol=1e-5)
    rings = drawn("radial_profile_L3", "truth")
    np.testing.assert_allclose(rings["y"], layers[2].sum(0), rtol=1e-5)
    assert list(rings["x_high"]) == UNEVEN[2][2][1:]
    even = drawn("radial_profile_L3", "even split")["y"].to_numpy()[:19]
    np.testing.assert_allclose(even[[0, 1, 18]], [*[rings["y"][:2].mean()] * 2, rings["y"].iloc[18]], 1e-5)
    first = layers_of(uneven[2][run[1].split["validation"]])[2][0]
    for series, wanted in (("truth", first[:, 18]), ("coarse", first[:, 18].reshape(3, 2).mean(1).repeat(2))):
        cells = drawn("event_0", series).query("layer == 3 and column == 18")
        np.testing.assert_allclose(cells["cell energy [MeV]"], wanted, rtol=1e-5)
    assert "in polar coordinates" in (tmp_path / "report.html").read_text()


def test_with_45_layers_the_table_is_short_and_the_predictions_are_flat(run_cli, tmp_path):
    space, _, showers = initialised(tmp_path, DEEP, 40)
    assert (space["data"]["targets"]["shape"], space["data"]["cylinder"]) == ([45, 4, 3], DEEP[0][2])
    changes = {"data": {"inputs": {"coarsen": [5, 2, 2]}, "conditions": None}, "training": {"epochs": 1}}
    results = search_serially(merged(space, changes) | {"pruning": None}, tmp_path / "run")
    run_cli("report", tmp_path / "run", "--output", tmp_path / "report.html")
    assert "misplaced energy L" not in (tmp_path / "report.html").read_text()
    assert "test_misplaced_energy_L45" in results.rounds
    run_cli("predict", tmp_path / "run", "--input", tmp_path / "showers.hdf5", "--output", tmp_path / "p.h5")
    with h5py.File(tmp_path / "p.h5") as file:
        assert (file["showers"].shape, file["incident_energies"].shape) == ((40, 540), (40, 1))
        outermost = [side.reshape(40, 9, 20, 3)[..., 2].sum(2) for side in (file["showers"][:], showers)]
    np.testing.assert_allclose(*outermost, rtol=1e-5)


@pytest.mark.parametrize(("across", "noise", "flip"), [(2, None, ROWS), (4, None, 0), (4, 0.5, ROWS)])
def test_the_fast_path_of_shares_equals_whole_images(uneven, across, noise, flip):
    problem = problem_of(variant(uneven[0], across, noise=noise))
    assert mirrors_of(problem.summary) == ROWS
    model, train = problem.models.build({"name": "shares", "width": 8}, 0), problem.open_splits().train
    found = []
    for kind in (
        model.fast_path(CellLoss("l1"), Loader()),
        ImagesWithLoss(model, Loader(), None, CellLoss("l1")),
    ):
        batch = kind.batch(train, np.arange(16), flip)
        loss = kind(batch).loss
        with torch.no_grad():
            found.append((loss.detach(), torch.tensor(kind.per_event(batch)["error"])))
        found[-1] += torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "across", "noise"), [("shares", 4, None), ("shares", 2, 0.5), ("splits", 4, None)]
)
def test_the_c_export_fills_short_blocks_as_the_model_does(uneven, name, across, noise):
    needs("gcc")
    problem = problem_of(variant(uneven[0], across, name, noise))
    torch.manual_seed(0)
    network = sparsified(problem.models.build({"name": name, "width": 8, "depth": 1}, 0), 0.5)
    model, train = BranchModel(network, problem.task, problem.summary), problem.open_splits().train
    branches = model.branches(flatten(train.take(np.arange(20))[0]).numpy())
    (wanted,) = model.run(branches)
    if not noise:
        sums = block_sums(uneven[2][train.indices[:20]], across)
        np.testing.assert_allclose(block_sums(wanted, across), sums, rtol=1e-5)
    ports = tuple(Port(f"x{n}", array.shape[1:]) for n, array in enumerate(branches))
    description = Description(ports, (Port("showers", wanted.shape[1:]),), (), "", 0, {}, "0")
    program = network.walk_program if name == "splits" else network.cell_program
    library = build(generate(program, description, "model"), ("gcc",), ["-O1", *STRICT])
    is_close = np.isclose(library(branches)[0], wanted, rtol=1e-3, atol=1e-3).all(1)
    assert (~is_close).sum() <= (name == "splits")  # a last digit may tip a draw
    if name == "shares":
        cells, energies = library.new_list()
        length = library.bind_list([branch[:1] for branch in branches], cells, energies)()
        listed = np.bincount(cells[:length], energies[:length], wanted.shape[1])
        np.testing.assert_allclose(listed, wanted[0], rtol=1e-3, atol=1e-3)


def test_splits_trains_on_them_with_flips_and_conserves_each_block(uneven, run_cli, tmp_path):
    space = variant(uneven[0], model="splits", training={"epochs": 1, "flips": True}) | {"pruning": None}
    assert np.isfinite(search_serially(space, tmp_path / "run").rounds["test_loss"]).all()
    run_cli(
        "predict",
        tmp_path / "run",
        "--input",
        space["data"]["targets"]["files"],
        "--output",
        tmp_path / "p.h5",
    )
    with h5py.File(tmp_path / "p.h5") as file:
        np.testing.assert_allclose(block_sums(file["showers"][:]), block_sums(uneven[2]), rtol=1e-5)
    run_cli("export", tmp_path / "run", "--output", tmp_path / "model.onnx")


def test_the_firmware_of_a_layer_with_a_short_block_gives_the_models_shares(run_cli, tmp_path):
    needs("g++")
    space, *_ = initialised(tmp_path, [(0, 4, [0, 3, 6, 12, 30, 90])], 60)
    changes = {"quantization": {"bits": 8, "target": "hls4ml"}, "training": {"epochs": 1}}
    results = search_serially(variant(space, **changes) | {"pruning": None}, tmp_path / "run")
    run_cli("export", tmp_path / "run", "--output", tmp_path / "hls", "--format", "hls4ml")
    inputs = [part[results.split["validation"]] for part in tune_sr.dataset(space)[:][0]]
    branches = dict(zip(("showers_coarse", "incident_energies"), map(np.asarray, inputs), strict=True))
    script = runpy.run_path(str(tmp_path / "hls/L1/prepare.py"))
    shares = script["finish"](np.loadtxt(tmp_path / "hls/L1/tb_data/tb_output_predictions.dat"), branches)
    event, row, column = script["lit_cells"](branches)
    with torch.no_grad():
        blocks = np.pad(results.model()(inputs).view(-1, 2, 2, 5), [(0, 0)] * 3 + [(0, 1)]).reshape(
            -1, 2, 2, 3, 2
        )
    wanted = blocks[event, row, :, column].reshape(-1, 4)
    np.testing.assert_allclose(shares, wanted / wanted.sum(1, keepdims=True), rtol=1e-4)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"cylinder": [0, 1, 2, 3, 4]}, "needs 7 rising edges"),
        ({"cylinder": [[0, 1], [0, 1]]}, "has 2 lists of edges"),
        ({"cylinder": None}, "do not divide"),
        ({"inputs": {"coarsen": [4, 2]}}, "divisors of the layers and of the angular bins"),
    ],
)
def test_a_geometry_that_does_not_fit_is_refused(uneven, data, message):
    with pytest.raises(InputError, match=message):
        problem_of(merged(uneven[0], {"data": data}))


def test_single_events_are_timed_all_over_a_file_that_is_sorted_by_energy():
    assert [one[0].item() for one in one_by_one([np.arange(100)], 4)] == [12, 37, 62, 87]


def test_the_products_of_shares_are_counted_all_over_a_file_that_is_sorted_by_energy(tmp_path):
    generator, events = np.random.default_rng(0), 1500
    occupancy = np.linspace(0.01, 0.3, events)[:, None, None]
    fine = generator.random((events, 8, 8)) * (generator.random((events, 8, 8)) < occupancy)
    counts = []
    for name, images in (("sorted", fine), ("shuffled", generator.permutation(fine))):
        data = {"inputs": {"coarsen": [2, 2]}, "targets": images.astype("f4"), "split": {"validation": 0.7}}
        space = {"task": "super_resolution", "data": data, "training": {"epochs": 1}, "search": {"trials": 1}}
        counts += search_serially(space, tmp_path / name).rounds["macs_dense"].tolist()
    assert counts[0] == pytest.approx(counts[1], rel=0.12)


ONE_LAYER = xml_of([(0, 4, [0, 1.5, 3])])


@pytest.mark.parametrize(
    "content",
    [
        ONE_LAYER.replace("\n", "\r\n").encode("utf-8-sig"),
        ('<?xml version="1.0" encoding="UTF-16"?>' + ONE_LAYER.replace(",", " , ")).encode("utf-16"),
        ONE_LAYER.replace("<Bins>", '<Bins xmlns="calo"><!-- <Layer/> --><P>')
        .replace("</Bins", "</P></Bins")
        .encode(),
        xml_of(*[[(0, 4, [0, 1.5, 3]), (1, 0, [0])]] * 2).encode(),
    ],
)
def test_other_spellings_of_a_binning_are_read(tmp_path, content):
    (tmp_path / "b.xml").write_bytes(content)
    ((layer,),) = read_binnings(str(tmp_path / "b.xml"))
    assert (layer.angles, layer.radii) == (4, (0, 1.5, 3))


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (ONE_LAYER[:-5], [], "is not valid XML"),
        ("<html/>", [], "describes no voxels"),
        *[(ONE_LAYER.replace("1.5", edge), [], "Give rising radii") for edge in ("4", "nan", "", "1,5")],
        *[(ONE_LAYER.replace('"4"', count), [], "angular bins") for count in ('"0"', '"-4"', '"2.5"')],
        (xml_of(UNEVEN), [], "describes 158 voxels, but showers in s.hdf5 has 8"),
        (xml_of([(0, 4, [0, 1, 2])], [(0, 8, [0, 1])]), [], "2 different binnings"),
        (ONE_LAYER, ["--target", "incident_energies"], "leave the binning file out"),
        (ONE_LAYER, ["--task", "regression"], "only super-resolution"),
    ],
)
def test_init_refuses_a_binning_that_it_cannot_use(tmp_path, monkeypatch, run_cli, text, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_showers("s.hdf5", [(0, 4, [0, 1.5, 3])], 20)
    (tmp_path / "b.xml").write_text(text)
    assert message in run_cli("init", "b.xml", "s.hdf5", *arguments, status=2)


def test_init_asks_for_the_binning_of_data_set_1(tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    write_showers("s.hdf5", [(0, 16, list(range(24)))], 20)
    assert "binning_dataset_1_photons.xml" in run_cli("init", "s.hdf5", status=2)
