"""`init` on files as physicists have them: it writes a space that `check` accepts, or asks for one flag."""

from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pytest
import uproot
import yaml
from helpers import FORMS

import tune_sr
from tune_sr.data.inference.names import reasons_to_leave_out, side_of
from tune_sr.data.readers.base import Column


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def init(run_cli):
    """Run `init` and `check`, and return the space's `data` section with its `task`."""

    def run(*arguments):
        run_cli("init", *arguments)
        assert "ready" in run_cli("check", "space.yaml")
        space = yaml.safe_load(Path("space.yaml").read_text())
        return space["data"] | {"task": space["task"]}

    return run


def ntuple(events=400, seed=0):
    """Two measurements and a label, sorted by class."""
    generator = np.random.default_rng(seed)
    label = 2 * np.arange(events) // events
    return {"mass": generator.normal(90 + 5 * label, 4), "width": generator.random(events), "label": label}


def measurements(seed):
    return {name: values for name, values in ntuple(seed=seed).items() if name != "label"}


def lists(counts, seed=0, mean=0.0, spread=1.0):
    return ak.unflatten(np.random.default_rng(seed).normal(mean, spread, np.sum(counts)), counts)


def write(path, **trees):
    with uproot.recreate(path) as file:
        for name, branches in trees.items():
            file.mkrntuple(name, branches)
    return path


NO_INPUTS = """
run luminosityBlock EvtNum eventNumber EventInfoAuxDyn.mcEventNumber Event.Number channelNumber index_ref
Muon_jetIdx trackID ECalHits.cellID EventHeader.timeStamp genWeight mcWeight scaleFactor_PILEUP XSection
SumWeights KaggleWeight LHEPdfWeight MCphoton_pt MChadronicBottom_px MCParticles.PDG mcpt GenJet_pt nGenJet
genpt ptGen Egen jet_trueflav lep_truthMatched B_TRUEP_X B_BKGCAT Jet_hadronFlavour Jet.Flavor LHE_HT
HTXS_stage_0 Pileup_nTrueInt Generator_x1 TruthBottomAuxDyn.px incident_energy jet_label _collection0.Jet_pt
@instance_version GPIntValues _intMap Jet#0.index Jet.fUniqueID Jet.particles_begin _Jet_clusters.index
"""
INPUTS = """
Jet_pt Muon_Px MET_px nJet Jet_size Jet_btagDeepFlavB DER_mass_MMC PRI_tau_pt m_wwbb mct mcorr MCT2 EMC_energy
generalTracks_pt PrimaryVertices_z energy_weighted_eta similarity width L1_energy Eabs mu_PIDK lep_charge
"""


def test_names_tell_measurements_from_all_else():
    columns = dict.fromkeys((NO_INPUTS + INPUTS).split(), Column((), "float"))
    flags = dict.fromkeys(["HLT_IsoMu24", "Flag_goodVertices", "Muon_tightId"], Column((), "flag"))
    left_out = reasons_to_leave_out(columns | flags)
    assert set(left_out) == {*NO_INPUTS.split(), "HLT_IsoMu24", "Flag_goodVertices"}
    assert not reasons_to_leave_out(dict.fromkeys(["_lPt", "_lEta"], Column((), "float")))


def test_names_tell_signal_from_background():
    assert {side_of(name) for name in ("TreeS", "sig_tree", "Signal", "sigTree", "tsig")} == {"signal"}
    assert {side_of(name) for name in ("TreeB", "TreeB1", "bkg_tree", "background2.root")} == {"background"}
    assert {side_of(name) for name in ("events", "design", "trees", "sig_and_bkg.root")} == {None}


def test_values_rule_out_branches_whatever_their_names(init):
    table, generator = ntuple(4000), np.random.default_rng(1)
    counts = generator.integers(3, size=4000)
    late_nan = ak.concatenate([lists(counts)[:-1], [[np.nan]]])
    useless = {
        "unfilled": np.full(4000, np.nan),
        "constant": np.ones(4000),
        "empty": lists(counts * 0),
        "nested": ak.unflatten(lists(generator.integers(3, size=counts.sum())), counts),
        "late_nan": late_nan,
        "often_nan": np.where(counts, table["width"], np.nan),
        "clock": 1.7e9 + generator.random(4000),
        "huge": np.where(counts, table["width"], np.finfo(float).max),
        "counter": np.arange(4000) % 2000,
        "shuffled": generator.permutation(4000),
        "lumi_norm": np.array([0.03, 7.5])[table["label"]],
        "origin": 3 * table["label"] + counts,
    }
    data = init(write("t.root", events=table | useless | {"jet_pt": lists(counts)}))
    assert data["inputs"]["branch"] == ["jet_pt", "mass", "width"] and "cut" not in data
    assert all(name in Path("space.yaml").read_text() for name in useless)


def test_a_few_missing_values_anywhere_are_cut(init):
    frame = pd.DataFrame(ntuple(4000)).rename(columns={"width": "width (mm)"}).assign(weight=1.5)
    frame["label"] = frame["label"].map({0: "pion", 1: "photon"})
    for row, column in ((3333, "mass"), (3999, "width (mm)"), (1234, "label"), (2345, "weight")):
        frame.loc[row, column] = None
    frame.to_parquet("t.parquet")
    data = init("t.parquet")
    assert data["inputs"]["branch"] == ["mass", "width (mm)"] and data["weight"] == "weight"
    assert len(tune_sr.dataset("space.yaml")) == 3996


def test_a_cut_never_thins_out_a_rare_class(init):
    table = ntuple(4000) | {"label": (np.arange(4000) < 30).astype(int)}
    data = init(
        write("t.root", events=table | {"tag": np.where(np.arange(4000) < 20, np.nan, table["width"])})
    )
    assert data["inputs"]["branch"] == ["mass", "width"] and "cut" not in data


def test_a_regression_loses_its_markers_and_the_copies_of_its_target(init):
    table = measurements(0)
    table |= {"energy": np.where(np.arange(400) % 10, np.exp(table["width"] * 3), -999)}
    data = init(write("t.root", events=table | {"in_mev": 1000 * table["energy"]}), "--target", "energy")
    assert (data["task"], data["inputs"]["branch"]) == ("regression", ["mass", "width"])
    assert len(tune_sr.dataset("space.yaml")) == 360


def test_lists_keep_the_items_of_every_class(init):
    label = (np.arange(4000) >= 3980).astype(int)
    counts = np.where(label, 300, np.arange(4000) % 5)
    outlier = np.where(np.arange(4000) == 7, 900, np.arange(4000) % 11)
    branches = {
        "track_pt": lists(counts),
        "track_eta": lists(counts, 1),
        "jets": lists(outlier),
        "label": label,
    }
    assert init(write("t.root", events=branches))["inputs"]["length"] == {"track_*": 300, "jets": 20}


def test_weights_that_cancel_are_not_chosen(init):
    signs = np.where(np.arange(400) < 201, 1.0, -1.0)
    assert "weight" not in init(write("even.root", Events=ntuple() | {"genWeight": signs}))
    signs = np.where(np.arange(400) % 5, 1.0, -1.0)
    assert init(write("nlo.root", Events=ntuple() | {"genWeight": signs}))["weight"] == "genWeight"


def test_delphes_weights_are_lists_of_one(init):
    weights = ak.unflatten(np.append(np.linspace(-0.5, 2, 399), np.nan), 1)
    data = init(
        write("t.root", Delphes=ntuple() | {"Event": ak.zip({"Weight": weights, "ProcessID": weights * 0})})
    )
    assert data["weight"] == "Event.Weight" and data["inputs"]["branch"] == ["mass", "width"]
    assert len(tune_sr.dataset("space.yaml")) == 399


def test_files_with_other_triggers_share_the_rest(init):
    for part in (1, 2):
        triggers = {f"path_{part}_{n}": np.arange(400) % (n + 2) == 0 for n in range(9)}
        write(f"part_{part}.root", Events=ntuple(seed=part) | triggers, Runs={"count": np.ones(1)})
    write("part_3.root", Events={"mass": np.ones(0)}, Runs={"count": np.ones(1)})
    assert init("part_*.root")["inputs"] == {
        "files": ["part_1.root", "part_2.root"],
        "tree": "Events",
        "branch": ["mass", "width"],
    }


def test_hundreds_of_branches_of_any_name_are_written_readably(init):
    generator = np.random.default_rng(0)
    columns = {f'a, "b": #{n}': generator.random(50) for n in range(300)}
    pd.DataFrame(columns | {"label": np.arange(50) % 2}).to_parquet("t.parquet")
    assert init("t.parquet")["inputs"]["branch"] == list(columns)
    assert max(map(len, Path("space.yaml").read_text().splitlines())) <= 110


def test_it_asks_for_a_tree_and_then_offers_targets_that_work(init, run_cli):
    further = {"y": np.linspace(-2, 2, 400), "fixed": np.ones(400), "jet_pt": lists(np.arange(400) % 3)}
    write("t.root", nominal=measurements(0) | further, shifted=measurements(1) | further)
    assert "--tree, with one of: nominal, shifted" in run_cli("init", "t.root", status=2)
    assert "Did you mean 'nominal'" in run_cli("init", "t.root", "--tree", "nomina", status=2)
    assert "one of: mass, width, y." in run_cli("init", "t.root", "--tree", "shifted", status=2)
    for target in ("jet_pt", "fixed"):
        printed = run_cli("init", "t.root", "--tree", "shifted", "--target", target, status=2)
        assert f"{target} cannot be predicted" in printed
    assert init("t.root", "--tree", "shifted", "--target", "mass")["targets"]["tree"] == "shifted"


def test_a_signal_tree_and_a_background_tree_become_samples(init):
    higgs = {"higgs_pt": np.random.default_rng(0).uniform(1, 9, 400)}
    background = measurements(1) | {"weight": np.linspace(1, 2, 400), "higgs_pt": np.zeros(400)}
    data = init(write("t.root", TreeS=measurements(0) | higgs, TreeB=background))
    assert data["samples"] == {
        "signal": {"files": "t.root", "tree": "TreeS"},
        "background": {"files": "t.root", "tree": "TreeB", "weight": "weight"},
    }
    assert data["inputs"] == {"branch": ["mass", "width"]} and "targets" not in data


def test_files_become_samples_by_their_names_or_on_request(init, run_cli):
    for seed, name in enumerate(["signal", "bkg_1", "bkg_2", "top"]):
        write(f"{name}.root", events=measurements(seed))
    assert init("signal.root", "bkg_*.root")["samples"]["background"]["files"] == ["bkg_1.root", "bkg_2.root"]
    assert "--sample NAME=FILE" in run_cli("init", "signal.root", "top.root", status=2)
    samples = init("--sample", "t=top.root", "qcd=bkg_1.root", "bkg_2.root", "H=sig*.root")["samples"]
    assert list(samples) == ["t", "qcd", "H"] and len(tune_sr.dataset("space.yaml")) == 1600
    for arguments, words in {
        ("top.root",): "write NAME=FILE",
        ("t=top.root",): "the only class",
        ("a=top.root", "b=top.root"): "the same events",
        ("a=top.root", "b=signal.root", "--target", "mass"): "leave out --target",
    }.items():
        assert words in run_cli("init", "--sample", *arguments, status=2)


def test_trees_of_images_become_samples(init):
    generator = np.random.default_rng(0)
    with h5py.File("t.h5", "w") as file:
        for name in ("electron", "pion"):
            file[f"{name}/image"] = generator.random((50, 8, 8))
    data = init("--sample", "electron=t.h5", "pion=t.h5")
    assert data["inputs"] == {"branch": "image"} and data["samples"]["pion"]["tree"] == "pion"


def test_the_target_chooses_among_images(init):
    data = init(FORMS / "clean_hr.root", FORMS / "clean_lr.root", "--target", "cellCh_Energy")
    assert data["targets"]["branch"] == data["inputs"]["branch"] == "cellCh_Energy"
    assert data["inputs"]["files"].endswith("clean_lr.root")
    assert init(FORMS / "clean_hr.root", "--target", "cellNu_Energy")["targets"]["branch"] == "cellNu_Energy"


def test_several_images_are_the_inputs_of_a_number(init, run_cli):
    generator = np.random.default_rng(0)
    with h5py.File("t.h5", "w") as file:
        for layer, shape in enumerate([(3, 96), (12, 12), (12, 6)]):
            file[f"layer_{layer}"] = generator.random((60, *shape)) * (generator.random((60, *shape)) < 0.3)
        file["energy"], file["edges"] = generator.uniform(1, 100, (60, 1)), np.arange(13)
    assert "--target BRANCH, with one of: energy." in run_cli("init", "t.h5", status=2)
    assert init("t.h5", "--target", "energy")["inputs"]["branch"] == ["layer_0", "layer_1", "layer_2"]


def test_a_small_matrix_in_an_ntuple_is_no_image(init):
    np.savez("t.npz", **ntuple(), errors=np.random.default_rng(0).random((400, 3, 3)))
    assert init("t.npz")["inputs"]["branch"] == ["mass", "width", "errors"]


def test_a_broken_array_is_left_out_and_not_taken_for_the_image(init):
    pulse = np.random.default_rng(0).random((400, 32))
    pulse[390, 3] = np.nan
    np.savez("t.npz", **ntuple(), pulse=pulse)
    assert init("t.npz")["inputs"]["branch"] == ["mass", "width"]


def test_unnamed_arrays_go_by_their_files(init):
    np.save("X.npy", np.random.default_rng(0).random((60, 5)))
    np.save("y.npy", np.eye(3)[np.arange(60) % 3])
    data = init("X.npy", "y.npy")
    assert (data["task"], data["inputs"]["files"], data["targets"]["files"]) == (
        "classification",
        "X.npy",
        "y.npy",
    )


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_points_are_no_image(init, run_cli, axes):
    generator = np.random.default_rng(0)
    points = np.dstack([generator.normal(0, 30, (60, 40, 3)), generator.exponential(1, (60, 40))])
    points[np.arange(40) > generator.integers(10, 40, (60, 1))] = 0
    np.savez("t.npz", showers=points.transpose(axes), energy=generator.uniform(1, 9, 60))
    assert "showers: these are lists of points" in run_cli("init", "t.npz", status=2)
    assert init("t.npz", "--target", "energy")["task"] == "regression"


def test_lists_of_hits_are_binned_whole(init):
    counts = np.arange(60) % 9 + 20
    hits = {f"hit_{axis}": lists(counts, seed, 100 * seed, 30) for seed, axis in enumerate("xyz")}
    energies = abs(lists(counts, 4))
    init(write("t.root", events=hits | {"hit_E": energies, "label": np.arange(60) % 2}))
    np.testing.assert_allclose(tune_sr.dataset("space.yaml")[:][0].sum((1, 2, 3)), ak.sum(energies, 1), 1e-5)


def test_a_row_for_each_hit_is_no_event(init, run_cli):
    generator, event = np.random.default_rng(0), np.arange(600) // 12
    hits = {name: generator.random(600) for name in ("x", "y", "z", "Edep")}
    write("t.root", hits=hits | {"eventID": event, "label": event % 2, "noise": np.arange(600) % 3 // 2})
    assert "a row for each hit" in run_cli("init", "t.root", status=2)
    assert init("t.root", "--target", "noise")["inputs"]["branch"] == ["Edep", "x", "y", "z"]


@pytest.mark.parametrize(("x", "z", "coordinates"), [(1500, 0, "r"), (0, 1500, "ECal.position.z")])
def test_edm4hep_hits_are_read_in_gev(init, x, z, coordinates):
    """The first events miss the calorimeter, and one collection has a broken position in its last event."""
    counts = np.where(np.arange(700) < 520, 0, 20)

    def collection(energy, y):
        position = ak.zip({"x": lists(counts, 1, x, 20), "y": y, "z": lists(counts, 2, z, 20)})
        return ak.zip({"energy": abs(lists(counts, 3, energy, energy)), "position": position})

    y = lists(counts, 4, 0, 20)
    fields = {
        "ECal": collection(0.01, y),
        "Broken": collection(1, ak.concatenate([y[:-1], y[-1:] * np.nan])),
        "GPIntValues": ak.Array([[[1, 2, 3, 4]] * 5] * 700),
    }
    data = init(write("t.root", events=fields, podio_metadata={"@instance_version": np.ones(1)}))
    hits = data["targets"]["hits"]
    assert (hits["value"], hits["coordinates"][0], data["unit"]) == ("ECal.energy", coordinates, "GeV")


def test_only_force_replaces_an_edited_space(run_cli):
    run_cli("init")
    Path("space.yaml").write_text("mine")
    assert "--force" in run_cli("init", status=2)
    run_cli("init", "--force")
    assert "task:" in Path("space.yaml").read_text()
