import subprocess
import sys

import numpy as np
import pytest
from helpers import FORMS, SINGLES, blobs, showers, write_space

import tune_sr
from tune_sr.study.space import load_space


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("files", "inputs", "targets"),
    [
        (["clean_hr.root", "clean_lr.root"], "clean_lr.root", ["clean_hr.root"]),
        (["one_file.root"], "one_file.root", ["one_file.root"]),
        (
            ["parts/*.root", "nested_vector_lr.root"],
            "nested_vector_lr.root",
            ["hr_1.root", "hr_3.root", "hr_10.root"],
        ),
        (
            ["upsampled_lr.root", "folder_and_cycles_hr.root"],
            "upsampled_lr.root",
            ["folder_and_cycles_hr.root"],
        ),
        (["upsampled_lr.root", "clean_hr.root"], "upsampled_lr.root", ["clean_hr.root"]),
        (["noisy_lr.root", "double_hr.root"], "noisy_lr.root", ["double_hr.root"]),
        (["clean_hr.root"], None, ["clean_hr.root"]),
    ],
)
def test_init_writes_a_space_that_passes_check(run_cli, files, inputs, targets):
    printed = run_cli("init", *(FORMS / name for name in files))
    assert "40 events" in printed and "cell_Energy[6][64][64]" in printed and "occupancy" in printed
    data = load_space("space.yaml").settings.data
    assert [path.rpartition("/")[2] for path in data.targets.files] == targets
    assert data.inputs.files == ([str(FORMS / inputs)] if inputs else None)
    assert "ready" in run_cli("check", "space.yaml")


def test_init_finds_labels(run_cli, tmp_path):
    assert "Labels pdg: 22, 111, 211" in run_cli("init", SINGLES)
    (tmp_path / "space.yaml").unlink()
    np.save("é: #x.npy", np.ones((20, 3, 3)))
    np.save("y.npy", np.arange(20) % 2)
    run_cli("init", "y.npy", "é: #x.npy")
    assert tune_sr.dataset("space.yaml")[3][1] == 1


def test_init_never_overwrites_and_writes_nothing_for_bad_files(run_cli, tmp_path):
    assert "39" in run_cli("init", FORMS / "bad_short_lr.root", FORMS / "clean_hr.root", status=2)
    assert "shape" in run_cli("init", FORMS / "clean_lr.root", FORMS / "flat_vector_hr.root", status=2)
    assert "hit lists" in run_cli("init", FORMS / "clean_lr.root", FORMS / "hit_list_hr.root", status=2)
    assert not list(tmp_path.iterdir())
    (tmp_path / "space.yaml").write_text("mine")
    assert "exists already" in run_cli("init", status=2)
    assert (tmp_path / "space.yaml").read_text() == "mine"


def test_check_counts_weights_and_trials_and_writes_nothing(run_cli, tmp_path):
    space = blobs(
        tmp_path,
        model={"widths": [10]},
        pruning={"rounds": 2, "trials": 3},
        controls=["reinit"],
        replicates=2,
    )
    printed = run_cli("check", write_space(tmp_path / "s.yaml", space))
    assert (
        "403 parameters, 390 prunable weights" in printed
        and "26 trials in 3 rounds" in printed
        and "estimated" in printed
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["blobs.npz", "s.yaml"]


@pytest.mark.parametrize(
    "out",
    ["s3://key:hunter2@bucket/run", "s3://key:hunter2/x@bucket/run", "s3://bucket/run?secret_key=hunter2"],
)
def test_credentials_in_a_uri_are_refused_unrepeated(run_cli, tmp_path, out):
    assert "hunter2" not in run_cli(
        "search", write_space(tmp_path / "s.yaml", showers()), "--out", out, status=2
    )


@pytest.mark.parametrize(
    "arguments", [["compare", "nowhere"], ["check", "nothing.yaml"], ["check", "."], ["init", "no.root"]]
)
def test_a_missing_file_exits_2(run_cli, arguments):
    assert run_cli(*arguments, status=2).startswith("error: ")


def without(modules, program, *arguments):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"
    done = subprocess.run(
        [sys.executable, "-c", blocked + program, *map(str, arguments)], capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


CLI = "from tune_sr.cli.main import main; sys.exit(main(sys.argv[1:]))"


def test_help_imports_nothing_heavy():
    status, printed = without(["ray", "torch", "numpy", "pandas", "pydantic"], CLI, "--help")
    assert status == 0 and "search" in printed


def test_tables_and_reports_need_neither_ray_nor_torch(shower_run):
    assert without(["ray", "torch"], CLI, "report", shower_run[1], "--output", "r.html") == (
        0,
        "Wrote r.html\n",
    )


def test_training_and_export_need_no_ray_and_extras_say_what_to_install(shower_run, tmp_path):
    assert without(["ray"], CLI, "check", write_space(tmp_path / "s.yaml", showers()))[0] == 0
    status, printed = without(["ray", "onnx"], CLI, "export", shower_run[1], "--output", "m.onnx")
    assert status == 2 and '".[onnx]"' in printed
