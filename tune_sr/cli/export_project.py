"""`export --format hls4ml`."""

import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from tune_sr.cli.output import Outputs, files_in, is_own_output
from tune_sr.errors import InputError, listing, printable
from tune_sr.export.hls.project import Device, Project, write_projects
from tune_sr.export.trained import Trained
from tune_sr.store import own

DEFAULT = Device(part="xcvu13p-flga2577-2-e", clock_period=5.0, reuse_factor=1)
_BUILT = (".so", ".pyc")  # what reopening a project leaves in it


def export_project(trained: Trained, arguments: Namespace, outputs: Outputs) -> None:
    device = _device(arguments)
    if "://" in arguments.output:
        raise InputError(f"--output {arguments.output}: name a local folder.")
    home = Path(arguments.output).expanduser().resolve()
    _refuse_a_strangers(home, outputs)
    trained.require_quantized("hls4ml")
    with outputs.writing_into(home) as draft:
        projects = write_projects(trained, draft, home, device)
        written = {home / path.relative_to(draft) for path in files_in(draft)}
        for path in written:
            own.remember(f"project {home}", str(path))
    for path in set(files_in(home)) - written:
        if own.is_remembered(f"project {home}", str(path)) and is_own_output(path):
            path.unlink()  # such as the weights of a layer that this network lacks
    lines = _summary(trained, projects, arguments.output, device)
    if kept := [path.relative_to(home) for path in _strangers(home) if path not in written]:
        lines.append(f"These files are no part of this export, and were kept: {listing(kept, 5)}.")
    print(printable("\n".join(lines)))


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


def _refuse_a_strangers(home: Path, outputs: Outputs) -> None:
    """Refuse added files too: synthesis reports of another network would seem to be of this one."""
    if home.exists() and not home.is_dir():
        raise InputError(f"--output {home}: is a file. An hls4ml project is a folder.")
    if not outputs.force and (path := next(_strangers(home), None)):
        raise InputError(
            f"--output {home}: holds {path.relative_to(home)}, which tune-sr did not write, or which was "
            "edited since. Nothing was changed. Choose a new folder, or pass --force to replace the "
            "project's files and keep the others."
        )


def _strangers(home: Path) -> Iterator[Path]:
    return (path for path in files_in(home) if path.suffix not in _BUILT and not is_own_output(path))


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
