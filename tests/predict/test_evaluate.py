"""After the search: `evaluate`, further controls and replicates, and the split."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FORMS, blobs, merged, search_serially, showers

import tune_sr
from tune_sr import InputError


def evaluated(run_cli, *arguments):
    return pd.read_csv(io.StringIO(run_cli("evaluate", *arguments, "--csv")))


def test_on_the_test_events_it_repeats_the_table_of_rounds(shower_run, run_cli, tmp_path):
    space, out, results = shower_run
    coarse, fine = tune_sr.dataset(space)[:]
    test, names = results.split["test"], results._stored.summary.inputs.names
    np.savez(tmp_path / "lr.npz", **{name: images[test] for name, images in zip(names, coarse, strict=True)})
    np.savez(tmp_path / "hr.npz", cell_Energy=fine[test])
    table = evaluated(run_cli, out, "--input", tmp_path / "lr.npz", "--target", tmp_path / "hr.npz")
    assert table["round"].tolist() == [0, 1, 2]
    for metric in ("misplaced_energy", "misplaced_energy_L3", "width_error", "spectrum_separation"):
        for end in ("", "_low", "_high", "_diff", "_diff_low"):
            np.testing.assert_allclose(table[metric + end], results.rounds[f"test_{metric}{end}"], atol=1e-6)
    np.testing.assert_allclose(
        table["baseline_misplaced_energy"], results.rounds["baseline_test_misplaced_energy"]
    )
    row = results.rounds.iloc[2]
    assert row["copied_layers"] == "L2" and row["test_misplaced_energy_L2"] == 0
    assert row["test_width_error_low"] < row["test_width_error"] < row["test_width_error_high"]
    assert row["test_misplaced_energy_resolved"] > 1.3 * row["test_misplaced_energy"]


def test_both_sides_may_share_a_file_and_the_runs_own_events_are_left_out(shower_run, run_cli):
    out = shower_run[1]
    apart = ("--input", FORMS / "clean_lr.root", "--target", FORMS / "clean_hr.root", "--round", 2)
    together = evaluated(run_cli, out, "--input", FORMS / "one_file.root", "--round", 2)
    pd.testing.assert_frame_equal(evaluated(run_cli, out, *apart), together)
    assert len(together) == 1 and "Left out 28 events" in run_cli("evaluate", out, *apart)
    assert "no branch" in run_cli("evaluate", out, *apart, "--bin", "enrgy", status=2)
    assert "40" in run_cli("evaluate", out, "--input", FORMS / "bad_short_lr.root", *apart[2:], status=2)


def test_a_run_that_made_its_own_inputs_takes_fine_images(run_cli, tmp_path):
    space = showers(data={"inputs": {"coarsen": [2, 2]}}, search={"trials": 1})
    results = search_serially(space, tmp_path / "run")
    table = evaluated(run_cli, tmp_path / "run", "--input", FORMS / "clean_hr.root")
    assert table["misplaced_energy"][0] == pytest.approx(results.rounds["val_misplaced_energy"][0], rel=0.2)


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    """Text labels, a cut and weights."""
    folder, generator = tmp_path_factory.mktemp("table"), np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(900, 3)), columns=["a", "b", "pt"]).assign(
        w=generator.uniform(0.5, 2, 900)
    )
    frame["kind"] = np.where(frame["a"] + generator.normal(size=900) * (frame["pt"] > 0) > 0, "sig", "bkg")
    frame[:600].to_csv(folder / "old.csv", index=False)
    sides = {
        "inputs": {"files": str(folder / "old.csv"), "branch": ["a", "b"]},
        "targets": {"files": str(folder / "old.csv"), "branch": "kind"},
    }
    space = {
        "task": "classification",
        "data": sides | {"cut": "b > -1", "weight": "w"},
        "training": {"epochs": 3, "lr": 0.01},
        "search": {"metric": "rejection", "rejection": {"efficiency": 0.8, "signal": "sig"}},
    }
    return space, folder / "run", search_serially(space, folder / "run"), frame


def test_bins_follow_the_runs_cut_and_weights_whatever_the_columns_order(table_run, run_cli, tmp_path):
    _, out, results, frame = table_run
    frame[600:].iloc[:, ::-1].to_csv(tmp_path / "new.csv", index=False)
    table = evaluated(run_cli, out, "--input", tmp_path / "new.csv", "--bin", "pt", "--edges", -9, 0, 9)
    kept = frame[600:].query("b > -1")
    is_right = (
        results.model()(torch.tensor(kept[["a", "b"]].to_numpy()).float()).argmax(1).numpy() == 1
    ) == (kept["kind"] == "sig")
    expected = [
        np.average(is_right[half], weights=kept["w"][half]) for half in (kept["pt"] < 0, kept["pt"] >= 0)
    ]
    assert table["accuracy"].tolist() == pytest.approx(expected) and table["events"].sum() == len(kept)
    assert table["rejection_low"][0] > table["rejection_high"][1] > 1

    frame[600:].replace({"bkg": "other"}).to_csv(tmp_path / "odd.csv", index=False)
    assert "other, which the run does not know" in run_cli(
        "evaluate", out, "--input", tmp_path / "odd.csv", status=2
    )


def test_a_run_from_arrays_takes_npy_files_and_says_which_class_they_lack(tmp_path, run_cli):
    inputs, labels = np.random.default_rng(0).normal(size=(60, 2)), np.arange(60) % 3
    search_serially(
        {
            "task": "classification",
            "data": {"inputs": inputs, "targets": labels},
            "training": {"epochs": 1, "lr": 0.1},
        },
        tmp_path / "run",
    )
    np.save(tmp_path / "x.npy", inputs[labels > 0] + 0.01)
    np.save(tmp_path / "y.npy", labels[labels > 0])
    printed = run_cli(
        "evaluate", tmp_path / "run", "--input", tmp_path / "x.npy", "--target", tmp_path / "y.npy"
    )
    assert "Scored on 40 events" in printed and "no event of the class 0" in printed


def test_a_sample_of_many_events_gives_the_interval_of_them_all(table_run):
    scorer, is_right = table_run[2]._stored.scorer, np.random.default_rng(0).random(8000) < 0.8
    events = {"loss": np.zeros(8000), "is_right": is_right}
    values = scorer.bootstrap(events, ["accuracy"], most=1000)["accuracy"]
    assert values.mean() == pytest.approx(is_right.mean(), abs=5e-4)
    assert values.std() == pytest.approx(np.sqrt(0.16 / 8000), rel=0.1)


def test_the_split_counts_the_entries_that_the_cut_removed(table_run):
    split, frame = table_run[2].split, table_run[3][:600]
    assert sorted(np.concatenate(list(split.values()))) == frame.query("b > -1").index.tolist()


def test_an_unknown_signal_class_is_refused(table_run, tmp_path):
    with pytest.raises(InputError, match=r"no class 'signal'.*Did you mean 'sig'"):
        search_serially(
            merged(table_run[0], {"search": {"rejection": {"signal": "signal"}}}), tmp_path / "run"
        )


def test_every_control_has_trained_as_long_as_its_round_and_its_model_is_public(blob_run):
    results = blob_run[2]
    assert results.rounds["cumulative_epochs"].tolist() == [2, 4, 6] and set(
        results.controls["cumulative_epochs"]
    ) == {6}
    own = results.controls.query("replicate == 0").set_index("control")
    assert own.loc[["narrow", "reinit", "one_shot"], "training.epochs"].tolist() == [6, 6, 4]
    assert (
        sum(one.numel() for one in results.model(2, control="narrow").parameters())
        == own.loc["narrow", "parameters"]
    )
    with pytest.raises(InputError, match="round 1 has no control 'narrow'"):
        results.model(1, control="narrow")


def test_controls_and_replicates_can_be_added_to_a_finished_run_but_not_taken_away(tmp_path, run_cli):
    space = blobs(
        tmp_path, model={"widths": [8]}, pruning={"sparsity": [0.2, 0.4]}, search={"metric": "loss"}
    )
    whole = space | {"controls": ["reinit", "narrow"], "replicates": 2}
    search_serially(space, tmp_path / "run")
    assert "† Better than the dense round, but trained for longer" in run_cli("compare", tmp_path / "run")
    search_serially(space | {"controls": {"kinds": ["narrow"], "rounds": [2]}}, tmp_path / "run")
    added, at_once = (search_serially(whole, tmp_path / name) for name in ("run", "at once"))
    pd.testing.assert_frame_equal(added.controls, at_once.controls)
    assert len(added.controls) == 8
    for less in (
        {"replicates": 1},
        {"controls": ["narrow"]},
        {"controls": {"kinds": ["reinit", "narrow"], "rounds": [1]}},
    ):
        with pytest.raises(InputError, match="differs from this one"):
            search_serially(whole | less, tmp_path / "run")
