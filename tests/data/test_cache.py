import os
import threading

import numpy as np
import pytest
from helpers import problem_of, showers, splits_of
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tune_sr.data.decoding import chunks as decode
from tune_sr.data.selection.request import Request
from tune_sr.data.storage import cache
from tune_sr.spec.data import Source


def cached(path):
    return cache.cached(Request(Source(files=[str(path)]), "fine", "data.targets"))


cells = st.floats(allow_nan=False, allow_infinity=False, width=32)


@given(
    arrays.arrays(
        np.float32,
        arrays.array_shapes(min_dims=3, max_dims=4),
        elements=cells,
        fill=st.sampled_from([0.0, 1.0]),
    ),
    st.data(),
)
def test_any_events_come_back_in_any_order_with_one_digest(tmp_path_factory, images, data):
    path = tmp_path_factory.mktemp("any") / "x.npy"
    np.save(path, images)
    whole = cached(path)
    np.save(path.with_name("y.npy"), images.astype(np.float64))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode, "CHUNK_CELLS", 1)
        by_event = cached(path.with_name("y.npy"))
    indices = np.array(data.draw(st.lists(st.integers(0, len(images) - 1), min_size=1)))
    for entry in (whole, by_event):
        np.testing.assert_array_equal(entry.dense(indices), images[indices].reshape(len(indices), -1))
        assert len(entry.hits(indices).value) == np.count_nonzero(images[indices])
    assert whole.digest == by_event.digest


def test_sparse_events_take_little_room_and_are_decoded_once(tmp_path):
    images = np.zeros((50, 300, 300), np.float32)
    images[:, -1, -1] = 7
    np.save(tmp_path / "x.npy", images)
    entry = cached(tmp_path / "x.npy")
    assert sum(path.stat().st_size for path in entry.folder.iterdir()) < 5000
    assert entry.dense(np.array([3]))[0, -1] == 7
    written = (entry.folder / cache.META).stat().st_mtime_ns
    assert (cached(tmp_path / "x.npy").folder / cache.META).stat().st_mtime_ns == written


def test_a_changed_file_is_decoded_again_even_with_its_old_size_and_time(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2, 2, 2)))
    before = os.stat(tmp_path / "x.npy")
    assert cached(tmp_path / "x.npy").totals.tolist() == [4, 4]
    np.save(tmp_path / "x.npy", np.full((2, 2, 2), 2.0))
    os.utime(tmp_path / "x.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached(tmp_path / "x.npy").totals.tolist() == [8, 8]


def test_a_cut_or_interrupted_entry_never_looks_whole(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((5, 2, 2)))
    entry = cached(tmp_path / "x.npy")
    os.truncate(entry.folder / "dense", 8)
    assert not cache.is_whole(entry.key)

    def interrupted(folder):
        (folder / cache.META).write_text('{"arrays": {}}')
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.ensure(entry.key, interrupted)
    assert not cache.is_whole(entry.key)
    assert cached(tmp_path / "x.npy").dense(np.arange(5)).sum() == 20


def test_concurrent_decodes_make_one_entry(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.ones((2000, 30, 30)))
    decodes, sums = [], []
    monkeypatch.setattr(cache, "decode", lambda *how: decodes.append(1) or decode.decode(*how))
    threads = [
        threading.Thread(target=lambda: sums.append(cached(tmp_path / "x.npy").totals.sum()))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(decodes), sums) == (1, [1_800_000] * 4)


def test_the_split_is_seeded_and_disjoint():
    def indices(**changes):
        return {name: one.indices.tolist() for name, one in splits_of(showers(**changes))._asdict().items()}

    first = indices()
    assert {name: len(own) for name, own in first.items()} == {"train": 28, "validation": 6, "test": 6}
    assert sorted(first["train"] + first["validation"] + first["test"]) == list(range(40))
    assert first == indices() != indices(seed=1)
    assert indices(data={"split": {"validation": 0.3}})["test"] == first["test"]


def test_normalisation_is_fitted_on_the_training_events_alone(tmp_path):
    images = np.random.default_rng(0).random((40, 4, 4))

    def summary(name):
        np.save(tmp_path / name, images)
        problem = problem_of(showers(data={"inputs": {"coarsen": [2, 2]}, "targets": str(tmp_path / name)}))
        return problem.summary, problem.open_splits()

    before, parts = summary("a.npy")
    images[np.concatenate([parts.validation.indices, parts.test.indices])] *= 1000
    assert summary("b.npy")[0] == before
    images[parts.train.indices[0]] *= 1000
    assert summary("c.npy")[0].log_mean > before.log_mean
