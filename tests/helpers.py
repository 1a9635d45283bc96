"""What the tests share: small spaces, and ways to run them with and without Ray."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import tune_sr
from tune_sr.backends.serial import SerialBackend
from tune_sr.cli.progress import Terminal
from tune_sr.compression.carryover import Probe, pruned
from tune_sr.compression.state import CompressedModel
from tune_sr.spec.settings import Pruning
from tune_sr.store.code import UserCode, find_code
from tune_sr.store.run import Run
from tune_sr.study.checks.prepare import prepare
from tune_sr.study.launch import launch
from tune_sr.study.opening import open_data
from tune_sr.study.space import load_space

ROOT = Path(__file__).parent.parent
FORMS = ROOT / "tests" / "data" / "forms"
SINGLES = ROOT / "search_spaces" / "data" / "singles.root"
COMMAND = [sys.executable, "-m", "tune_sr"]


def merged(base, changes):
    """Sections are merged one level deep."""
    result = copy.deepcopy(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = result[key] | value if both else value
    return result


def showers(**changes):
    """A search of a few seconds on 40 real pairs."""
    base = {
        "task": "super_resolution",
        "data": {"inputs": str(FORMS / "clean_lr.root"), "targets": str(FORMS / "clean_hr.root")},
        "model": {"width": 8},
        "training": {"epochs": 2, "batch_size": 8},
        "search": {"trials": 2, "concurrency": 1},
    }
    return merged(base, changes)


def blobs(folder, events=120, **changes):
    """A classification of 6×6 images by their bright row, with the label codes −5, 22 and 211."""
    generator = np.random.default_rng(0)
    kind = generator.integers(3, size=events)
    images = generator.random((events, 1, 6, 6), dtype=np.float32)
    images[np.arange(events), 0, 2 * kind] += 1.5
    if not (folder / "blobs.npz").exists():
        np.savez(folder / "blobs.npz", images=images, labels=np.array([-5, 22, 211])[kind])
    base = {
        "task": "classification",
        "data": {"inputs": str(folder / "blobs.npz"), "targets": str(folder / "blobs.npz")},
        "training": {"epochs": 2, "batch_size": 16, "lr": 0.01},
        "search": {"concurrency": 1},
    }
    return merged(base, changes)


def write_space(path, values):
    path.write_text(json.dumps(values, indent=1))
    return path


def problem_of(values):
    space = load_space(values)
    code = UserCode(find_code(space))
    return prepare(space, open_data(space, code), code)[0]


def splits_of(values):
    return problem_of(values).open_splits()


def prune(model, keep, example, say=print, **settings):
    """`model` is a module, or a CompressedModel that is pruned further."""
    compressed = model if isinstance(model, CompressedModel) else CompressedModel(model)
    return pruned(compressed, keep, Pruning(rounds=1, **settings), Probe(example, lambda model: {}, say))


class Interrupted(KeyboardInterrupt):
    pass


def search_serially(space, out, *, stop_after=None, reports=None, publish=False, consent=None):
    """A whole launch, with its trials run in this process. It is cut off after `stop_after` reports.

    Timing the exports and drawing the report take most of a small search's time, and need `publish`.
    """
    reports = [] if reports is None else reports

    def note(report):
        if len(reports) == stop_after:
            raise Interrupted
        reports.append(report)

    with Terminal() as terminal:
        launch(load_space(space), Run(out), SerialBackend(note), terminal, publish=publish, consent=consent)
    return tune_sr.load(out)


def command(*arguments, status=0, timeout=300, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def assert_same_run(first, second):
    """Equal tables, times and nodes aside, and equal weights."""
    for name in ("rounds", "trials", "epochs"):
        tables = [getattr(one, name).filter(regex=r"^(?!node|latency|.*seconds)") for one in (first, second)]
        pd.testing.assert_frame_equal(*tables, check_exact=True)
    for number in first.rounds["round"]:
        torch.testing.assert_close(
            first.model(number).state_dict(), second.model(number).state_dict(), rtol=0, atol=0
        )


def misplaced_energy(model, split):
    inputs, truth = split.take(np.arange(len(split)))
    with torch.no_grad():
        return float((model(inputs) - truth).double().abs().sum() / (2 * truth.double().abs().sum()))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
