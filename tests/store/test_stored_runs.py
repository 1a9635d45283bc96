"""Runs that earlier releases stored must open, predict the same, resume and extend. See store_runs.py."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    ROOT,
    Interrupted,
    blobs,
    merged,
    misplaced_energy,
    search_serially,
    showers,
    snapshot,
    splits_of,
)
from store_runs import OWN, TABLES, extended, logits

import tune_sr
from tune_sr.data.splitting.splits import Split
from tune_sr.spec.data import SplitFractions
from tune_sr.spec.settings import Settings
from tune_sr.store.records import FORMAT_VERSION
from tune_sr.store.run import Run
from tune_sr.tasks.defaults import with_defaults

FOLDER = ROOT / "tests/data/stored_runs"
SHOWERS = FOLDER / "format_1/showers.tar.gz"  # it has no expected values beside it
LEAKS = FOLDER / "format_2/leaks.tar.gz"  # two runs whose data a new run would split and read otherwise
ARCHIVES = sorted(set(FOLDER.glob("*/*.tar.gz")) - {SHOWERS, LEAKS})


def unpack(archive, folder):
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    return json.loads((folder / "space.json").read_text())


@pytest.fixture(params=ARCHIVES, ids=lambda path: f"{path.parent.name}-{path.name.partition('.')[0]}")
def space(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(request.param, tmp_path)


def assert_holds(table, expected_file, rtol, without=()):
    """A later release may add columns."""
    expected = pd.read_csv(expected_file).drop(columns=list(without))
    table.to_csv("found.csv", index=False)
    found = pd.read_csv("found.csv")
    columns = [name for name in expected if rtol == 0 or "seconds" not in name]
    pd.testing.assert_frame_equal(found[columns], expected[columns], rtol=rtol, atol=rtol / 100)


def test_each_format_version_has_its_runs():
    assert {path.parent.name for path in ARCHIVES} == {f"format_{n + 1}" for n in range(FORMAT_VERSION)}


def test_it_opens_whole_and_predicts_the_same_without_being_changed(space, run_cli):
    for source in Path().glob("*.py"):
        source.unlink()  # the run has its own copy
    before, results = snapshot("run"), tune_sr.load("run", trust_code=True)
    for name in TABLES:
        assert_holds(getattr(results, name), f"expected/{name}.csv", rtol=0)
    np.testing.assert_allclose(
        logits(results), np.load("expected/logits.npz")["stored"], rtol=1e-4, atol=1e-5
    )
    assert "Recommended" in run_cli("compare", "run")
    run_cli("export", "run", "--output", "m.onnx", "--trust-code")
    run_cli("predict", "run", "--input", "blobs.npz", "--output", "p.root", "--trust-code")
    assert snapshot("run") == before


def test_it_resumes_and_extends_as_its_own_release_would_have(space):
    recorded = tune_sr.load("run").epochs
    assert len(search_serially(space, "run").rounds) == 2
    results = search_serially(extended(space), "run")
    pd.testing.assert_frame_equal(results.epochs[recorded.columns][: len(recorded)], recorded)
    # Another processor's last digit changes a rounding, and all the quantised training after it.
    if "quantization" in space:
        assert len(results.rounds) == 3
        return
    # Adam turns the rounding noise in the gradient of a bias before a normalisation into whole steps.
    # They cancel in training, but not in validation, where processors differ by 0.3%.
    noisy = ["val_loss"] if space["model"]["name"] == OWN["name"] else []
    assert_holds(results.epochs, "expected/extended_epochs.csv", rtol=2e-3, without=noisy)
    assert_holds(results.epochs, "expected/extended_epochs.csv", rtol=2e-2)
    if space["model"]["name"] == "splits":  # a last digit can tip a draw
        return
    expected = np.load("expected/logits.npz")["extended"]
    np.testing.assert_allclose(logits(results), expected, atol=0.02 * np.abs(expected).max())


def test_a_super_resolution_run_opens_and_extends(tmp_path, run_cli):
    space = unpack(SHOWERS, tmp_path) | {"data": showers()["data"]}
    results = tune_sr.load(tmp_path / "run")
    tables = (results.rounds, results.trials, results.epochs, results.controls)
    assert [len(table) for table in tables] == [2, 3, 6, 1]
    test = Split(splits_of(space).test.events, results.split["test"])  # a new run would draw other events
    for row in results.rounds.itertuples():
        found = misplaced_energy(results.model(row.round), test)
        assert found == pytest.approx(row.test_misplaced_energy, rel=1e-4)
    run_cli("export", tmp_path / "run", "--output", tmp_path / "m.onnx")
    longer = merged(space, {"pruning": {"sparsity": [0.5, 0.75]}})
    rounds = search_serially(longer, tmp_path / "run", publish=True).rounds
    assert rounds["test_misplaced_energy"][:2].equals(results.rounds["test_misplaced_energy"])
    assert len(rounds) == 3


@pytest.mark.parametrize(("name", "file"), [("jets", "jets.parquet"), ("hits", "hits.npz")])
def test_a_run_keeps_its_split_its_inputs_and_its_window(name, file, tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    space, before = unpack(LEAKS, tmp_path)[name], tune_sr.load(name)
    split, rounds = before.split, before.rounds.filter(regex="^(val|test)_")
    event = np.arange(120) // (2 if name == "jets" else 1)
    trained = np.isin(event, event[split["train"]]).sum()
    assert f"Left out {trained} events" in run_cli("evaluate", name, "--input", file)
    for sparsity in ([0.5, 0.6], [0.5, 0.6, 0.7]):
        after = search_serially(merged(space, {"pruning": {"sparsity": sparsity}}), name)
        np.testing.assert_equal(after.split, split)
        pd.testing.assert_frame_equal(after.rounds[rounds.columns][:2], rounds)
    assert ("keeps the split of an earlier release" in Path(name, "log.txt").read_text()) == (name == "jets")


def test_a_run_from_before_any_setting_existed_resumes(tmp_path):
    """Every key that the space leaves out is taken from the stored run, as if its release had lacked it."""
    space = blobs(tmp_path, model={"name": "mlp"}, pruning={"sparsity": [0.5]})
    with pytest.raises(Interrupted):
        search_serially(space, tmp_path / "run", stop_after=3)
    header = json.loads((tmp_path / "run/run.json").read_text())
    assert set(header["space"]) == set(Settings.model_fields)
    header["space"] = {
        name: {key: header["space"][name][key] for key in space[name]} for name in space if name != "task"
    }
    header["space"]["task"] = space["task"]
    (tmp_path / "run/run.json").write_text(json.dumps(header))
    for path in (tmp_path / "run").glob("experiments/*/trials/*.json"):
        record = json.loads(path.read_text())
        record["config"] = {"model": space["model"], "training": space["training"]}
        path.write_text(json.dumps(record))
    with pytest.raises(tune_sr.InputError, match=r"training\.warmup \(was 0\.03, is 0\.5\)"):
        search_serially(merged(space, {"training": {"warmup": 0.5}}), tmp_path / "run")
    resumed, unbroken = (search_serially(space, tmp_path / name) for name in ("run", "unbroken"))
    assert resumed.epochs["val_loss"].equals(unbroken.epochs["val_loss"])


def test_an_old_run_goes_on_by_todays_rules(tmp_path, monkeypatch):
    """Format 1 gave a control one round's epochs, and recommended by the tolerance alone."""
    monkeypatch.chdir(tmp_path)
    space = unpack(FOLDER / "format_1/controls_and_replicates.tar.gz", tmp_path)
    assert Run("run").header().space.pruning.kept_gain == 0
    results = search_serially(merged(extended(space), {"controls": {"rounds": [1, 2]}}), "run")
    assert Run("run").header().space.pruning.kept_gain == 0.9
    reinit = results.controls.query("control == 'reinit' and replicate == 0")["cumulative_epochs"]
    assert reinit.tolist() == [results.rounds["cumulative_epochs"][n] for n in (0, 2)]


def test_a_changed_default_refuses_no_resume_and_leaves_the_run_as_it_was(tmp_path, monkeypatch):
    space = blobs(tmp_path, model={"name": "mlp"}, pruning={"sparsity": [0.5]})
    with pytest.raises(Interrupted):
        search_serially(space, tmp_path / "run", stop_after=3)
    unbroken = search_serially(space, tmp_path / "unbroken")

    def with_other_defaults(settings, *arguments):
        model, training = {"dropout": 0.3} | settings.model, {"warmup": 0.4} | settings.training
        data = settings.data.model_copy(update={"split": SplitFractions(test=0.3)})
        changed = settings.model_copy(update={"model": model, "training": training, "data": data})
        return with_defaults(changed, *arguments) if "warmup" not in settings.training else settings

    monkeypatch.setattr("tune_sr.study.space.with_defaults", with_other_defaults)
    resumed = search_serially(space, tmp_path / "run")
    assert resumed.epochs["val_loss"].equals(unbroken.epochs["val_loss"])
    assert search_serially(space, tmp_path / "new").rounds["training.warmup"][0] == 0.4


def test_a_key_that_the_user_takes_out_is_a_change(tmp_path):
    search_serially(blobs(tmp_path, training={"warmup": 0.2}), tmp_path / "run")
    with pytest.raises(tune_sr.InputError, match=r"training\.warmup \(was 0\.2, is 0\.03\)"):
        search_serially(blobs(tmp_path), tmp_path / "run")


@pytest.mark.parametrize(("section", "key"), [("pruning", "recurrent"), ("controls", "epochs")])
def test_a_removed_key_is_refused_with_what_holds_now(section, key, tmp_path):
    with pytest.raises(tune_sr.InputError, match=rf"{section}\.{key}: this key no longer exists"):
        search_serially(blobs(tmp_path, **{section: {key: False}}), tmp_path / "run")
