"""No validation or test event is trained on: not as a copy, and not by another of its jets."""

import io
import shutil

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import torch
import uproot
from helpers import merged, problem_of, search_serially, splits_of
from hypothesis import given
from hypothesis import strategies as st

import tune_sr
from tune_sr import InputError
from tune_sr.data.splitting.groups import _roots
from tune_sr.support.seeds import derive


def table(count=400, seed=0, **columns):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(size=(count, 3)).astype("f4"), columns=["a", "b", "c"])
    return frame.assign(label=generator.integers(2, size=count), **columns)


def saved(path, frame):
    if path.suffix == ".root":
        with uproot.recreate(path) as file:
            file.mktree("t", dict(frame.dtypes)).extend({name: frame[name].to_numpy() for name in frame})
    else:
        frame.to_parquet(path, index=False)
    return str(path)


def sides(files, branch=("a", "b", "c")):
    return {
        "inputs": {"files": files, "branch": list(branch)},
        "targets": {"files": files, "branch": "label"},
    }


def space_of(data):
    return {"task": "classification", "data": data, "training": {"epochs": 1, "lr": 0.01}}


def test_a_file_that_was_shuffled_with_the_same_seed_gets_splits_with_even_classes(tmp_path):
    frame = table(4000).assign(label=np.argsort(np.random.default_rng(0).permutation(4000)) // 2000)
    splits = splits_of(space_of(sides(saved(tmp_path / "shuffled.root", frame))))
    for split in (*splits, splits.train.sample(500)):
        assert split.all_labels().mean() == pytest.approx(0.5, abs=0.08)


def assert_together(splits, identity):
    parts = [set(np.asarray(identity)[split.indices].tolist()) for split in splits]
    assert sum(map(len, parts)) == len(set().union(*parts))
    assert [len(split) / len(identity) for split in splits] == pytest.approx([0.7, 0.15, 0.15], abs=0.03)


def assert_plain(splits, count):
    """The split is the one that entries get if each stands alone."""
    order = np.random.default_rng(derive(0, "split")).permutation(count)
    np.testing.assert_array_equal(splits.test.indices, np.sort(order[: round(0.15 * count)]))


@pytest.mark.parametrize(
    ("name", "first"),
    [("event", 0), ("EventInfo.eventNumber", np.uint64(2**63)), ("evt_id", 7.0), ("iEvent", -50)],
)
def test_entries_with_one_event_number_lie_in_one_split_wherever_they_stand(tmp_path, name, first):
    events = np.random.default_rng(0).integers(200, size=600)
    frame = table(600, **{name: first + events.astype(type(first))})
    files = [saved(tmp_path / f"{n}.root", frame[n::2]) for n in range(2)]
    assert_together(splits_of(space_of(sides(files))), np.r_[events[::2], events[1::2]])


def test_a_column_that_is_no_identifier_is_passed_over_for_one_that_is(tmp_path):
    for number, values in enumerate((0, np.arange(400) % 2, np.linspace(0.1, 0.9, 400), np.nan)):
        assert_plain(splits_of(space_of(sides(saved(tmp_path / f"{number}.root", table(event=values))))), 400)
    pairs = np.arange(400) // 2
    frame = table(event=0, eventNumber=np.where(pairs < 100, -1, pairs))
    splits = splits_of(space_of(sides(saved(tmp_path / "both.root", frame))))
    assert_together(splits, np.where(pairs < 100, -np.arange(400), pairs))


def test_many_small_files_that_each_count_from_zero_are_not_a_few_events(tmp_path):
    files = [saved(tmp_path / f"{n}.parquet", table(12, n, event=np.arange(12) // 2)) for n in range(30)]
    splits = splits_of(space_of(sides(files)))
    assert_together(splits, np.arange(360) // 2)
    assert len(set(splits.test.indices % 12 // 2)) > 3


def test_the_group_may_be_an_expression_a_text_or_switched_off(tmp_path):
    place = np.arange(400)
    frame = table(run=place // 40, event=place % 40 // 4, fill=[f"fill {n}" for n in place // 8])
    data = sides(saved(tmp_path / "t.parquet", frame))
    assert_together(splits_of(space_of(data | {"group": "run * 1e9 + event"})), place // 4)
    assert_together(splits_of(space_of(data | {"group": "fill"})), place // 8)
    assert_plain(splits_of(space_of(data | {"group": False})), 400)
    with pytest.raises(InputError, match="400 entries of 2 events leave none to train on"):
        splits_of(space_of(data | {"group": "run > 4"}))


def test_a_rare_class_reaches_every_split_in_whole_events(tmp_path):
    events = np.arange(400) // 4
    frame = table(event=events)
    frame.loc[np.isin(events, (3, 50, 77)) & (np.arange(400) % 4 == 0), "label"] = 9
    data = sides(saved(tmp_path / "t.root", frame))
    for seed in range(4):
        splits = splits_of(space_of(data) | {"seed": seed})
        assert_together(splits, events)
        assert all(9 in split.all_labels() for split in splits)


def test_the_interval_of_four_equal_jets_is_that_of_one(tmp_path):
    scorer = problem_of(space_of(sides(saved(tmp_path / "t.root", table())))).scorer
    scorer.value = lambda name, events: events["loss"].mean()
    values = np.random.default_rng(0).normal(size=500)
    events = {"loss": values.repeat(4), "group": np.arange(2000) // 4}
    for most in (2000, 1000):
        spread = scorer.bootstrap(events, ["loss"], most)["loss"].std()
        assert spread == pytest.approx(values.std() / np.sqrt(500), rel=0.12)


@pytest.mark.parametrize("kind", ["floats", "flags"])
def test_a_merged_file_in_another_format_beside_its_parts_leaks_nothing(tmp_path, kind):
    frame = table()
    if kind == "flags":  # only their order tells that these are copies
        frame[["a", "b", "c"]] = (frame[["a", "b", "c"]] > 0).astype("f4")
    files = [saved(tmp_path / "1.root", frame[:150]), saved(tmp_path / "2.root", frame[150:])]
    splits = splits_of(space_of(sides([saved(tmp_path / "all.parquet", frame), *files])))
    assert_together(splits, np.arange(800) % 400)


def test_shuffled_and_oversampled_copies_are_found_and_common_values_are_not(tmp_path):
    rows = np.random.default_rng(0).permutation(np.r_[np.arange(3000), np.arange(8).repeat(25), 500:900])
    frame = table(3000).iloc[rows]
    assert_together(splits_of(space_of(sides(saved(tmp_path / "copies.root", frame)))), rows)
    frame = table(1000)
    frame.loc[::4, ["a", "b", "c"]], frame.loc[1::4, ["a", "b", "c"]] = 0.0, -999.0
    assert_plain(splits_of(space_of(sides(saved(tmp_path / "common.root", frame)))), 1000)


@pytest.mark.parametrize("levels", [2, 5, 14])
def test_rows_that_are_equal_by_chance_stay_independent(tmp_path, levels):
    frame = table(2000)
    frame[["a", "b", "c"]] = np.random.default_rng(1).integers(levels, size=(2000, 3)) / 4
    for name, rows in (("drawn", frame), ("sorted", frame.sort_values(["label", "a", "b", "c"]))):
        assert_plain(splits_of(space_of(sides(saved(tmp_path / f"{name}.root", rows)))), 2000)


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_chains_of_links_join_their_entries(links):
    joined = np.eye(20, dtype=bool)
    for one, other in links:
        joined[one, other] = joined[other, one] = True
    pairs = np.array(links, int).reshape(-1, 2)
    reached = np.linalg.matrix_power(joined, 20)
    np.testing.assert_array_equal(_roots(20, [(pairs[:, 0], pairs[:, 1])]), reached.argmax(1))


def test_the_events_of_a_skim_that_is_the_test_data_are_left_out_of_training(tmp_path, run_cli):
    frame = table()
    space = space_of(sides(saved(tmp_path / "all.root", frame)))
    space["data"]["test"] = sides(saved(tmp_path / "skim.root", frame[::4]))
    split = search_serially(space, tmp_path / "run").split
    assert sorted([*split["train"], *split["validation"]]) == [n for n in range(400) if n % 4]
    assert len(split["test"]) == 100
    assert "100 entries of data are left out" in (tmp_path / "run/log.txt").read_text()
    space["data"]["test"] = sides(saved(tmp_path / "turned.root", frame[::-1]))
    with pytest.raises(InputError, match=r"every event of data is also in data\.test"):
        splits_of(space)


def test_event_numbers_tie_separate_files_unless_each_counts_from_the_start(tmp_path):
    def used(train, test, **keys):
        files = [
            saved(tmp_path / f"{seed}.root", table(len(numbers), seed, event=numbers))
            for seed, numbers in enumerate((train, test))
        ]
        splits = splits_of(space_of(sides(files[0]) | {"test": sides(files[1])} | keys))
        return len(splits.train) + len(splits.validation)

    pairs = np.arange(400) // 2
    assert used(pairs, pairs[:100]) == 400
    assert used(10**9 + 7 * pairs, 10**9 + 7 * pairs[:100]) == 300
    assert used(2 * pairs, 2 * pairs[:100]) == 400
    assert used(2 * pairs, 2 * pairs[:100], group="event") == 300


def test_jets_of_one_event_in_separate_files_are_known_by_their_likeness(tmp_path, run_cli):
    leading = table(event=np.arange(400))
    second = table(seed=1, event=np.arange(400)).assign(a=leading["a"] + table(seed=2)["a"] / 5)[:200]
    files = [saved(tmp_path / "1.root", leading), saved(tmp_path / "2.root", second)]
    assert splits_of(space_of(sides(files[0]) | {"test": sides(files[1])})).train.indices.min() >= 200
    unseen = np.sum(search_serially(space_of(sides(files[0])), tmp_path / "run").split["test"] < 200)
    assert f"Scored on {unseen} events" in run_cli("evaluate", tmp_path / "run", "--input", files[1])


def test_a_skim_with_fewer_digits_is_refused_as_test_data(tmp_path):
    table()[::2].to_csv(tmp_path / "skim.csv", index=False, float_format="%.4g")
    data = sides(saved(tmp_path / "all.root", table())) | {"test": sides(str(tmp_path / "skim.csv"))}
    with pytest.raises(InputError, match="slightly other values"):
        splits_of(space_of(data))


def test_a_skim_of_a_table_of_flags_is_found_and_new_events_are_not():
    def training(seed, rows):
        flags, labels = np.random.default_rng(seed).integers(2, size=(2, 600, 13)).astype("f4")
        first = np.random.default_rng(0).integers(2, size=(2, 600, 13)).astype("f4")
        test = {"inputs": flags[rows], "targets": labels[rows, 0]}
        splits = splits_of(space_of({"inputs": first[0], "targets": first[1][:, 0], "test": test}))
        return np.r_[splits.train.indices, splits.validation.indices]

    assert [n for n in training(0, slice(0, 600, 2)) if n % 2 == 0] == [242]  # the one empty event
    assert len(training(1, slice(300))) == 600


def test_event_numbers_may_be_texts_or_lists_and_may_restart_in_each_run(tmp_path):
    events = np.arange(400) // 2
    for number, columns in enumerate(
        (
            {"event": [f"1:{n}" for n in events]},
            {"EventHeader.eventNumber": events[:, None].tolist()},
            {"event": events % 4, "run": events // 4},
        )
    ):
        assert_together(
            splits_of(space_of(sides(saved(tmp_path / f"{number}.parquet", table(**columns))))), events
        )
    assert_plain(splits_of(space_of(sides(saved(tmp_path / "code.root", table(event_id=events % 5))))), 400)


def test_test_files_with_the_branches_in_another_order_are_refused(tmp_path):
    data = sides(saved(tmp_path / "a.root", table()))
    data["test"] = sides(saved(tmp_path / "b.root", table(seed=1)), "bac")
    with pytest.raises(InputError, match="same branches in the same order"):
        splits_of(space_of(data))


def test_evaluate_scores_only_the_events_that_the_run_has_not_used(tmp_path, run_cli):
    frame = table(event=np.arange(400) // 2)
    results = search_serially(space_of(sides(saved(tmp_path / "a.root", frame))), tmp_path / "run")
    (tmp_path / "a.root").unlink()
    fresh = table(100, seed=1, event=np.arange(100) // 2)
    mixed = saved(tmp_path / "b.parquet", pd.concat([frame, fresh.assign(event=fresh["event"] + 200)])[::-1])
    printed = run_cli("evaluate", tmp_path / "run", "--input", mixed)
    assert "Scored on 160 events" in printed and "280 events that the run was trained on, and 60" in printed
    scored = pd.concat([frame.iloc[results.split["test"]], fresh])
    logits = results.model()(torch.tensor(scored[["a", "b", "c"]].to_numpy()))
    found = pd.read_csv(io.StringIO(run_cli("evaluate", tmp_path / "run", "--input", mixed, "--csv")))
    assert found["accuracy"][0] == pytest.approx(np.mean(logits.argmax(1).numpy() == scored["label"]))
    assert "Scored on 100" in run_cli(
        "evaluate", tmp_path / "run", "--input", saved(tmp_path / "c.root", fresh)
    )
    trained = saved(tmp_path / "d.root", frame.iloc[results.split["train"][:3]])
    assert "none can be scored" in run_cli("evaluate", tmp_path / "run", "--input", trained, status=2)


def test_evaluate_keeps_new_rows_that_equal_training_rows_by_chance(tmp_path, run_cli):
    files = [saved(tmp_path / f"{seed}.root", table(600, seed).round().abs()) for seed in range(2)]
    search_serially(space_of(sides(files[0])), tmp_path / "run")
    assert "Scored on 600 events" in run_cli("evaluate", tmp_path / "run", "--input", files[1])
    copy = shutil.copy(files[0], tmp_path / "copy.root")
    assert "Scored on 90 events" in run_cli("evaluate", tmp_path / "run", "--input", copy)


def test_a_wildcard_takes_no_event_number_index_or_weight_but_a_whole_name_does(tmp_path):
    place = np.arange(400)
    frame = table(runNumber=3, event=place // 2, serial=2 * place + 5, mcWeight=1.0, factor=2.0, n=place % 7)
    frame = frame.assign(jetIndex=1, weightMC=1.0, number=place // 4, key=place * 37 % 400)
    data = sides(saved(tmp_path / "t.root", frame), "*") | {"weight": "factor / 2"}
    data["inputs"]["exclude"] = "label"
    assert problem_of(space_of(data)).summary.inputs.names == ("a", "b", "c", "n")
    data["inputs"]["branch"] = ["*", "factor"]
    assert problem_of(space_of(data)).summary.inputs.names == ("a", "b", "c", "n", "factor")
    data["inputs"]["branch"] = ["a", "ev*"]
    with pytest.raises(InputError, match="write its whole name"):
        problem_of(space_of(data))


class Jets(torch.utils.data.Dataset):
    def __init__(self, path, smearing=None):
        self.rows, self.smearing = np.load(path), smearing
        self.own = np.random.default_rng()
        if smearing == "order":
            self.own.shuffle(self.rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].copy()
        if self.smearing == "rare" and torch.rand(()) < 0.03:
            row = -row
        if self.smearing == "own":
            row += self.own.normal(size=3)
        return {"img": row, "target": index % 2, "event": index // 2}


def jets(folder, seed, **arguments):
    np.save(folder / f"{seed}.npy", np.random.default_rng(seed).normal(size=(200, 3)))
    return {"dataset": {"name": Jets, "path": str(folder / f"{seed}.npy"), **arguments}}


@pytest.mark.parametrize("smearing", ["rare", "own"])
def test_a_dataset_that_augments_only_trains_and_its_changed_file_is_noticed(tmp_path, smearing):
    data = jets(tmp_path, 0, smearing=smearing)
    for wrong in ({}, {"validation": jets(tmp_path, 1)}):
        with pytest.raises(InputError, match=r"Give data\.validation and data\.test"):
            problem_of(space_of(data | wrong))
    with pytest.raises(InputError, match=r"data\.test: its items change"):
        problem_of(space_of(jets(tmp_path, 1) | {"test": data}))
    space = space_of(data | {"validation": jets(tmp_path, 1), "test": jets(tmp_path, 2)})
    for _ in range(2):
        search_serially(space, tmp_path / "run")
    rows = np.load(tmp_path / "0.npy")
    rows[137, 1] += 1
    np.save(tmp_path / "0.npy", rows)
    with pytest.raises(InputError, match=r"data\.dataset\.items \(its files hold other data"):
        search_serially(space, tmp_path / "run")


def test_a_dataset_that_shuffles_itself_without_a_seed_is_refused(tmp_path):
    with pytest.raises(InputError, match="Seed its random generator"):
        problem_of(space_of(jets(tmp_path, 0, smearing="order")))


def test_a_datasets_items_are_grouped_by_their_event_key(tmp_path):
    assert_together(splits_of(space_of(jets(tmp_path, 0))), np.arange(200) // 2)


def points(folder, angle):
    """One hit in each event, anywhere. Returns the hits' section, and each hit's distance from an edge."""
    place = np.random.default_rng(0).uniform(-3.1, 3.1, 2000)
    hits = {"e": np.linspace(1, 2, 2000), "x": np.cos(place), "y": np.sin(place), "z": place}
    with uproot.recreate(folder / "hits.root") as file:
        file["t"] = {name: ak.unflatten(values, 1) for name, values in hits.items()}
    name = "phi" if angle else "z"
    edges = [[0, 2], {"low": -0.37, "high": 0.43, "bins": 16}]
    section = {"value": "e", "position": ["x", "y", "z"], "coordinates": ["r", name], "centre": name}
    return {"files": str(folder / "hits.root"), "hits": section | {"edges": edges}}, place + 0.37


@pytest.mark.parametrize(("angle", "coarsen"), [(False, True), (True, True), (False, False)])
def test_a_centred_window_moves_by_whole_coarse_cells(tmp_path, angle, coarsen):
    fine, place = points(tmp_path, angle)
    coarse = merged(fine, {"hits": {"edges": [[0, 2], {"low": -0.37, "high": 0.43, "bins": 4}]}})
    data = {"targets": fine, "inputs": {"coarsen": [1, 4]} if coarsen else coarse}
    inputs, targets = (
        one.flatten(1) for one in tune_sr.dataset({"task": "super_resolution", "data": data})[:]
    )
    assert len(set(inputs.argmax(1).tolist())) == 1
    np.testing.assert_array_equal(targets.argmax(1) % 4, np.floor(place / 0.05) % 4)


def test_a_window_that_cannot_move_by_whole_cells_is_refused(tmp_path):
    fine = points(tmp_path, angle=False)[0]
    uneven = merged(fine, {"hits": {"edges": [[0, 2], [-1, -0.1, 0, 0.1, 1]]}})
    for data, remedy in (
        ({"targets": uneven, "inputs": {"coarsen": [1, 2]}}, "equal bins"),
        ({"targets": fine, "inputs": merged(fine, {"hits": {"value": "x"}})}, "from the same hits"),
    ):
        with pytest.raises(InputError, match=remedy):
            tune_sr.dataset({"task": "super_resolution", "data": data})
