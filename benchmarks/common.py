"""What the benchmarks share."""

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


def problem_of(space: Any) -> Any:
    from tune_sr.data.pairs import open_pairs
    from tune_sr.prepare import prepare
    from tune_sr.problem import Code
    from tune_sr.spec.space import load_space

    loaded = load_space(space)
    return prepare(loaded, open_pairs(loaded.settings), Code({}))


def trial_of(problem: Any, out: Path, seed: int = 0, **training: Any) -> Any:
    """A trial at the middle of the problem's space, in this process and on one thread."""
    from tune_sr.spec.distributions import values_at
    from tune_sr.spec.space import search_tree
    from tune_sr.store.run import Experiment, Run
    from tune_sr.training.devices import claim
    from tune_sr.training.job import Job, Plan
    from tune_sr.training.trial import Trial

    config = values_at(search_tree(problem.settings, later_round=False), {})
    config["training"] |= training
    return Trial(
        problem,
        Plan(Experiment(Run(out), 0), 1, {}),
        Job(seed, config, seed),
        claim(problem.settings.resources),
    )
