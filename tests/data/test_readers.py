import gzip
import shutil
import struct

import awkward as ak
import h5py
import numpy as np
import pytest
import uproot
from helpers import FORMS, blobs, problem_of, search_serially, showers, write_space

import tune_sr
from tune_sr import InputError
from tune_sr.data.decoding import chunks as decode
from tune_sr.data.loading.events import flatten

SHAPE = [6, 64, 64]
HITS = {"value": "hit_e", "indices": ["hit_layer", "hit_row", "hit_column"]}
FINE = uproot.open(FORMS / "clean_hr.root")["EventTree/cell_Energy"].array(library="np")
COARSE = [
    uproot.open(FORMS / "clean_lr.root")[f"EventTree/cell_Energy_L{n}"].array(library="np")
    for n in range(1, 7)
]


def source(name, **keys):
    return {"files": str(FORMS / name), **keys}


def skip_where_unreadable(data):
    if "rntuple_hr.root" in str(data):
        pytest.importorskip("uproot", "5.7", reason="older ones fail on this file's footer")


def read(**data):
    return tune_sr.dataset(showers(data=data))[:]


def write_tree(path, name="T", **branches):
    with open(path, "w+b") as handle, uproot.recreate(handle) as file:
        kinds = {
            key: value.type.content if isinstance(value, ak.Array) else (value.dtype, value.shape[1:])
            for key, value in branches.items()
        }
        file.mktree(
            name, {key: np.dtype(kind) if isinstance(kind, tuple) else kind for key, kind in kinds.items()}
        ).extend(branches)
    return str(path)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(decode, "CHUNK_CELLS", 7 * 24576)


@pytest.mark.parametrize(
    "data",
    [
        {},
        {"inputs": source("one_file.root"), "targets": source("one_file.root")},
        {"targets": source("double_hr.root")},
        {"targets": source("flat_vector_hr.root", shape=SHAPE)},
        {"targets": source("rntuple_hr.root", shape=SHAPE)},
        {"inputs": source("nested_vector_lr.root")},
        {"targets": source("folder_and_cycles_hr.root")},
        {"targets": source("parts/hr_*.root")},
        {"targets": [str(FORMS / f"parts/hr_{n}.root") for n in (2, 1, 3, 10)]},
        {"targets": source("hit_list_hr.root", shape=SHAPE, hits=HITS)},
    ],
)
def test_every_form_gives_the_same_events(data):
    skip_where_unreadable(data)
    inputs, targets = read(**data)
    np.testing.assert_array_equal(targets.numpy(), FINE, strict=True)
    for found, wanted in zip(inputs, COARSE, strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted, strict=True)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"inputs": source("bad_short_lr.root")}, ["bad_short_lr.root", "39", "40"]),
        ({"inputs": source("bad_order_lr.root")}, ["bad_order_lr.root", "uncorrelated", "check_alignment"]),
        ({"targets": source("bad_nan_hr.root")}, ["bad_nan_hr.root", "cell_Energy", "entry 17", "NaN"]),
        (
            {"targets": source("bad_ragged_hr.root", shape=SHAPE)},
            ["bad_ragged_hr.root", "cell_Energy", "entry 22"],
        ),
        ({"targets": source("bad_truncated_hr.root")}, ["bad_truncated_hr.root", "cut off"]),
        ({"targets": source("flat_vector_hr.root")}, ["data.targets.shape"]),
        ({"targets": source("rntuple_hr.root")}, ["data.targets.shape"]),
        ({"targets": source("rntuple_hr.root", branch="cell_energy")}, ["Did you mean 'cell_Energy'"]),
        ({"targets": source("hit_list_hr.root")}, ["data.targets.hits", "hit_row"]),
        (
            {"targets": source("hit_list_hr.root", shape=[6, 32, 32], hits=HITS)},
            ["hit_row", "entry 0", "outside"],
        ),
        ({"targets": source("clean_hr.root", tree="events")}, ["no tree 'events'", "EventTree"]),
        ({"targets": source("clean_hr.root", shape=[64, 64, 6])}, ["[6, 64, 64]", "[64, 64, 6]"]),
        ({"targets": source("flat_vector_hr.root", shape=[10**5] * 3)}, ["over the limit"]),
        ({"targets": source("parts/hr_2.root")}, ["no events"]),
        ({"targets": source("nothing*.root")}, ["line", "no file matches"]),
        ({"inputs": source("clean_hr.root")}, ["the same images"]),
        ({"inputs": source("clean_hr.root"), "targets": source("clean_lr.root")}, ["swapped"]),
        ({"inputs": {"coarsen": [5, 5]}}, ["do not divide"]),
        ({"inputs": {"coarsen": [1, 1]}}, ["equal to the targets"]),
        (
            {
                "inputs": {"coarsen": [2, 2]},
                "targets": source("parts/*.root"),
                "test": {"inputs": {"coarsen": [2, 2]}, "targets": source("parts/hr_3.root")},
            },
            ["hr_3.root is in both"],
        ),
        (
            {"test": {"inputs": source("one_file.root"), "targets": source("one_file.root")}},
            ["nothing is held out"],
        ),
    ],
)
def test_a_bad_form_exits_2_and_leaves_no_run(tmp_path, run_cli, data, words):
    skip_where_unreadable(data)
    space = write_space(tmp_path / "s.yaml", showers(data=data))
    message = run_cli("search", space, "--out", tmp_path / "run", status=2)
    assert [word for word in words if word not in message] == []
    assert not (tmp_path / "run").exists()


def test_the_alignment_check_can_be_overridden():
    assert len(read(inputs=source("bad_order_lr.root"), check_alignment=False)[1]) == 40


@pytest.mark.parametrize("name", ["upsampled_lr.root", "noisy_lr.root"])
def test_unconserved_and_upsampled_inputs_train_with_cnn(tmp_path, name):
    space = showers(
        data={"inputs": source(name)}, search={"trials": 1}, training={"epochs": 3}, model={"depth": 1}
    )
    space["model"] |= {"name": "cnn"} if name.startswith("noisy") else {}  # Noisy inputs default to shares.
    results = search_serially(space, tmp_path)
    assert results.rounds["model.name"].tolist() == ["cnn"]
    dense = results.rounds.iloc[0]
    if name.startswith("noisy"):  # three epochs beat a split of the noise (1.93), but not one that cuts it
        assert dense["baseline_val_misplaced_energy"] < 0.4 < dense["val_misplaced_energy"] < 1.9
    else:  # it starts at the even split, and six validation events cannot show a gain
        assert dense["val_misplaced_energy"] == pytest.approx(
            dense["baseline_val_misplaced_energy"], rel=0.05
        )
        with pytest.raises(InputError, match=r"Use model\.name: cnn"):
            problem_of(space | {"model": {"name": "shares"}})


def test_dataset_by_index_and_slice():
    events = tune_sr.dataset(showers())
    assert len(events) == 40
    for index in (5, -1, np.int64(0), slice(3, 30, 4), slice(None, None, -9), slice(4, 4)):
        inputs, target = events[index]
        np.testing.assert_array_equal(target.numpy(), FINE[index])
        np.testing.assert_array_equal(inputs[3].numpy(), COARSE[3][index])
    with pytest.raises(IndexError):
        events[40]


def test_layers_are_ordered_by_number_in_any_type_under_any_path(tmp_path):
    fine = np.random.default_rng(0).integers(0, 9, (12, 11, 4, 4))
    coarse = fine.reshape(12, 11, 2, 2, 2, 2).sum((3, 5)).astype(np.int16)
    layers = {f"E_L{n}": coarse[:, n - 1] for n in (10, 1, 11, 2, 9, 3, 8, 4, 7, 5, 6)}
    inputs = write_tree(tmp_path / "é a:b [1].root", **layers)
    found = read(inputs=inputs, targets=write_tree(tmp_path / "hr.root", E=fine.astype(np.uint8)))
    np.testing.assert_array_equal(found[0].numpy(), coarse)
    np.testing.assert_array_equal(found[1].numpy(), fine)
    del layers["E_L5"]
    with pytest.raises(InputError, match="a layer is missing"):
        read(inputs=write_tree(tmp_path / "gap.root", **layers))


def test_rntuple_with_nested_vectors_and_fixed_arrays(tmp_path):
    with uproot.recreate(tmp_path / "n.root") as file:
        fields = {"coarse": ak.from_iter(COARSE[5][:3].tolist()), "fine": ak.Array(FINE[:3, 5])}
        file.mkrntuple("events", ak.Array(fields))
    inputs, targets = read(inputs=str(tmp_path / "n.root"), targets=str(tmp_path / "n.root"))
    np.testing.assert_array_equal(inputs.numpy(), COARSE[5][:3])
    np.testing.assert_array_equal(targets.numpy(), FINE[:3, 5])


def test_event_numbers_must_agree(tmp_path):
    numbers = np.arange(40)
    inputs = write_tree(tmp_path / "lr.root", E=COARSE[5], event=numbers)
    targets = write_tree(tmp_path / "hr.root", E=FINE[:, 5], event=np.where(numbers == 31, 99, numbers))
    with pytest.raises(
        InputError, match=r"lr\.root, entry 31, has event = 31.*hr\.root, entry 31, has event = 99"
    ):
        read(inputs=inputs, targets=targets)


def test_hits_by_coordinates_are_binned_and_summed(tmp_path):
    lists = {
        "x": [[0.5, 0.9, 4.0], [], [-1.0, 1.0]],
        "y": [[0.0, 9.0, 30.0], [], [0.0, 10.0]],
        "e": [[1, 2, 4], [], [8, 16]],
    }
    path = write_tree(tmp_path / "hits.root", **{name: ak.Array(values) for name, values in lists.items()})
    hits = {"value": "e", "coordinates": ["x", "y"], "edges": [{"low": 0, "high": 4, "bins": 4}, [0, 10, 30]]}
    with pytest.raises(InputError, match="branch x, entry 2: a hit at -1"):
        read(inputs={"coarsen": [2, 2]}, targets={"files": path, "hits": hits})
    _, targets = read(inputs={"coarsen": [2, 2]}, targets={"files": path, "hits": hits | {"outside": "drop"}})
    wanted = np.zeros((3, 4, 2))
    wanted[0, 0, 0], wanted[0, 3, 1], wanted[2, 1, 1] = 3, 4, 16
    np.testing.assert_array_equal(targets.numpy(), wanted)


def test_coarsening_per_layer_makes_the_reference_inputs():
    inputs, _ = read(inputs={"coarsen": [[2, 1], [1, 1], [2, 2], [4, 4], [4, 4], [8, 8]]})
    np.testing.assert_allclose(
        flatten(inputs).numpy(), np.hstack([layer.reshape(40, -1) for layer in COARSE]), rtol=1e-5
    )


def test_calo_challenge_hdf5_from_init_to_predictions(tmp_path, monkeypatch, run_cli):
    generator = np.random.default_rng(0)
    voxels = generator.exponential(50, (30, 6480)) * (generator.random((30, 6480)) < 0.02)
    with h5py.File(tmp_path / "d2.hdf5", "w") as file:
        file["showers"], file["incident_energies"] = voxels, voxels.sum(1, keepdims=True)
    monkeypatch.chdir(tmp_path)
    run_cli("init", "d2.hdf5")
    inputs, targets = tune_sr.dataset("space.yaml")[:]
    assert targets.shape == (30, 45, 16, 9)
    np.testing.assert_allclose(inputs.numpy(), voxels.reshape(30, 9, 5, 8, 2, 9).sum((2, 4)), rtol=1e-5)
    data = {
        "inputs": {"coarsen": [5, 2, 1]},
        "targets": {"files": "d2.hdf5", "shape": [45, 16, 9]},
        "periodic": ["rows"],
    }
    search_serially(showers(data=data, search={"trials": 1}), "run")
    run_cli("predict", "run", "--input", "d2.hdf5", "--output", "p.root")
    predicted = uproot.open("p.root")["EventTree/showers"].array(library="np")
    np.testing.assert_allclose(predicted.reshape(30, 9, 5, 8, 2, 9).sum((2, 4)), inputs.numpy(), rtol=1e-4)


def _idx(path, array, opener):
    with opener(path, "wb") as file:
        file.write(
            struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            + array.astype(np.uint8).tobytes()
        )


WRITERS = {
    "x.npy": np.save,
    "f.npy": lambda path, array: np.save(path, np.asfortranarray(array.astype(">f8"))),
    "x.npz": np.savez_compressed,
    "x-idx": lambda path, array: _idx(path, array, open),
    "x-idx.gz": lambda path, array: _idx(path, array, gzip.open),
}


@pytest.mark.parametrize("name", WRITERS)
def test_plain_arrays_read_back_and_a_cut_file_is_refused(tmp_path, name):
    images, labels = np.random.default_rng(0).integers(0, 255, (50, 70, 90)), np.arange(50) % 3
    WRITERS[name](tmp_path / name, images)
    WRITERS[name](tmp_path / f"labels{name}", labels)
    space = blobs(tmp_path, data={"inputs": str(tmp_path / name), "targets": str(tmp_path / f"labels{name}")})
    inputs, targets = tune_sr.dataset(space)[:]
    np.testing.assert_array_equal(inputs.numpy(), images.astype(np.float32), strict=True)
    np.testing.assert_array_equal(targets.numpy(), labels)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-500])
    with pytest.raises(InputError, match=f"{name}.*cut off"):
        tune_sr.dataset(space)


def test_a_label_branch_is_never_guessed_from_its_type(tmp_path):
    def labels(**scalars):
        path = write_tree(tmp_path / "x.root", E=COARSE[5], nHits=np.arange(40) % 5, **scalars)
        return tune_sr.dataset(blobs(tmp_path, data={"inputs": path, "targets": path}))[:3][1].tolist()

    assert labels(label=np.arange(40.0) % 2) == [0, 1, 0]
    with pytest.raises(InputError, match=r"data\.targets\.branch"):
        labels(kind=np.arange(40.0) % 2)


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, {}]), allow_pickle=True)
    with pytest.raises(InputError, match="no numbers"):
        read(inputs=str(tmp_path / "objects.npy"))


def test_damage_inside_a_root_file_names_branch_and_entries(tmp_path):
    path = shutil.copy(FORMS / "double_hr.root", tmp_path)
    with open(path, "r+b") as file:
        file.seek(60_000)
        file.write(bytes(30_000))
    with pytest.raises(InputError, match=r"double_hr\.root: branch cell_Energy, entries \d+ to"):
        read(targets=path)
