import json

import jsonschema
import pytest
from helpers import FORMS, ROOT, showers
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from tune_sr import InputError
from tune_sr.spec import distributions as dist
from tune_sr.spec.document import read_document
from tune_sr.spec.space import search_tree, trial_count
from tune_sr.study.schema import space_schema
from tune_sr.study.search.sampler import suggest
from tune_sr.study.space import completed, load_space

HEAD = f"task: super_resolution\ndata:\n  inputs: {FORMS}/clean_lr.root\n  targets: {FORMS}/clean_hr.root\n"


def load(folder, text, *assignments):
    (folder / "s.yaml").write_text(HEAD + text)
    return load_space(folder / "s.yaml", assignments).settings


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("trainig: {}", 5, "Did you mean 'training'"),
        ("training:\n  epoch: 3", 6, "Did you mean 'epochs'"),
        ("training:\n  lr: 1\n  lr: 2", 7, r"repeated \(first on line 6\)"),
        ("training:\n  lr: {uniform: [2, 1]}", 6, "reversed"),
        ("training:\n  lr: {loguniform: [0, 1]}", 6, "above zero"),
        ("training:\n  lr: {logunifrom: [1, 2]}", 6, "Did you mean 'loguniform'"),
        ("training:\n  lr: {uniform: [0, 1]}", 6, "greater than 0"),
        ("training:\n  lr: .nan", 6, "finite"),
        ("training:\n  lr: {choice: []}", 6, "one or more"),
        ("training:\n  epochs: true", 6, "not true or false"),
        ("training:\n  epochs: {int: [1, 6], step: 2}", 6, "Use 5 or 7"),
        ("training:\n  loss: cross_entropy", 6, "not a loss for super_resolution"),
        ("training:\n  batch_size: {2: 64}", 6, "no size for resources.workers = 1"),
        (
            "training:\n  optimizer:\n    choice:\n    - adam\n    - {name: sgd, momentun: 0.9}",
            9,
            "'momentum'",
        ),
        ("training:\n  optimizer: {choice: [adam, sdg]}", 6, "Did you mean 'sgd'"),
        ("model:\n  width: {uniform: [32, 64]}", 6, "integer"),
        ("model:\n  name: share", 6, "Did you mean 'shares'"),
        ("model:\n  name: {choice: [shares, cnn]}\n  radius: 2", 7, "unknown key"),
        ("search:\n  trials: {choice: [1, 2]}", 6, "not allowed here"),
        ("search:\n  metric: own.py:f", 5, "needs a direction"),
        ("search:\n  mode: max", 6, "best at its min"),
        ("search: {sampler: grid}\ntraining:\n  lr: {uniform: [1, 2]}", 7, "listed values"),
        ("pruning:\n  sparsity: [0.9, 0.5]", 6, "cumulative"),
        ("pruning:\n  sparsity: [50]", 6, "less than 1"),
        ("pruning:\n  sparsity: [0.5]\n  trials: [1, 2]", 7, "one for each"),
        ("pruning:\n  rounds: 1\n  training:\n    epocs: 1", 8, "Did you mean 'epochs'"),
        ("plots:\n  colormap: virids", 6, "Did you mean 'viridis'"),
        ("seed: !!python/object/apply:os.getpid []", 5, "not allowed"),
        ("training:\n\tepochs: 1", 6, "not tabs"),
        ("training:\xa0\n  epochs: 1", 6, "Line 5 has a no-break space"),
        ("seed: &a [*a]", 5, "alias loop"),
    ],
)
def test_a_mistake_is_refused_with_file_line_and_remedy(tmp_path, text, line, words):
    with pytest.raises(InputError, match=rf"s\.yaml, line {line}: .*{words}"):
        load(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_and_exponents(tmp_path, encoding):
    (tmp_path / "s.yaml").write_bytes(
        (HEAD + "training: {lr: 1e-3}\n").replace("\n", "\r\n").encode(encoding)
    )
    assert load_space(tmp_path / "s.yaml").settings.training == {"lr": 0.001}


def test_another_encoding_is_refused_in_words(tmp_path):
    (tmp_path / "s.yaml").write_bytes((HEAD + "# été\n").encode("latin-1"))
    with pytest.raises(InputError, match="Save the file as UTF-8"):
        load_space(tmp_path / "s.yaml")


def test_oversized_files_and_alias_bombs_are_refused(tmp_path):
    with pytest.raises(InputError, match="1 MB"):
        load(tmp_path, "#" * 1_000_001)
    bomb = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    with pytest.raises(InputError, match="20,000 values"):
        load(tmp_path, bomb)


def test_merge_keys(tmp_path):
    settings = load(
        tmp_path, "training: &t {epochs: 9, lr: 1}\npruning: {rounds: 1, training: {<<: *t, lr: 2}}"
    )
    assert settings.pruning.training == {"epochs": 9, "lr": 2}


def test_set_replaces_values_and_takes_paths_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(FORMS)
    assignments = ("training.lr=1e-2", "training.optimizer.momentum=0.5", "data.targets.files=parts/*.root")
    settings = load(tmp_path, "training: {lr: {uniform: [1, 2]}, optimizer: sgd}", *assignments)
    assert settings.training == {"lr": 0.01, "optimizer": {"name": "sgd", "momentum": 0.5}}
    assert settings.data.targets.files == [str(FORMS / f"parts/hr_{n}.root") for n in (1, 2, 3, 10)]
    with pytest.raises(InputError, match=r"--set search\.trails=2: .*Did you mean 'trials'"):
        load(tmp_path, "", "search.trails=2")


def test_rounds_with_an_amount_are_cumulative(tmp_path):
    assert load(tmp_path, "pruning: {rounds: 3, amount: 0.5}").pruning.levels() == [0.5, 0.75, 0.875]


def test_the_number_of_trials_follows_the_grid():
    grids = {
        "lr": {"grid": [1, 2, 3]},
        "optimizer": {"grid": ["adam", {"name": "sgd", "momentum": {"grid": [0, 0.5]}}]},
    }
    space = load_space(
        showers(model={"width": {"grid": [4, 8]}}, training=grids, search=None, pruning={"rounds": 1})
    )
    settings = completed(space, "shares")
    assert [trial_count(settings, number) for number in (0, 1)] == [18, 9]
    tree = search_tree(settings, 0)
    assert len({json.dumps(dist.values_at(tree, dist.grid_point(tree, n, False))) for n in range(18)}) == 18


names = st.text("abcxyz_", min_size=1, max_size=4)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=8).filter(str.isprintable)
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=8,
)
ranges = st.builds(
    lambda kind, low, width: {kind: [low, low + width]},
    st.sampled_from(["uniform", "loguniform", "int"]),
    st.integers(1, 50),
    st.integers(0, 50),
)
trees = st.recursive(
    ranges | st.integers(),
    lambda inner: (
        st.dictionaries(names, inner, max_size=3)
        | st.builds(
            lambda kind, options: {kind: options},
            st.sampled_from(["choice", "grid"]),
            st.lists(inner, min_size=1, max_size=3),
        )
    ),
    max_leaves=6,
)


@given(st.dictionaries(names, values, min_size=1, max_size=3))
def test_any_plain_document_reads_back(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    YAML(typ="safe", pure=True).dump(document, path)
    assert read_document(path).values == document


KEYS = [
    "model",
    "model.name",
    "model.width",
    "training",
    "training.lr",
    "training.optimizer",
    "training.batch_size",
]
KEYS += [
    "pruning",
    "pruning.training",
    "pruning.sparsity",
    "search.metric",
    "data.inputs",
    "data.inputs.shape",
    "controls",
]


@pytest.mark.parametrize("key", KEYS)
@given(value=values | trees)
def test_any_value_is_accepted_or_refused_in_words(key, value):
    space = showers(pruning={"rounds": 1})
    try:
        settings = completed(load_space(space, [f"{key}={json.dumps(value)}"]), "shares")
    except InputError as error:
        assert key.partition(".")[0] in str(error)
    else:
        assert trial_count(settings, 0) == 2


@given(trees, st.integers(0, 1000))
def test_a_drawn_point_is_in_range_and_can_be_found_again(written, seed):
    tree = dist.parse({"x": written}, ())
    point = suggest(tree, {}, [], "random", seed)
    for found in dist.walk(tree):
        if isinstance(found, dist.Range) and found.name in point:
            assert found.low <= point[found.name] <= found.high
    drawn = dist.values_at(tree, point)
    assert dist.values_at(tree, dist.point_near(tree, drawn)) == drawn


def test_the_published_schema_is_current_and_fits_the_shipped_spaces():
    pytest.importorskip("pydantic", "2.12", reason="older ones cannot write this schema")
    schema = json.loads((ROOT / "docs" / "space.schema.json").read_text())
    assert set(schema["$defs"]) == set(space_schema()["$defs"])
    for name, section in (space_schema()["$defs"] | {"": space_schema()}).items():
        published = schema["$defs"].get(name, schema)
        assert list(published.get("properties", [])) == list(section.get("properties", [])), name
    shipped = sorted((ROOT / "search_spaces").glob("*.yaml"))
    assert shipped
    for path in shipped:
        jsonschema.validate(read_document(path).values, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(showers(training={"epoch": 3}), schema)


def test_init_writes_the_shipped_quick_start():
    bundled, shipped = (
        load_space(ROOT / folder / "quickstart.yaml") for folder in ("tune_sr/sample", "search_spaces")
    )
    assert bundled.settings == shipped.settings
