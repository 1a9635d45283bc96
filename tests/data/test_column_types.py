"""Nulls, tensors and other types that Parquet and ROOT columns can have."""

import datetime
import decimal

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest
import uproot
from pyarrow import parquet

import tune_sr
from tune_sr import InputError
from tune_sr.data.readers import open_file

NAN = np.nan
IMAGES = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


def write(tmp_path, **columns):
    path = str(tmp_path / "t.parquet")
    parquet.write_table(pa.table(columns), path, row_group_size=3)
    return path


def tensors(**keys):
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3), **keys)
    return pa.ExtensionArray.from_storage(kind, pa.array(IMAGES.reshape(4, 6).tolist(), kind.storage_type))


@pytest.mark.parametrize(
    ("column", "wanted"),
    [
        (tensors(), IMAGES),
        (pa.array([decimal.Decimal(n) / 4 for n in range(4)]), [0, 0.25, 0.5, 0.75]),
        (pa.array(np.arange(4, dtype=np.float16)), [0, 1, 2, 3]),
        (pa.array([1, None, 3, 4], pa.int8()), [1, NAN, 3, 4]),
        (pa.array([True, False, None, True]), [1, 0, NAN, 1]),
        (pa.array([None] * 4), [NAN] * 4),
        (pa.array([7, 7, None, 9]).dictionary_encode(), [7, 7, NAN, 9]),
        (pa.array([b"e", None, b"pi", b"e"]), ["e", "", "pi", "e"]),
        (pa.array(["e", "mu", "pi", "e"]).dictionary_encode(), ["e", "mu", "pi", "e"]),
    ],
)
def test_a_column_reads_as_its_values_beside_columns_of_any_type(tmp_path, column, wanted):
    others = {
        "when": [datetime.datetime(2020, 1, 1)] * 4,
        "map": pa.array([[("a", 1)]] * 4, pa.map_(pa.string(), pa.int32())),
        "words": [["a", "b"]] * 4,
        "turned": tensors(permutation=[1, 0]),
    }
    with open_file(write(tmp_path, x=column, **others)) as trees:
        found = np.concatenate([trees[""].read("x", 0, 1), trees[""].read("x", 1, 4)])
        assert "permuted" in trees[""].unreadable["turned"]
    np.testing.assert_array_equal(found, wanted)


def test_whole_numbers_are_never_rounded_for_the_sake_of_a_null(tmp_path):
    path = write(tmp_path, x=[2**60 + 1, None, 3, 4], label=[0, 1, 0, 1])
    with pytest.raises(InputError, match="nulls beside whole numbers"):
        inputs_of(path)


@pytest.mark.parametrize("second", ["a.b", "a"])
def test_a_repeated_name_is_refused(tmp_path, second):
    table = pa.Table.from_arrays([pa.array([{"b": 1}]), pa.array([2])], ["a", second])
    parquet.write_table(table, tmp_path / "t.parquet")
    with pytest.raises(InputError, match=f"'{second}' twice"), open_file(str(tmp_path / "t.parquet")):
        pass


def inputs_of(path, **keys):
    data = {"inputs": {"files": path, "branch": "x", **keys}, "targets": {"files": path, "branch": "label"}}
    return tune_sr.dataset({"task": "classification", "data": data})[:][0].tolist()


@pytest.mark.parametrize("length", [{}, {"length": 2}])
@pytest.mark.parametrize("items", [[1, 2, 3], [[1, 2], [3, 4], [5, 6]]])
@pytest.mark.parametrize("regular", [False, True])
def test_lists_that_are_padded_with_nulls_take_the_fill(tmp_path, length, items, regular):
    lists = ak.pad_none(ak.Array([items[:1], [], items[1:], items[2:]]), 2, clip=regular)
    path = str(tmp_path / "t.parquet")
    ak.to_parquet(ak.Array({"x": lists, "label": [0, 1, 0, 1]}), path, extensionarray=regular)
    fill = np.full_like(items[0], -9).tolist()
    wanted = [[items[0], fill], [fill, fill], items[1:], [items[2], fill]]
    assert inputs_of(path, fill=-9, **length) == wanted


def test_nan_in_a_list_is_not_taken_for_padding(tmp_path):
    with pytest.raises(InputError, match="entry 1: holds NaN"):
        inputs_of(write(tmp_path, x=[[1.0, None], [NAN, None]], label=[0, 1]), length=2)


def test_a_null_event_of_fixed_shape_keeps_its_place(tmp_path):
    pytest.importorskip("uproot", "5.7", reason="older ones write no nulls")
    rows = ak.mask(np.arange(8.0).reshape(4, 2), [True, False, True, True])
    with uproot.recreate(tmp_path / "t.root") as file:
        file.mkrntuple("events", ak.Array({"x": rows}))
    with open_file(str(tmp_path / "t.root")) as trees:
        found = trees["events"].read_filled("x", 0, 4, -9)
    np.testing.assert_array_equal(found, [[0, 1], [NAN, NAN], [4, 5], [6, 7]])


def test_a_field_that_uproot_cannot_describe_keeps_no_other_from_being_read(tmp_path, monkeypatch):
    """uproot writes no such field, so it is made to fail on one as it does on a streamed C++ object."""
    jets = ak.Array([[{"pt": 1.0, "odd": 0}], [{"pt": 2.0, "odd": 0}] * 2])
    with uproot.recreate(tmp_path / "t.root") as file:
        file.mkrntuple("events", ak.Array({"odd": np.arange(2), "jets": jets, "x": np.arange(2)}))
    describe = uproot.behaviors.RNTuple.HasFields.to_akform

    def failing(field, **keys):
        form = describe(field, **keys)
        if "odd" in str(form[0].type):
            raise NotImplementedError
        return form

    monkeypatch.setattr(uproot.behaviors.RNTuple.HasFields, "to_akform", failing)
    with open_file(str(tmp_path / "t.root")) as trees:
        assert set(trees["events"].columns) == {"jets.pt", "x"}
        assert trees["events"].read("jets.pt", 0, 2).values.tolist() == [1, 2, 2]


def test_a_root_file_is_described_once_until_it_changes(tmp_path, monkeypatch):
    opened, open_root = [], uproot.open
    monkeypatch.setattr(uproot, "open", lambda *file, **keys: opened.append(1) or open_root(*file, **keys))
    for count in (3, 5):
        with uproot.recreate(tmp_path / "t.root") as file:
            file.mktree("events", {"x": np.int64}).extend({"x": np.arange(count)})
        for _ in range(3):
            with open_file(str(tmp_path / "t.root")) as trees:
                assert trees["events"].read("x", 0, trees["events"].entries("x")).tolist() == [*range(count)]
    assert len(opened) == 2


def test_nulls_that_pad_a_list_of_hits_are_no_hits(tmp_path):
    path = write(tmp_path, e=[[1.0, 2.0], [4.0, None]], cell=[[0, 3], [1, None]], label=[0, 1])
    inputs = {"files": path, "hits": {"value": "e", "indices": ["cell"]}, "shape": [1, 2, 2]}
    data = {"inputs": inputs, "targets": {"files": path, "branch": "label"}}
    images = tune_sr.dataset({"task": "classification", "data": data})[:][0]
    assert images.flatten(1).tolist() == [[1, 0, 0, 2], [0, 4, 0, 0]]
