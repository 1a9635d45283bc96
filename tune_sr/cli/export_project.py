"""`export --format hls4ml`."""

import re
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

from tune_sr.cli.output import make_folder_for
from tune_sr.errors import InputError, printable
from tune_sr.export.hls.prepare import SIGNATURE
from tune_sr.export.hls.project import Device, Project, write_projects
from tune_sr.export.trained import Trained

DEFAULT = Device(part="xcvu13p-flga2577-2-e", clock_period=5.0, reuse_factor=1)
_BUILT = (".so", ".pyc")  # what reopening a project leaves in it


def export_project(trained: Trained, arguments: Namespace) -> None:
    device = _device(arguments)
    if "://" in arguments.output:
        raise InputError(f"--output {arguments.output}: name a local folder.")
    home = Path(arguments.output).expanduser().resolve()
    _refuse_a_strangers(home)
    trained.require_quantized("hls4ml")
    make_folder_for(home)
    with tempfile.TemporaryDirectory(prefix=".tune_sr-", dir=home.parent) as scratch:
        folder = Path(scratch) / "new"
        projects = write_projects(trained, folder, home, device)
        _refuse_to_lose(home, folder)
        if home.exists():
            shutil.copytree(folder, home, dirs_exist_ok=True)
        else:
            folder.rename(home)
    print(printable("\n".join(_summary(trained, projects, arguments.output, device))))


def _device(arguments: Namespace) -> Device:
    given = {name: getattr(arguments, name) for name in vars(DEFAULT)}
    device = Device(**vars(DEFAULT) | {name: value for name, value in given.items() if value is not None})
    if not re.fullmatch(r"\w[\w.-]*", device.part, re.ASCII):  # it goes into a Tcl script
        raise InputError(f"--part {device.part!r}: give the FPGA's part number, such as {DEFAULT.part}.")
    if not 0 < device.clock_period < float("inf"):
        raise InputError("--clock-period: give the period in ns, above zero.")
    if device.reuse_factor < 1:
        raise InputError("--reuse-factor: must be 1 or more.")
    return device


def _refuse_a_strangers(home: Path) -> None:
    if home.exists() and not home.is_dir():
        raise InputError(f"--output {home}: is a file. An hls4ml project is a folder.")
    if home.exists() and any(home.iterdir()):
        scripts = [*home.glob("prepare.py"), *home.glob("*/prepare.py")]
        if not any(script.read_bytes().startswith(SIGNATURE.encode()) for script in scripts):
            raise InputError(f"--output {home}: holds files that tune-sr did not write. Choose a new folder.")


def _refuse_to_lose(home: Path, new: Path) -> None:
    """Another network's weights and synthesis reports must not stay beside this one, nor be deleted."""
    for path in home.rglob("*"):
        if path.is_file() and path.suffix not in _BUILT and not (new / path.relative_to(home)).exists():
            raise InputError(
                f"--output {home}: holds {path.relative_to(home)}, which is no part of this export. "
                "Nothing was changed. Choose a new folder, or remove that one."
            )


def _summary(trained: Trained, projects: list[Project], output: str, device: Device) -> list[str]:
    stored, result, firmware = trained.stored, trained.winner.result, projects[0].firmware
    what = "an hls4ml project"
    if firmware.splitter:
        what = f"one hls4ml project for each layer ({', '.join(one.firmware.name for one in projects)})"
        rows, returned = "lit cells of validation events", "the logits of one lit cell's shares"
    elif firmware.finish:
        rows, returned = (
            "validation events",
            "its last layer's sums, which finish() turns into the model's outputs",
        )
    elif stored.summary.classes:
        rows, returned = "validation events", f"logits for the classes {stored.summary.class_names}"
    else:
        rows, returned = "validation events", stored.task.describe_outputs(stored.summary)
    bench, saturating = sum(one.bench_rows for one in projects), sum(one.saturating_rows for one in projects)
    return [
        f"Wrote round {trained.winner.experiment.round} to {output}: {what}, for {device.part} with a clock "
        f"period of {device.clock_period:g} ns and a reuse factor of {device.reuse_factor}.",
        f"prepare() in prepare.py turns {stored.summary.inputs} into its input. It returns {returned}.",
        f"Built with g++, it equals the trained model exactly, on {bench:,} {rows} (the test bench) and "
        f"{saturating:,} made to saturate.",
        f"It takes an estimated {result.bops:,.0f} bit operations for an event. Nothing was synthesised.",
    ]
