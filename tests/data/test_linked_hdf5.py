"""HDF5 files that take their values from other files."""

import functools
import http.server
import threading

import h5py
import numpy as np
import pytest

import tune_sr
from tune_sr import InputError
from tune_sr.data.readers import linked_files, open_file

CELLS = np.arange(1, 181, dtype=np.float32).reshape(60, 3)


def write_part(path, values):
    with h5py.File(path, "w") as file:
        file["raw"] = values


@pytest.fixture
def joined(tmp_path):
    """A file with the same values as a virtual data set, behind links, and as a plain data set."""
    layout = h5py.VirtualLayout(CELLS.shape, CELLS.dtype)
    for name, rows in (("a.h5", slice(0, 20)), ("b.h5", slice(20, 60))):
        write_part(tmp_path / name, CELLS[rows])
        layout[rows] = h5py.VirtualSource(name, "raw", CELLS[rows].shape)
    write_part(tmp_path / "whole.h5", CELLS)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        for name, source in (("twice", "virtual"), ("inner", "plain")):
            again = h5py.VirtualLayout(CELLS.shape, CELLS.dtype)
            again[:] = h5py.VirtualSource(".", source, CELLS.shape)
            file.create_virtual_dataset(name, again)
        file["linked"], file["soft"] = h5py.ExternalLink("whole.h5", "raw"), h5py.SoftLink("/linked")
        file["folder"], file["loop"] = h5py.ExternalLink("whole.h5", "/"), h5py.ExternalLink("all.h5", "/")
        file["plain"], file["label"] = CELLS, np.arange(60) % 2
    return tmp_path / "all.h5"


def inputs_of(path, branch, **keys):
    data = {
        "inputs": {"files": str(path), "branch": branch, **keys},
        "targets": {"files": str(path), "branch": "label"},
    }
    return tune_sr.dataset({"task": "classification", "data": data})[:][0].numpy()


@pytest.mark.parametrize("branch", ["virtual", "twice", "inner", "linked", "soft", "raw"])
def test_links_and_virtual_data_sets_are_followed(joined, branch):
    np.testing.assert_array_equal(inputs_of(joined, branch), CELLS)


@pytest.mark.parametrize(
    ("branch", "lost"),
    [("virtual", "b.h5"), ("twice", "a.h5"), ("linked", "whole.h5"), ("[lp]*", "whole.h5")],
)
def test_a_missing_file_is_refused_by_name_and_keeps_no_other_branch_from_being_read(joined, branch, lost):
    inputs_of(joined, "virtual")
    joined.with_name(lost).unlink()
    with pytest.raises(InputError, match=f"{lost}.* missing"):
        inputs_of(joined, branch)
    np.testing.assert_array_equal(inputs_of(joined, "plain"), CELLS)


def test_a_source_that_has_shrunk_or_was_never_mapped_is_refused(joined):
    write_part(joined.with_name("b.h5"), CELLS[20:50])
    with pytest.raises(InputError, match="changed its shape"):
        inputs_of(joined, "virtual")
    layout = h5py.VirtualLayout(CELLS.shape, CELLS.dtype)
    layout[:20] = h5py.VirtualSource("a.h5", "raw", (20, 3))
    with h5py.File(joined, "a") as file:
        file.create_virtual_dataset("short", layout)
    with pytest.raises(InputError, match="without a source for entry 20"):
        inputs_of(joined, "short")


@pytest.mark.parametrize(("branch", "source", "start"), [("twice", "b.h5", 20), ("linked", "whole.h5", 0)])
def test_a_change_in_a_linked_file_is_read(joined, branch, source, start):
    assert linked_files(str(joined)) == [str(joined.with_name(name)) for name in ("a.h5", "b.h5", "whole.h5")]
    inputs_of(joined, branch)
    write_part(joined.with_name(source), -CELLS[start:])
    np.testing.assert_array_equal(inputs_of(joined, branch)[start:], -CELLS[start:])


def test_on_a_server_links_are_refused_and_plain_data_sets_read(joined):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=joined.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/all.h5"
        try:
            with open_file(url) as trees:
                assert list(trees[""].columns) == ["label", "plain"]
                np.testing.assert_array_equal(trees[""].read("plain", 0, 60), CELLS)
            for branch in ("virtual", "linked"):
                with pytest.raises(InputError, match="Copy them all to a local folder"):
                    inputs_of(url, branch)
        finally:
            server.shutdown()
