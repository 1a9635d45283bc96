"""The docs' own commands, and the package as it installs."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import uproot
from c_programs import needs
from helpers import ROOT, command

import tune_sr
from tune_sr.study.schema import space_schema
from tune_sr.tasks import TASKS, task_named

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page):
    """Return the language and the text of each fenced block."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)


def file_name(block):
    """Return the file that a block's first line names in a comment, if there is one."""
    found = re.match(r"(?:#|//) (\w+\.(?:py|yaml|cpp))\n", block)
    return found and found[1]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


@pytest.mark.parametrize(
    "name", ["space", "data", "tables", "splits", "showers", "own-code", "training-step", "particle-sets"]
)
def test_the_example_spaces_pass_check(name, run_cli, tmp_path):
    for folder in ("search_spaces", "tests/data", "tune_sr/sample"):
        (tmp_path / folder).parent.mkdir(exist_ok=True)
        (tmp_path / folder).symlink_to(ROOT / folder)
    for _, block in code_blocks(ROOT / f"docs/{name}.md"):
        if file := file_name(block):
            (tmp_path / file).write_text(block)
    spaces = sorted(tmp_path.glob("*.yaml"))
    assert spaces
    for space in spaces:
        assert "ready for `search`" in run_cli("check", space)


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


def followed(page, folder):
    """Save a tutorial's files, run its commands and its programs, and return what they printed."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = ""
    for language, block in code_blocks(ROOT / page):
        if file := file_name(block):
            (folder / file).write_text(block)
        elif language in ("sh", "python"):
            runner = ["bash", "-e"] if language == "sh" else [sys.executable]
            cwd = folder if folder.exists() else folder.parent  # a first block may make the folder
            printed += subprocess.check_output(
                [*runner, "-c", block], cwd=cwd, env=env, text=True, timeout=600
            )
    return printed


@pytest.mark.ray
def test_the_fpga_tutorial_lands_on_its_budget_and_yosys_agrees(tmp_path):
    needs("verilator", "c++", "yosys")
    shutil.copy(ROOT / "search_spaces/data/shapes.root", tmp_path)
    printed = followed("docs/fpga.md", tmp_path)
    rounds = tune_sr.load(tmp_path / "runs/trigger").rounds
    assert rounds["luts"].iloc[0] > 1500 and 540 <= rounds["luts"].iloc[-1] <= 600
    shipped = rounds[rounds["recommended"]].iloc[0]
    assert (
        f"answers after {shipped['latency_cycles']:.0f} cycles" in printed and "and in Verilator" in printed
    )
    assert float(re.findall(r"^(\S+)% right$", printed, re.MULTILINE)[0]) > 88
    cells = (tmp_path / "cells.txt").read_text()
    counts = re.findall(
        r"^ +(?:(\d+) +LUT\d|LUT\d +(\d+))$", cells, re.MULTILINE
    )  # versions differ in the order
    assert shipped["luts"] == pytest.approx(sum(int("".join(pair)) for pair in counts), rel=0.15)
    assert "DSP" not in cells and "RAMB" not in cells
    assert "tables that Yosys is estimated" in (tmp_path / "runs/trigger/report.html").read_text()


@pytest.mark.ray
def test_the_tutorial_takes_a_newcomer_from_root_files_to_cpp(tmp_path):
    needs("gcc", "g++")
    shutil.copytree(ROOT / "tune_sr/sample", tmp_path / "tune_sr/sample")
    folder = tmp_path / "tutorial"
    printed = followed("docs/tutorial.md", folder)

    assert tune_sr.load(folder / "runs/space").rounds["sparsity"].round(3).tolist() == [0, 0.5, 0.75, 0.875]
    predicted = uproot.open(folder / "predicted.root")["EventTree"]
    assert predicted.num_entries == 1500
    from_cpp = dict(re.findall(r"^(total energy|hottest cell): (\S+) MeV$", printed, re.MULTILINE))
    coarse = np.fromfile(folder / "event.bin", np.float32)
    fine = predicted["cell_Energy"].array(entry_stop=1, library="np")
    assert float(from_cpp["total energy"]) == pytest.approx(coarse.sum(), rel=1e-4)
    assert float(from_cpp["hottest cell"]) == pytest.approx(fine.max(), rel=1e-4)

    assert tune_sr.load(folder / "runs/mine").rounds["sparsity"].round(2).tolist() == [0, 0.5]
    assert (folder / "model.onnx").stat().st_size > 1000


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
