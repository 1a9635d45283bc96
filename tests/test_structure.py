"""The package's shape. `lint-imports` holds its layers in order; see pyproject.toml."""

import ast
import graphlib
import re
from collections import defaultdict

from helpers import ROOT

from tune_sr.tasks import TASKS

PACKAGE = ROOT / "tune_sr"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def naming(pattern):
    return sorted(name for name, source in SOURCES.items() if re.search(pattern, source))


def test_the_top_of_the_package_has_no_loose_modules():
    assert sorted(path.stem for path in PACKAGE.glob("*.py")) == ["__init__", "__main__", "errors"]


def imports_of(name):
    """Yield every import of a file, also under TYPE_CHECKING and inside functions.

    The exception is a task's or a model's `__init__`, whose methods import its own parts to delay torch.
    """
    tree, is_lazy = ast.parse(SOURCES[name]), re.fullmatch(r"(tasks|models)/\w+/__init__\.py", name)
    for node in tree.body if is_lazy else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_no_modules_import_each_other_in_a_circle():
    needs = {}
    for name in SOURCES:
        module = f"tune_sr/{name}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        needs[module] = set(imports_of(name)) - {module}
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("tune_sr.errors") < order.index("tune_sr.cli.main")


def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for name, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(name)
    assert {name: where for name, where in files.items() if len(where) > 1} == {}


def test_rays_private_calls_are_in_one_file_and_nothing_is_mocked():
    assert naming(r"ray\._|_temp_dir") == ["backends/ray/private.py"]
    assert naming(r"unittest") == []


def test_nothing_outside_a_task_names_it():
    for task in TASKS:
        named = naming(rf"[\"']{task}[\"']|tasks\.{task}\b")
        assert [name for name in named if not name.startswith(f"tasks/{task}/")] == ["tasks/__init__.py"]


def test_nothing_outside_a_model_reaches_into_it():
    folders = [path.parent.name for path in PACKAGE.glob("models/*/__init__.py")]
    assert folders
    for model in folders:
        assert {name.split("/")[1] for name in naming(rf"models\.{model}\.")} == {model}


def test_the_epoch_loop_knows_no_way_to_prune():
    named = naming(r"compression\.(masks|gradual|structured|carryover|criteria)|\.pruning\b")
    assert named and not [name for name in named if name.startswith("training/")]
