"""`data.samples`, in which each tree or set of files is a class; empty files, precision and units."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
import uproot
from helpers import merged, problem_of, search_serially, write_space

import tune_sr
from tune_sr import InputError


def write_trees(path, seed=0, **counts):
    """Returns each tree's columns. The signal's first input is larger."""
    generator, frames = np.random.default_rng(seed), {}
    with uproot.recreate(path) as file:
        for name, count in counts.items():
            values = generator.normal(size=(count, 3)) + np.array([name == "sig", 0, 0])
            frames[name] = pd.DataFrame(values, columns=["m_a", "m_b", "pt"]).assign(xs=2.0 + seed)
            file.mktree(name, dict(frames[name].dtypes)).extend(dict(frames[name].items()))
    return frames


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    frames = write_trees(folder / "both.root", sig=200, bkg=300)
    frames["more"] = write_trees(folder / "qcd.root", 1, bkg=100)["bkg"]
    samples = {
        "signal": {"files": str(folder / "both.root"), "tree": "sig", "cut": "pt > 0", "weight": 0.5},
        "background": {"files": [str(folder / "both.root"), str(folder / "qcd.root")], "tree": "bkg"},
    }
    space = {
        "task": "classification",
        "data": {"samples": samples, "inputs": {"branch": "m_*"}, "cut": "m_b > -1", "weight": "xs / 4"},
        "training": {"epochs": 2, "lr": 0.01},
        "search": {"metric": "accuracy"},
    }
    return space, folder, search_serially(space, folder / "run"), frames


def accuracy(model, signal, background):
    signal, background = signal.query("pt > 0 and m_b > -1"), background.query("m_b > -1")
    inputs = torch.tensor(pd.concat([signal, background])[["m_a", "m_b"]].to_numpy()).float()
    is_right = model(inputs).argmax(1).numpy() == (np.arange(len(inputs)) < len(signal))
    return np.average(is_right, weights=np.r_[np.full(len(signal), 0.5), background["xs"] / 4])


def test_each_sample_is_a_class_with_its_own_cut_and_weight(run, run_cli):
    space, folder, results, frames = run
    entries, test = pd.concat(frames.values(), ignore_index=True), results.split["test"]
    passes = (entries["m_b"] > -1) & ((entries["pt"] > 0) | (entries.index >= 200))
    assert sorted(np.concatenate(list(results.split.values()))) == entries.index[passes].tolist()
    wanted = accuracy(results.model(), entries.iloc[test[test < 200]], entries.iloc[test[test >= 200]])
    assert results.rounds["test_accuracy"][0] == pytest.approx(wanted)
    printed = run_cli("check", write_space(folder / "space.json", space))
    assert f"signal: 200 events of the tree sig before the cut, {passes[:200].sum()} after" in printed
    assert "['background', 'signal']" in run_cli("export", folder / "run", "--output", folder / "m.onnx")


def test_evaluate_finds_the_classes_by_their_trees_or_is_told_them(run, run_cli, tmp_path):
    _, folder, results, _ = run
    new = write_trees(tmp_path / "new.root", 2, sig=80, bkg=90)
    other = write_trees(tmp_path / "other.root", 3, events=70)["events"]

    def found(*arguments):
        return pd.read_csv(io.StringIO(run_cli("evaluate", folder / "run", *arguments, "--csv")))["accuracy"][
            0
        ]

    assert found("--input", tmp_path / "new.root") == pytest.approx(accuracy(results.model(), *new.values()))
    named = ("--sample", f"signal={tmp_path / 'new.root'}", f"background={tmp_path / 'other.root'}")
    assert found(*named) == pytest.approx(accuracy(results.model(), new["sig"], other))
    own = ("--input", folder / "both.root", folder / "qcd.root")
    assert found(*own) == pytest.approx(results.rounds["test_accuracy"][0])
    assert "--sample" in run_cli("evaluate", folder / "run", "--input", tmp_path / "other.root", status=2)


def test_files_of_one_tree_name_are_told_apart_by_the_user(tmp_path, run_cli):
    files = {name: tmp_path / f"{name}.root" for name in ("higgs", "qcd", "new")}
    for seed, path in enumerate(files.values()):
        write_trees(path, seed, events=100)
    data = {"samples": {name: str(files[name]) for name in ("higgs", "qcd")}, "inputs": {"branch": "m_*"}}
    space = {"task": "classification", "data": data, "training": {"epochs": 1, "lr": 0.01}}
    search_serially(space, tmp_path / "run")
    assert "Scored on 30 events" in run_cli(
        "evaluate", tmp_path / "run", "--input", files["higgs"], files["qcd"]
    )
    assert "--sample" in run_cli("evaluate", tmp_path / "run", "--input", files["new"], status=2)
    swapped = {"higgs": str(files["qcd"]), "qcd": str(files["higgs"])}
    with pytest.raises(InputError, match="other data"):
        search_serially(merged(space, {"data": {"samples": swapped}}), tmp_path / "run")


def test_samples_that_contradict_each_other_or_the_task_are_refused(run):
    space, folder = run[:2]
    one = {"files": str(folder / "both.root"), "tree": "bkg"}
    for changes, words in (
        ({"data": {"samples": {"a": one, "b": one | {"cut": "pt > 1"}}}}, "an event has one class"),
        ({"data": {"samples": {"a": one}}}, "two or more"),
        ({"data": {"samples": {"a": one, "b": one["files"]}}}, r"data\.samples\.b\.tree"),
        ({"data": {"targets": one["files"]}}, "Remove 'targets'"),
        ({"task": "regression", "search": {"metric": "mae"}}, "task: classification"),
    ):
        with pytest.raises(InputError, match=words):
            problem_of(merged(space, changes))
    by_cuts = {"low": one | {"cut": "pt < 0"}, "high": one | {"cut": "pt >= 0"}}
    assert problem_of(merged(space, {"data": {"samples": by_cuts}})).summary.class_names == ["high", "low"]


@pytest.mark.parametrize("tree", [None, "sig"])
def test_a_file_whose_tree_is_empty_is_passed_over_beside_any_other_tree(tmp_path, tree):
    write_trees(tmp_path / "2.root", sig=40)
    for name, branches in (("1", {"sig": 0, "Bookkeeping": 1}), ("3", {"sig": 5, "unused": 0})):
        with uproot.recreate(tmp_path / f"{name}.root") as file:
            for title, count in branches.items():
                made = file.mktree(title, {"run": np.int64})
                if count:
                    made.extend({"run": np.zeros(count, np.int64)})

    def events(pattern):
        source = {"files": str(tmp_path / pattern), "tree": tree}
        data = {"inputs": source | {"branch": "m_*"}, "targets": source | {"branch": "pt"}}
        return len(tune_sr.dataset({"task": "regression", "data": data}))

    assert events("[12].root") == 40
    with pytest.raises(InputError, match=r"3\.root"):
        events("*.root")


def test_numbers_that_float32_cannot_tell_apart_are_refused_and_no_others():
    noise = np.random.default_rng(0).normal(size=500)

    def read(inputs, targets=noise**2):
        return tune_sr.dataset({"task": "regression", "data": {"inputs": inputs, "targets": targets}})

    for harmless in (1.7e9 + 1e7 * noise, 105.658 + 1e-13 * noise, np.round(noise) * 0.1 + 1e-17 * noise):
        assert len(read(np.c_[noise, harmless])) == 500
    marked = np.where(noise > 0.5, -99999, 1.7e9 + 3 * noise)
    with pytest.raises(InputError, match="smaller unit"):
        read(1e-38 * noise[:, None])
    for spoilt in (1.7e9 + 3 * noise, 2**40 + (1000 * noise).astype(int), marked):
        with pytest.raises(InputError, match="float32"):
            read(np.c_[noise, spoilt])
    with pytest.raises(InputError, match="float32"):
        read(noise[:, None], 1e7 + 300 * noise)


def test_a_unit_that_is_stated_reaches_the_report_even_if_it_is_the_default_of_images():
    data = {"inputs": np.random.default_rng(0).normal(size=(50, 2)), "targets": np.arange(50.0)}
    for stated, unit in (({}, "the target's unit"), ({"unit": "MeV"}, "MeV")):
        problem = problem_of({"task": "regression", "data": data | stated})
        assert problem.task.unit("mae", problem.settings) == unit
