"""The docs' own commands, and the package as it installs."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import uproot
from helpers import FORMS, ROOT, command

import tune_sr
from tune_sr.study.schema import space_schema
from tune_sr.tasks import TASKS, task_named

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_every_key_of_the_space_is_documented():
    schema, text = space_schema(), (ROOT / "docs/space.md").read_text() + (ROOT / "docs/data.md").read_text()
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section.get("properties", [])}
    keys |= {
        key for task in TASKS for model in task_named(task).models.values() for key in model.model_fields
    }
    assert [key for key in sorted(keys) if not re.search(rf"[`.{{ ]{key}[`:]", text)] == []


def test_the_run_manager_example_runs():
    (program,) = re.findall(
        r"## RunManager.*?```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
    )
    names = {}
    exec(program, names)
    assert names["manager"].best["epoch"] == 3


@pytest.mark.ray
def test_the_tutorial_takes_a_newcomer_to_a_result(tmp_path):
    shutil.copy(FORMS / "clean_lr.root", tmp_path / "coarse.root")
    shutil.copy(FORMS / "clean_hr.root", tmp_path / "fine.root")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for kind, body in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if name := re.match(r"# (\w+\.(py|yaml))\n", body):
            (tmp_path / name[1]).write_text(body)
        elif kind in ("sh", "python"):
            runner = ["bash", "-e"] if kind == "sh" else [sys.executable]
            subprocess.run([*runner, "-c", body], cwd=tmp_path, env=env, check=True, timeout=600)
    assert tune_sr.load(tmp_path / "runs/mine").rounds["sparsity"].round(2).tolist() == [0, 0.5, 0.8]
    assert uproot.open(tmp_path / "predicted.root")["EventTree"].num_entries == 40
    assert (tmp_path / "model.onnx").stat().st_size > 1000


@pytest.mark.ray
def test_the_wheel_runs_the_quick_start_in_an_empty_folder(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "tune_sr", source / "tune_sr", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("tune_sr-*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "empty").mkdir()
    options = {"cwd": tmp_path / "empty", "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    command("init", **options)
    assert str(tmp_path / "site") in (tmp_path / "empty/space.yaml").read_text()
    fewer = ("--set=search.trials=2", "--set=pruning.trials=1", "--set=pruning.sparsity=0.875")
    printed = command("search", "space.yaml", *fewer, timeout=600, **options).stdout
    rounds = tune_sr.load(tmp_path / "empty/runs/space").rounds
    assert len(printed.splitlines()) < 75 and len(rounds) == 2
    assert (rounds["val_misplaced_energy"] < 0.7 * rounds["baseline_val_misplaced_energy"]).all()
