"""Without --force a command replaces only its own unedited output, and it never replaces an input."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import blobs, merged, search_serially, snapshot, write_space

from tune_sr import InputError
from tune_sr.cli.output import Outputs
from tune_sr.study.launch import Consent

NET = "from torch import nn\n\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3))\n"


@pytest.fixture
def space(tmp_path, monkeypatch):
    """The space of the finished run `run` in the working folder."""
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    values = blobs(tmp_path, model={"name": "net.py:net"}, search={"trials": 1})
    search_serially(write_space(Path("mine.yaml"), values), "run")
    return values


def write(path, content, **options):
    with Outputs(**{"force": False} | options).writing(Path(path)) as temporary:
        temporary.write_bytes(content)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("export run --output m.pt", "m.pt"),
        ("export run --output m.c", "m.h"),
        ("export run --output m.yaml", "m.yaml"),
        ("predict run --input blobs.npz --output p.root", "p.root"),
    ],
)
def test_only_own_unedited_output_is_replaced_freely(space, run_cli, command, file):
    Path(file).write_text("a week of work")
    before = set(os.listdir())
    assert "--force" in run_cli(*command.split(), status=2)
    assert Path(file).read_text() == "a week of work"
    assert set(os.listdir()) - before <= {"__pycache__"}
    run_cli(*command.split(), "--force")
    run_cli(*command.split())
    Path(file).write_bytes(edited := Path(file).read_bytes() + b"\n")
    run_cli(*command.split(), status=2)
    assert Path(file).read_bytes() == edited


def test_inputs_are_kept_even_with_force(space, run_cli):
    checkpoint = next(Path("run").rglob("*.pt"))
    links = {"data.pt": "blobs.npz", "code.pt": "net.py", "record.pt": "run/run.json"}
    for link, target in links.items():
        Path(link).symlink_to(target)
    Path("hard.pt").hardlink_to("blobs.npz")
    before = snapshot(".")
    for output in (*links, "hard.pt", checkpoint, "mine.yaml", "run/space.yaml"):
        assert "input" in run_cli("export", "run", "--output", output, "--force", status=2)
    assert snapshot(".") == before
    for _ in range(2):
        run_cli("export", "run", "--output", "run/beside.pt")


def test_reports_and_figures_are_guarded(space, run_cli):
    run_cli("report", "run", "--figures", "figures")
    figure = next(Path("figures").glob("*.csv"))
    figure.write_text("my numbers")
    assert figure.name in run_cli("report", "run", "--figures", "figures", "--output", "r.html", status=2)
    assert figure.read_text() == "my numbers" and not Path("r.html").exists()
    Path("run/report.html").write_text("my notes")
    for options in ((), ("--output", "run/report.html")):
        assert "--force" in run_cli("report", "run", *options, status=2)
    run_cli("report", "run", "--force")
    assert "my notes" not in Path("run/report.html").read_text()


def test_a_search_keeps_edited_tables_and_its_own_space(space):
    shutil.copytree("run", "copy")
    longer = merged(space, {"search": {"trials": 2}})
    Path("copy/rounds.csv").write_text("with my remarks")
    before = snapshot("copy")
    with pytest.raises(InputError, match=r"rounds\.csv.*--force"):
        search_serially(longer, "copy")
    assert snapshot("copy") == before
    assert len(search_serially(longer, "copy", consent=Consent(force=True)).trials) == 2

    shutil.copy("net.py", "run")
    text = write_space(Path("run/space.yaml"), longer).read_text()
    assert len(search_serially("run/space.yaml", "run").trials) == 2
    assert Path("run/space.yaml").read_text() == text


def test_a_new_run_is_forced_over_neither_inputs_nor_records(tmp_path):
    values, forced = blobs(tmp_path, search={"trials": 1}), Consent(force=True)
    with pytest.raises(InputError, match="which it reads"):
        search_serially(write_space(tmp_path / "space.yaml", values), tmp_path, consent=forced)
    (tmp_path / "finished.json").write_text("[1]")
    with pytest.raises(InputError, match=r"another --out\.$"):
        search_serially(values, tmp_path, consent=forced)
    (tmp_path / "finished.json").unlink()
    assert len(search_serially(values, tmp_path, consent=forced).rounds) == 1


def test_an_output_is_known_by_its_attribute_where_the_record_is_absent(tmp_path, monkeypatch):
    write(tmp_path / "a", b"1")
    if not os.listxattr(tmp_path / "a"):
        pytest.skip("needs a file system with extended attributes")
    for name in ("XDG_STATE_HOME", "TUNE_SR_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    write(tmp_path / "a", b"2")
    assert (tmp_path / "a").read_bytes() == b"2"


def test_without_attributes_either_copy_of_the_record_is_enough(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "setxattr")
    write(tmp_path / "a", b"1")
    for name in ("XDG_STATE_HOME", "TUNE_SR_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
        write(tmp_path / "a", name.encode())
    for name in ("XDG_STATE_HOME", "TUNE_SR_CACHE"):
        shutil.rmtree(tmp_path / name)
    with pytest.raises(InputError, match="--force"):
        write(tmp_path / "a", b"2")


def test_a_copy_of_an_output_and_a_file_that_appears_meanwhile_are_the_users(tmp_path):
    write(tmp_path / "a", b"1")
    with pytest.raises(InputError, match="did not write"):
        write(shutil.copy2(tmp_path / "a", tmp_path / "backup"), b"2")
    with (
        pytest.raises(InputError, match="did not write"),
        Outputs(force=False).writing(tmp_path / "b") as late,
    ):
        late.write_text("ours")
        (tmp_path / "b").write_text("theirs")
    assert (tmp_path / "b").read_text() == "theirs"


def test_a_killed_commands_draft_goes_with_the_next_one_and_a_live_ones_stays(tmp_path):
    program = (
        "import pathlib, sys; from tune_sr.support.drafts import draft_folder\n"
        "with draft_folder(pathlib.Path(sys.argv[1])) as draft:\n"
        "    (draft / 'half').touch(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as other:
        other.stdout.readline()
        write(tmp_path / "a", b"1")
        assert len(os.listdir(tmp_path)) == 2
        other.kill()
    write(tmp_path / "a", b"1")
    assert os.listdir(tmp_path) == ["a"]


def test_an_hls4ml_projects_edited_and_added_files_are_kept(space, run_cli, monkeypatch):
    pytest.importorskip("hls4ml")
    # Building the project takes g++ many seconds, and tests/export/test_fpga.py does that.
    monkeypatch.setattr("tune_sr.export.targets.hls4ml.project.failure_of_bench", lambda *arguments: None)
    for name, widths in (("deep", [4, 4]), ("shallow", [4])):
        model = {"name": "mlp", "widths": widths}
        search_serially(space | {"model": model, "quantization": {"bits": 6}}, name)
    export = ("--format", "hls4ml", "--output", "hls")
    run_cli("export", "deep", *export)
    weights = len(os.listdir("hls/firmware/weights"))
    run_cli("export", "shallow", *export)
    assert len(os.listdir("hls/firmware/weights")) < weights
    for file in (Path("hls/build_prj.tcl"), Path("hls/synthesis.rpt")):
        file.write_text("mine")
        before = snapshot("hls")
        assert file.name in run_cli("export", "deep", *export, status=2)
        assert snapshot("hls") == before
        printed = run_cli("export", "deep", *export, "--force")
    assert Path("hls/build_prj.tcl").read_text() != "mine"
    assert Path("hls/synthesis.rpt").read_text() == "mine" and "synthesis.rpt" in printed
