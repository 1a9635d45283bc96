"""What the benchmarks share."""

import contextlib
import io
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from ruamel.yaml import YAML

ROOT = Path(__file__).resolve().parent.parent
SPACES = ROOT / "search_spaces"
FASHION = Path("/usr/share/datasets/fashion-mnist")
PAIRS = {
    "inputs": str(ROOT / "benchmarks/data/pairs_lr.root"),
    "targets": str(ROOT / "benchmarks/data/pairs_hr.root"),
}
SAMPLE = {
    "inputs": str(ROOT / "tune_sr/sample/sample_lr.root"),
    "targets": str(ROOT / "tune_sr/sample/sample_hr.root"),
}
TINY = {
    "inputs": str(ROOT / "tests/data/forms/clean_lr.root"),
    "targets": str(ROOT / "tests/data/forms/clean_hr.root"),
}
ON_PAIRS = [f"--set=data.{side}.files={path}" for side, path in PAIRS.items()]
SEARCH = [sys.executable, "-m", "tune_sr", "search"]


def write_space(path: Path, values: dict[str, Any]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    YAML(typ="safe").dump({"task": "super_resolution"} | values, path)
    return path


def timed(command: Sequence[Any], **options: Any) -> tuple[float, str]:
    """The wall-clock seconds of a whole process, and what it printed."""
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return time.perf_counter() - started, done.stdout


def show(rows: Any) -> None:
    print(pd.DataFrame(rows).to_string(index=False, float_format=lambda value: f"{value:.4g}"), flush=True)


def search_serially(space: Any, out: Path, backend: Any = None) -> Any:
    """In this process, in silence, and without a report."""
    import tune_sr
    from tune_sr.backends.serial import SerialBackend
    from tune_sr.cli.progress import Terminal
    from tune_sr.store.run import Run
    from tune_sr.study.launch import launch
    from tune_sr.study.space import load_space

    with contextlib.redirect_stdout(io.StringIO()), Terminal() as terminal:
        launch(load_space(space), Run(out), backend or SerialBackend(), terminal, publish=False)
    return tune_sr.load(out)


def problem_of(space: Any) -> Any:
    from tune_sr.store.code import UserCode
    from tune_sr.study.checks.prepare import prepare
    from tune_sr.study.opening import open_data
    from tune_sr.study.space import load_space

    loaded = load_space(space)
    return prepare(loaded, open_data(loaded, UserCode({})), UserCode({}))[0]


def job_of(problem: Any, seed: int = 0, **training: Any) -> Any:
    """At the middle of the problem's space."""
    from tune_sr.spec.space import search_tree
    from tune_sr.spec.training import Training
    from tune_sr.study.search.plan import config_at
    from tune_sr.training.job import Job

    config = config_at(search_tree(problem.settings, 0), {})
    return Job(seed, config.model, Training(**config.training | training), seed, widths=config.widths)


def trial_of(problem: Any, out: Path, **training: Any) -> Any:
    """In this process and on one thread."""
    from tune_sr.compression.carryover import KEEP_MASKS
    from tune_sr.store.run import Experiment, Run
    from tune_sr.training.job import Start
    from tune_sr.training.worker import begin_trial, set_up

    start = Start(Experiment(Run(out), 0), methods=KEEP_MASKS)
    return begin_trial(problem, set_up(problem), start, job_of(problem, **training))
