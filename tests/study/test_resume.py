import errno
import json
import shutil
import subprocess
import sys
import time

import pytest
from helpers import (
    FORMS,
    Interrupted,
    assert_same_run,
    blobs,
    merged,
    search_serially,
    showers,
    snapshot,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tune_sr
from tune_sr import InputError, SearchError
from tune_sr.store import files
from tune_sr.store.lock import LEASE_SECONDS, locked
from tune_sr.store.records import FORMAT_VERSION
from tune_sr.store.run import Run


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    space = blobs(
        folder,
        seed=2,  # with which every supported Optuna draws a trial that is stopped early
        model={"widths": [8], "dropout": 0.2},
        training={"epochs": 4, "lr": {"loguniform": [1e-4, 1e-1]}, "flips": True},
        search={"trials": 5, "metric": "loss"},
        pruning={"sparsity": [0.5], "trials": 2, "gradual": 0.6, "carryover": "weight_rewind"},
        checkpoints={"every_samples": 50},
        plots={"events": 0},
    )
    reports = []
    results = search_serially(space, folder / "run", reports=reports)
    assert "stopped" in set(results.trials["status"])
    return space, results, len(reports)


def test_a_search_cut_off_after_every_report_equals_an_unbroken_one(tmp_path, unbroken):
    space, expected, steps = unbroken
    for _ in range(steps - 1):
        with pytest.raises(Interrupted):
            search_serially(space, tmp_path, stop_after=1)
    assert_same_run(search_serially(space, tmp_path, stop_after=1), expected)
    board = EventAccumulator(str(tmp_path / "tensorboard/round_1/trial_0")).Reload()
    assert [event.step for event in board.Scalars("Plots/Val_Loss")] == [1, 2, 3, 4]
    assert [event.step for event in board.Scalars("Progress/Train_Loss")] == [64, 148, 232, 316]


@pytest.mark.parametrize(("steps", "damaged"), [(5, 1), (6, 1), (6, 9), (-3, 1), (-3, 99)])
def test_damaged_checkpoints_fall_back_with_a_warning(tmp_path, unbroken, capsys, steps, damaged):
    space, expected, total = unbroken
    with pytest.raises(Interrupted):
        search_serially(space, tmp_path, stop_after=steps % total)
    recorded = [
        tmp_path / one.file for e in Run(tmp_path).experiments() for t in e.trials() for one in t.checkpoints
    ]
    for path in recorded[-damaged:]:
        path.write_bytes(path.read_bytes()[:-9])
    assert_same_run(search_serially(space, tmp_path), expected)
    assert "damaged or missing checkpoint, and falls back" in capsys.readouterr().out


@pytest.mark.parametrize("writes", [1, 3, 6, 7, 20, 75, 110, 131])
def test_a_full_disk_stops_the_search_and_loses_nothing(tmp_path, unbroken, monkeypatch, writes):
    space, expected, _ = unbroken
    calls = iter(range(10**6))

    def fsync(descriptor):
        if next(calls) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", fsync)
        with pytest.raises(SearchError, match="No space left"):
            search_serially(space, tmp_path)
    assert_same_run(search_serially(space, tmp_path), expected)


def test_a_moved_run_resumes_on_moved_data_and_keeps_only_the_winners(tmp_path, unbroken):
    space, expected, _ = unbroken
    with pytest.raises(Interrupted):
        search_serially(space, tmp_path / "a", stop_after=11)
    (tmp_path / "a").rename(tmp_path / "b")
    copied = shutil.copy(space["data"]["inputs"], tmp_path / "moved.npz")
    moved = merged(
        space,
        {
            "data": {"inputs": copied, "targets": copied},
            "resources": {"cpus": 0.5},
            "search": {"concurrency": 3},
        },
    )
    assert_same_run(search_serially(moved, tmp_path / "b"), expected)
    kept = {(path.parent.parent.name, int(path.name[6:10])) for path in (tmp_path / "b").rglob("*.pt")}
    assert kept == {(f"round_{row.round}", row.trial) for row in expected.rounds.itertuples()}


def test_a_finished_run_returns_without_ray_or_torch(shower_run):
    space, out, _ = shower_run
    before = snapshot(out)
    program = (
        "import sys; sys.modules.update(ray=None, torch=None); import tune_sr; "
        f"print(len(tune_sr.search({space!r}, {str(out)!r}).rounds))"
    )
    assert subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.endswith("3\n")
    assert snapshot(out) == before


def test_rounds_and_trials_extend_a_run(tmp_path):
    training, reports = {"lr": {"loguniform": [1e-4, 1e-1]}}, []
    plain = blobs(tmp_path, training=training, search={"trials": 1, "stack": 1})
    longer = merged(
        plain, {"search": {"trials": 2}, "pruning": {"sparsity": [0.5], "trials": 1}, "controls": ["reinit"]}
    )
    longest = merged(longer, {"pruning": {"sparsity": [0.5, 0.75], "trials": [3, 1]}})
    for space in (plain, longer, longest):
        results = search_serially(space, tmp_path / "run", reports=reports)
    assert_same_run(results, search_serially(longest, tmp_path / "direct"))
    assert len(reports) == results.trials["epochs"].sum() + results.extra_trials["epochs"].sum()
    assert results.controls["round"].tolist() == [1, 2]


def test_an_unreachable_sparsity_can_be_lowered_and_a_plain_search_can_gain_exclusions(tmp_path):
    space = blobs(tmp_path, training={"epochs": 2.0}, model={"widths": [10]})
    search_serially(space, tmp_path / "run")
    pruning = {"sparsity": [0.5, 0.999], "exclude": "net.0", "training": {"epochs": 1.0, "lr": None}}
    with pytest.raises(InputError, match="each needs one"):
        search_serially(space | {"pruning": pruning}, tmp_path / "run")
    rounds = search_serially(space | {"pruning": pruning | {"sparsity": [0.5, 0.9]}}, tmp_path / "run").rounds
    assert rounds["nonzero_weights"].tolist() == [390, 375, 363]
    assert rounds["sparsity"].tolist() == pytest.approx([0, 0.5, 0.9])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"training": {"epochs": 3}, "seed": 1}, r"seed \(was 0, is 1\); training\.epochs \(was 2, is 3\)"),
        ({"search": {"trials": 3}}, "search.trials"),
        ({"pruning": {"trials": 3}}, "round 1 had 2"),
        ({"pruning": {"sparsity": [0.5]}}, "pruning.sparsity"),
        ({"pruning": {"method": "layer"}}, "pruning.method"),
        ({"data": {"inputs": str(FORMS / "noisy_lr.root")}}, r"data\.inputs \(its files hold other data"),
    ],
)
def test_other_changes_are_refused_and_overwrite_nothing(shower_run, changes, words):
    space, out, _ = shower_run
    before = snapshot(out)
    with pytest.raises(InputError, match=words):
        search_serially(merged(space, changes), out)
    assert snapshot(out) == before


def test_a_folder_with_the_users_own_files_is_not_overwritten(tmp_path):
    (tmp_path / "log.txt").write_text("mine")
    with pytest.raises(InputError, match=r"overwrite its log\.txt"):
        search_serially(showers(), tmp_path)
    assert snapshot(tmp_path) == {tmp_path / "log.txt": b"mine"}


def test_a_live_lock_blocks_and_a_dead_one_does_not(tmp_path):
    run = Run(tmp_path / "run")
    with locked(run):
        held = json.loads((tmp_path / "run/lock.json").read_text())
        with pytest.raises(InputError, match="in use by a running search"):
            search_serially(showers(), tmp_path / "run")
        with locked(Run(shutil.copytree(tmp_path / "run", tmp_path / "copy"))) as lease:
            assert lease.token != held["token"]
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    for dead in (
        {"pid": ended.pid},
        {"started": 0},
        {"host": "other", "renewed": time.time() - LEASE_SECONDS},
    ):
        run.files.write_json("lock.json", held | dead)
        with locked(run) as lease:
            assert run.files.read_json("lock.json")["token"] == lease.token
    run.files.write_json("lock.json", held | {"host": "other", "renewed": time.time()})
    with pytest.raises(InputError, match=r"on other .* lease ends in"), locked(run):
        pass


def test_a_launch_notices_that_it_was_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr("tune_sr.store.lock.LEASE_SECONDS", 0.6)
    run = Run(tmp_path)
    with locked(run) as lease, pytest.raises(SearchError, match="taken over"):
        another = run.files.read_json("lock.json") | {"token": "another"}
        for _ in range(200):
            run.files.write_json("lock.json", another)
            time.sleep(0.05)
            lease.check()
    assert run.files.read_json("lock.json") == another


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    for attempt in (lambda: tune_sr.load(tmp_path), lambda: search_serially(showers(), tmp_path)):
        with pytest.raises(InputError, match="Upgrade tune_sr"):
            attempt()
