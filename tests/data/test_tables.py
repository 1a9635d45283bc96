"""Ntuples: scalars, labels, lists, cuts, weights and `init`, from every format."""

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import uproot
from helpers import problem_of, search_serially, write_space

import tune_sr
from tune_sr import InputError
from tune_sr.data.readers import open_file
from tune_sr.data.selection.expressions import Expression

GENERATOR = np.random.default_rng(0)
KIND = GENERATOR.permutation(300) % 3
TABLE = pd.DataFrame(
    {
        "event": np.arange(300),
        "e_2": GENERATOR.uniform(1e3, 1e5, 300).round(2),
        "e_10": GENERATOR.uniform(1e3, 1e5, 300).round(2),
        "ratio": GENERATOR.normal(0.5 + 0.03 * KIND, 0.004).round(5),
        "hits": GENERATOR.integers(50, size=300),
        "weight": GENERATOR.normal(1, 0.7, 300).round(3),
        "label": np.array(["pion", "e", "photon"])[KIND],
    }
)
FEATURES = ["e_2", "e_10", "ratio", "hits"]
CODES = np.array([2, 0, 1])[KIND]  # by the alphabet


def columns_of(table):
    return {
        name: ak.Array(own.tolist()) if own.dtype.kind == "O" else own.to_numpy()
        for name, own in table.items()
    }


def write_ttree(path, columns, name="events", step=10**9):
    with uproot.recreate(path) as file:
        file.mktree(
            name,
            {key: ak.Array(own).type.content for key, own in columns.items()},
            field_name=lambda a, b: f"{a}.{b}",
        )
        for start in range(0, len(next(iter(columns.values()))), step):
            # uproot 5.6 garbles a slice of texts unless it is packed.
            file[name].extend({key: ak.to_packed(own[start : start + step]) for key, own in columns.items()})
    return path


def write(path, table=TABLE):
    if path.suffix == ".root":
        write_ttree(path, columns_of(table), step=70)
    elif path.suffix == ".rntuple":
        with uproot.recreate(path) as file:
            file.mkrntuple("events", ak.Array(columns_of(table)))
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["jets"] = table.to_records(index=False, column_dtypes={"label": "S8"})
    elif path.suffix == ".parquet":
        table.astype({"label": "category"}).to_parquet(path, row_group_size=70)
    else:
        table.to_csv(path, index=False)
    return path


def space_of(path, inputs=FEATURES, targets="label", sections=None, **data):
    inputs = inputs if isinstance(inputs, dict) else {"branch": inputs}
    sources = {"inputs": {"files": str(path)} | inputs, "targets": {"files": str(path), "branch": targets}}
    training = {"epochs": 6, "lr": 0.02}
    return {"task": "classification", "data": sources | data, "training": training} | (sections or {})


def events_of(space):
    inputs, targets = tune_sr.dataset(space)[:]
    return inputs.flatten(1).numpy(), targets.numpy()


def assert_table(space, kept=slice(None)):
    inputs, labels = events_of(space)
    np.testing.assert_array_equal(inputs, TABLE[FEATURES].to_numpy(np.float32)[kept])
    np.testing.assert_array_equal(labels, CODES[kept])


@pytest.mark.parametrize("suffix", [".root", ".rntuple", ".h5", ".parquet", ".csv"])
def test_every_format_gives_the_same_events_in_any_chunks(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("tune_sr.data.decoding.chunks._MOST_ENTRIES", 32)
    path = write(tmp_path / f"t{suffix}")
    patterns = ["*e_*", "ratio", "hits"]
    assert_table(space_of(path, patterns))
    kept = (TABLE.hits > 9) & (TABLE.label != "e")
    assert_table(space_of(path, patterns, cut='hits > 9 && label != "e"'), kept)


def test_each_input_gets_its_own_scale_and_all_exports_and_predictions_have_it(tmp_path, run_cli):
    path = write(tmp_path / "t.root")
    space = space_of(path, cut="hits >= 10", sections={"pruning": {"sparsity": [0.99], "trials": 1}})
    assert search_serially(space, tmp_path / "run").rounds["val_accuracy"][0] > 0.95
    for suffix in (".onnx", ".pt2", ".c"):
        assert "Checked" in run_cli(
            "export", tmp_path / "run", "--output", tmp_path / f"m{suffix}", "--round", 1
        )
    broken = TABLE.assign(ratio=TABLE.ratio.where(TABLE.event != 5))
    new = write_ttree(
        tmp_path / "new.root", columns_of(broken) | {"list": ak.Array([[1.0] * k for k in KIND])}
    )
    arguments = (
        "--input",
        new,
        "--output",
        tmp_path / "p.root",
        "--round",
        0,
        "--keep",
        "label",
        "weight",
        "list",
    )
    assert "1 of them have NaN" in run_cli("predict", tmp_path / "run", *arguments)
    found = uproot.open(tmp_path / "p.root")["events"].arrays()
    assert found["label"].tolist() == TABLE.label.tolist() and ak.num(found["list"]).tolist() == KIND.tolist()
    assert (found["weight"].tolist(), found["event"].tolist()) == (TABLE.weight.tolist(), list(range(300)))
    assert ak.mean(found["predicted_label"] == found["label"]) > 0.95 and np.isnan(
        found["probabilities"][5, 0]
    )


def test_flags_and_one_hot_rows_are_labels_and_must_be_clear(tmp_path):
    rows = np.eye(3, dtype=np.float32)[KIND]
    rows[7] = [1, 1, 0]
    flags = {name: rows[:, n].astype(bool) for n, name in enumerate(["isB", "isC", "isL"])}
    path = write_ttree(tmp_path / "t.root", columns_of(TABLE) | flags | {"rows": rows})
    for targets in ("rows", list(flags)):
        with pytest.raises(InputError, match=r"entry 7: .* exactly one class"):
            events_of(space_of(path, targets=targets))
        labels = events_of(space_of(path, targets=targets, cut="isB + isC + isL == 1"))[1]
        np.testing.assert_array_equal(labels, np.delete(KIND, 7))


def test_labels_that_are_spelt_nearly_alike_are_warned_of(tmp_path):
    path = write(tmp_path / "t.csv", TABLE.assign(label=TABLE.label.where(TABLE.event > 20, "Pion.")))
    problem = problem_of(space_of(path))
    assert "'Pion.', 'pion' are spelt nearly alike" in problem.task.cautions(problem.summary)[0]


def test_a_text_has_one_code_in_all_samples(tmp_path):
    events = TABLE[TABLE.label != "e"].assign(event=-1, e_2=TABLE.e_10, e_10=TABLE.e_2, hits=1)
    other = space_of(write(tmp_path / "b.csv", events))["data"]
    problem = problem_of(space_of(write(tmp_path / "a.csv"), test=other))
    assert problem.summary.class_names == ["e", "photon", "pion"]
    assert set(problem.open_splits().test.all_labels()) == {1, 2}
    assert problem.task.cautions(problem.summary) == ["the test split has no event of the class e."]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_rare_class_is_in_every_split_that_it_can_be_in(tmp_path, count):
    path = write(
        tmp_path / "t.csv",
        TABLE.assign(label=TABLE.label.where(TABLE.event % 100 + TABLE.event // 100 // count > 0, "rare")),
    )
    for seed in range(8):
        problem = problem_of(space_of(path, sections={"seed": seed}))
        splits = problem.open_splits()
        assert [int((split.all_labels() == 3).sum()) for split in splits] == [1] * count + [0] * (3 - count)
        assert sorted(np.concatenate([split.indices for split in splits])) == list(range(300))
        assert [len(split) for split in splits] == [210, 45, 45]
        assert len(problem.task.cautions(problem.summary)) == 3 - count


@pytest.mark.parametrize("suffix", [".root", ".parquet"])
def test_lists_and_fields_of_records_are_padded_or_cut(tmp_path, suffix):
    tracks = ak.Array([[{"pt": 1.0 + n, "hit": {"xy": [n, -n]}} for n in range(k * 2)] for k in KIND])
    events, path = ak.Array({"tracks": tracks, "label": KIND}), tmp_path / f"t{suffix}"
    if suffix == ".parquet":
        ak.to_parquet(events, path, extensionarray=False)
    else:
        with uproot.recreate(path) as file:
            file.mkrntuple("events", events)
    source = {"branch": ["tracks.pt", "tracks.hit.xy"], "length": {"*.pt": 3, "*": 2}, "fill": -9}
    (pt, xy), _ = tune_sr.dataset(space_of(path, source, cut="label < 5"))[:]
    np.testing.assert_array_equal(pt, np.array([[-9, -9, -9], [1, 2, -9], [1, 2, 3]])[KIND])
    np.testing.assert_array_equal(xy, np.array([[[-9, -9]] * 2, *[[[0, 0], [1, -1]]] * 2])[KIND])
    with pytest.raises(InputError, match=r"data\.inputs\.length"):
        events_of(space_of(path, "tracks.pt"))


@pytest.mark.parametrize("suffix", [".root", ".rntuple"])
def test_baskets_and_clusters_are_read_once(tmp_path, suffix):
    with open_file(str(write(tmp_path / f"t{suffix}"))) as trees:
        leaf, asked = trees["events"]._leaves["hits"], []
        read = leaf.branch.array
        leaf.branch.array = lambda **span: asked.append(tuple(span.values())) or read(**span)
        found = [trees["events"].read("hits", start, start + 20) for start in range(0, 300, 20)]
    assert np.concatenate(found).tolist() == TABLE.hits.tolist()
    assert asked == (
        [(0, 300)] if suffix == ".rntuple" else [(n, min(n + 70, 300)) for n in range(0, 300, 70)]
    )


COLUMNS = {
    "single": np.float32([0.1, 0.3] * 2).astype(float),
    "a": np.array([-3.0, 1, 2, 6]),
    "b.c": np.array([1.0, 0, 1, 0]),
    **dict.fromkeys(("x [mm]", "lambda", "µ.in"), np.arange(4.0)),
    "flag": np.array([1, 0, np.nan, np.nan]),
    "name": np.array(["e", "pi", "", ""]),
}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("a + 1 > 2 and abs(a) != 6", [0, 0, 1, 0]),
        ("!(a > 1) && b.c || TMath::Abs(a) > 5", [1, 0, 0, 1]),
        ("0 < a < 3", [0, 1, 1, 0]),
        ("not a > 1", [1, 1, 0, 0]),
        ("(a > 1) & ~(b.c == 1)", [0, 0, 0, 1]),
        ("a^2 in (1, 9)", [1, 1, 0, 0]),
        ("`x [mm]` & 2", [0, 0, 2, 2]),
        ("(a & ~4) == 2 and (a & (1 << 1)) > 0", [0, 0, 1, 1]),
        ("single <= 0.1", [1, 0, 1, 0]),
        ("(a > 0) + (a > 1) >= 2", [0, 0, 1, 1]),
        ("!b.c * a", [0, 1, 0, 6]),
        ("!b.c + 1 == 2", [0, 1, 0, 1]),
        ("!a == 1", [0, 0, 0, 0]),
        ("2 * !!a - !b.c", [2, 1, 2, 1]),
        ("(a > 1) & !b.c", [0, 0, 0, 1]),
        ("lambda > 1.e0 && µ.in < 3e0", [0, 0, 1, 0]),
    ],
)
def test_expressions_mean_what_physicists_mean(text, wanted):
    assert Expression(text, "data.cut")(COLUMNS).tolist() == wanted


@pytest.mark.parametrize(
    ("texts", "wanted"),
    [
        (
            ["flag", "flag and a > -5", "flag or a > 9", "flag != 0", "!!flag", "flag & 1", "name != 'pi'"],
            [0],
        ),
        (["!flag", "not flag", "~flag", "flag != 1", "!(flag > 0)", "flag not in (1, 2)"], [1]),
        (["flag ^ 0", "pow(1, flag)", "flag || !flag", "flag | 1", "name != ''", "isfinite(flag)"], [0, 1]),
        (["flag or a > 5", "(flag == 1) | (a > 5)", "!(!flag && a < 5)"], [0, 3]),
        (["isnan(flag)", "name == ''"], [2, 3]),
        (["not sqrt(a) > 2"], [1, 2]),
    ],
)
def test_a_missing_value_is_never_true(texts, wanted):
    for text in texts:
        assert np.flatnonzero(np.nan_to_num(Expression(text, "data.cut")(COLUMNS))).tolist() == wanted, text


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "a > 1 & a < 3",
        "a > 1 & b.c",
        "(b.c | a == 1)",
        "~a",
        "a[0] > 1",
        "a = 1",
        "a ! a",
        "name and a",
        "open('f')",
        "abs(a, a)",
        "'x' * 999999 ** 9",
        "[a for a in a]",
        "-" * 3999 + "a",
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match=r"data\.cut"):
        Expression(text, "data.cut")(COLUMNS)


def test_check_counts_the_events_around_the_cut_by_class(tmp_path, run_cli):
    path = write(tmp_path / "t.root")
    printed = run_cli(
        "check", write_space(tmp_path / "s.yaml", space_of(path, cut="hits < 40", weight="weight"))
    )
    after = TABLE[TABLE.hits < 40]
    assert (
        f"300 events before, {len(after)} after" in printed and f"sum to {after.weight.sum():.6g}" in printed
    )
    assert f"class pion: 100 before, {(after.label == 'pion').sum()} after" in printed
    for data, message in (
        ({"cut": "hit < 4"}, "Did you mean 'hits'"),
        ({"cut": "hits < 0"}, "none of the 300"),
        ({"weight": "-weight"}, "above zero"),
        ({"weight": "1 / hits"}, "has the value inf"),
    ):
        with pytest.raises(InputError, match=message):
            problem_of(space_of(path, **data))
    with pytest.raises(InputError, match="target hits is among the inputs"):
        problem_of(space_of(path, ["*_*", "h*"], "hits"))


def test_weights_count_in_the_loss_the_metrics_and_the_bootstrap(tmp_path):
    sections = {"training": {"epochs": 1, "lr": 0.001, "class_weights": {"e": 3}}}
    space = space_of(write(tmp_path / "t.root"), weight="weight", sections=sections)
    results, (train, _, test) = search_serially(space, tmp_path / "run"), problem_of(space).open_splits()
    row, weights, labels = results.rounds.iloc[0], TABLE.weight.to_numpy(), CODES[test.indices]
    logits = results.model()(test.take(np.arange(45))[0]).detach()
    right, own = logits.argmax(1).numpy() == labels, weights[test.indices]
    assert row["test_accuracy"] == pytest.approx(np.average(right, weights=own)) != right.mean()
    factors = np.array([3, 1, 1]) / np.average(
        np.array([3, 1, 1])[CODES[train.indices]], weights=weights[train.indices]
    )
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none").numpy()
    assert row["test_loss"] == pytest.approx(np.average(losses * factors[labels], weights=own), rel=1e-5)
    generator = np.random.RandomState(0)
    draws = [generator.randint(45, size=45) for _ in range(1000)]
    low = np.quantile([np.average(right[draw], weights=own[draw]) for draw in draws], 0.025)
    assert row["test_accuracy_low"] == pytest.approx(low, abs=1e-5)


def test_init_tells_features_from_numbers_weights_and_truth(tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    further = {
        "runNumber": KIND * 0,
        "true_energy": TABLE.e_2.to_numpy() + 1,
        "pt": ak.Array([[1.0] * k for k in KIND]),
    }
    write_ttree(tmp_path / "t.root", columns_of(TABLE) | further)
    with uproot.update("t.root") as file:
        file.mktree("metadata", {"version": "i8", "label": "i8"}).extend({"version": [0], "label": [0]})
    run_cli("init", "t.root")
    text = (tmp_path / "space.yaml").read_text()
    for remark in (
        "metadata is taken",
        "event numbers: event, runNumber",
        "truth: true_energy",
        'weight: "weight"',
    ):
        assert remark in text
    assert tune_sr.dataset("space.yaml").layouts[0].names == (*FEATURES, "npt", "pt") and "ready" in run_cli(
        "check", "space.yaml"
    )

    (tmp_path / "space.yaml").unlink()
    write(tmp_path / "t.csv", TABLE.drop(columns="label"))
    assert "--target BRANCH" in run_cli("init", "t.csv", status=2)
    assert "Did you mean 'ratio'" in run_cli("init", "t.csv", "--target", "ration", status=2)
    assert "Task: regression" in run_cli("init", "t.csv", "--target", "ratio")
    assert tune_sr.dataset("space.yaml").layouts[0].names == ("e_2", "e_10", "hits")
