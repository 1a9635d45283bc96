"""Storage as a shared farm has it: outages, full disks, no flock, and long runs."""

import errno
import fcntl
import gc
import threading
import time

import numpy as np
import psutil
import pytest
from helpers import FORMS, Interrupted, assert_same_run, blobs, problem_of, search_serially, write_space
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tune_sr
from tune_sr import SearchError
from tune_sr.data.selection.request import Request
from tune_sr.data.storage import cache
from tune_sr.spec.data import Source
from tune_sr.store import s3_files
from tune_sr.store.lock import locked
from tune_sr.store.logs import Logs
from tune_sr.store.run import Run, open_files
from tune_sr.support import locks


def test_a_search_outlasts_outages_and_logs_that_cannot_be_written(s3, tmp_path, capsys):
    class Outages(list):
        def append(self, report):
            s3.down(0.5, drops=bool(self))
            super().append(report)

    space, s3.denied = blobs(tmp_path, training={"epochs": 3}), r"\.txt$|tensorboard"
    found = search_serially(space, "s3://runs/a", reports=Outages())
    assert capsys.readouterr().out.count("The search goes on, and its logs") == 1
    assert_same_run(found, search_serially(space, tmp_path / "run"))


def test_an_outage_is_waited_for_once_and_not_for_ever(s3, monkeypatch):
    files = open_files("s3://runs/a")
    files.write("x", b"1")
    assert s3_files.OUTAGE_SECONDS >= 300
    monkeypatch.setattr(s3_files, "OUTAGE_SECONDS", 0.5)
    s3.down(60)
    with pytest.raises(SearchError, match=r"cannot read s3://runs/a/x: .*SlowDown.*Nothing recorded is lost"):
        files.read("x")


def test_an_object_is_read_in_one_request_and_appended_to_in_one(s3):
    files = open_files("s3://runs/a")
    files.append("log", b"1")
    s3.requests.clear()
    files.append("log", b"2")
    assert files.read("log") == b"12" and s3.requests == ["PUT", "GET"]


def test_a_remote_log_is_rewritten_rarely_and_makes_up_for_what_failed(s3):
    files, lines = open_files("s3://runs/a"), [b"%04d\n" % number for number in range(2000)]
    logs = Logs(files)
    for number, line in enumerate(lines):
        s3.denied = "log" if 10 <= number < 20 else None
        logs.append("log", line)
    logs.flush()
    assert len(s3.requests) < 100 and files.read("log") == b"".join(lines)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_nothing_needs_flock(tmp_path, monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, "not supported")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setenv("TUNE_SR_CACHE", str(tmp_path / "cache"))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.lock").touch()
    assert len(search_serially(blobs(tmp_path), tmp_path / "run").rounds) == 1


def test_of_launches_at_the_same_moment_one_gets_the_run(tmp_path):
    outcomes, start, done = [], threading.Barrier(6), threading.Barrier(6)

    def launch():
        start.wait()
        try:
            with locked(Run(tmp_path)):
                outcomes.append("got it")
                done.wait()
        except tune_sr.InputError:
            done.wait()

    threads = [threading.Thread(target=launch) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == ["got it"]


def test_a_claim_that_was_cut_off_by_a_kill_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.1)
    (tmp_path / "x.claim").touch()
    with locks.exclusively(tmp_path / "x"):
        assert (tmp_path / "x.claim").read_text()
    assert not (tmp_path / "x.claim").exists()


def test_the_cache_drops_what_was_used_longest_ago_and_is_not_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_SR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TUNE_SR_CACHE_GB", "0.0014")  # three entries

    def opened(name):
        if not (path := tmp_path / f"{name}.npy").exists():
            np.save(path, np.ones((10, 100, 100), np.float32))
        gc.collect()
        time.sleep(0.02)
        return cache.cached(Request(Source(files=[str(path)]), "fine", "data.targets"))

    in_use = opened("in use")
    keys = {name: opened(name).key for name in ("again", "idle", "again", "new")}
    assert {name: cache.is_whole(key) for name, key in keys.items()} == {
        "again": True,
        "idle": False,
        "new": True,
    }
    assert cache.is_whole(in_use.key)
    monkeypatch.setenv("TUNE_SR_CACHE_GB", "lots")
    with pytest.raises(tune_sr.InputError, match="number of gigabytes"):
        opened("idle")


@pytest.mark.parametrize(("options", "cause"), [("size=8k", "No space left"), ("ro", "Read-only")])
def test_a_cache_that_cannot_be_written_is_named(tmp_path, small_disk, monkeypatch, options, cause):
    monkeypatch.setenv("TUNE_SR_CACHE", str(disk := small_disk(options)))
    with pytest.raises(SearchError, match=f"the cache, {disk}: {cause}.*Set TUNE_SR_CACHE"):
        problem_of(blobs(tmp_path))


@pytest.mark.parametrize("name", ["m.pt", "m.c", "p.root"])
def test_a_full_disk_under_an_output_is_named_and_gets_no_part_of_it(shower_run, small_disk, run_cli, name):
    disk = small_disk("size=4k")
    command = ["predict", "--input", FORMS / "clean_lr.root"] if name == "p.root" else ["export"]
    printed = run_cli(command[0], shower_run[1], *command[1:], "--output", disk / name, status=1)
    assert f"cannot write {disk}/{name[0]}." in printed and "Make room" in printed
    assert list(disk.iterdir()) == []


def test_the_bytes_written_grow_with_the_epochs_and_a_long_trial_resumes(tmp_path):
    def space(epochs):
        return blobs(tmp_path, model={"widths": [2]}, training={"epochs": epochs, "batch_size": 100})

    def written(epochs):
        before = psutil.Process().io_counters().write_chars
        search_serially(space(epochs), tmp_path / str(epochs))
        return psutil.Process().io_counters().write_chars - before

    assert written(200) < 4.5 * written(50)
    with pytest.raises(Interrupted):
        search_serially(space(50), tmp_path / "cut", stop_after=40)
    assert tune_sr.load(tmp_path / "cut").epochs["epoch"].tolist() == list(range(1, 41))
    assert_same_run(search_serially(space(50), tmp_path / "cut"), tune_sr.load(tmp_path / "50"))
    assert not list(tmp_path.rglob("*.part_*"))


def test_an_open_tensorboard_follows_a_search_through_its_resumes(tmp_path):
    space, out = blobs(tmp_path, training={"epochs": 7}), tmp_path / "run"
    reader, seen = EventAccumulator(str(out / "tensorboard/round_0/trial_0")), []

    class Looking(list):
        def append(self, report):
            super().append(report)
            if report.row.epoch > 1:
                seen.append(reader.Reload().Tensors("Plots/Val_Loss")[-1].step)

    for _ in range(2):
        with pytest.raises(Interrupted):
            search_serially(space, out, stop_after=3, reports=Looking())
    search_serially(space, out, reports=Looking())
    assert seen == [1, 2, 3, 4, 5, 6]
    assert [event.step for event in reader.Reload().Tensors("Plots/Val_Loss")] == list(range(1, 8))


@pytest.mark.parametrize(
    "text", ["a: [" + "1," * 400_000, "".join(f"k{n}: 1\n" for n in range(80_000))], ids=len
)
def test_a_space_of_too_many_values_is_refused_before_its_end_is_read(tmp_path, run_cli, text):
    (tmp_path / "s.yaml").write_text(text + "]]] not YAML")
    assert "over the limit of" in run_cli("check", tmp_path / "s.yaml", status=2)


def test_a_split_of_one_event_is_warned_of_and_has_no_interval(tmp_path, run_cli, capsys):
    space = blobs(tmp_path, 100, data={"split": {"validation": 0.3, "test": 0.01}})
    rounds = search_serially(space, tmp_path / "run").rounds
    printed = capsys.readouterr().out
    assert "the test split has 1 event, too few" in printed and "the validation split" not in printed
    assert rounds[["test_accuracy_low", "test_accuracy_high"]].isna().all(axis=None)
    assert "nan" not in run_cli("compare", tmp_path / "run").lower()
    assert "too few" in run_cli("check", write_space(tmp_path / "s.yaml", space))
