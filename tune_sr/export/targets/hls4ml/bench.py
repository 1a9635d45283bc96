"""Write a project's test bench, and run it with g++. hls4ml's own passes whatever the firmware computes."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tune_sr.errors import SearchError
from tune_sr.export.targets.base import templates_of


@dataclass(frozen=True)
class BenchRows:
    """The firmware's inputs, and the outputs that the model gives for them. Each row is one event."""

    inputs: np.ndarray
    outputs: np.ndarray

    def write(self, folder: Path) -> None:
        np.savetxt(folder / "tb_input_features.dat", self.inputs, fmt="%.17g")
        np.savetxt(folder / "tb_output_predictions.dat", self.outputs, fmt="%.17g")


def write_bench(project: Any) -> None:
    """Replace the test bench of an hls4ml `ModelGraph` that has been written."""
    name, config = project.config.get_project_name(), project.config
    *inputs, output = (
        {"name": one.name, "type": one.type.name, "size": one.size(), "definition": one.definition_cpp()}
        for one in (*project.get_input_variables(), *project.get_output_variables())
    )
    streams = config.get_config_value("IOType") == "io_stream"
    template = templates_of(__package__).get_template("test.cpp.jinja")
    source = template.render(name=name, inputs=inputs, output=output, streams=streams)
    Path(config.get_output_dir(), f"{name}_test.cpp").write_text(source, encoding="utf-8")


def failure_of_bench(project: Path, name: str, rows: BenchRows, scratch: Path) -> str | None:
    """Build the project's test bench and run it on these rows. Return what it printed if it fails."""
    program = scratch / "bench"
    flags = ["-std=c++14", "-O1", "-w", "-Ifirmware/ap_types", '-DWEIGHTS_DIR="firmware/weights"']
    # One translation unit reads hls4ml's long headers once, which nearly halves the time.
    sources = ["-include", f"firmware/{name}.cpp", f"{name}_test.cpp"]
    built = _run(["g++", *flags, *sources, "-o", program], project)
    if built.returncode:
        errors = [line for line in built.stdout.splitlines() if "error" in line]
        raise SearchError(
            f"g++ could not build the hls4ml project: {' '.join(errors[:1])}. Nothing was written."
        )
    rows.write(scratch)
    ran = _run([program, scratch], project)
    return ". ".join(ran.stdout.splitlines()[-2:]) or "It crashed" if ran.returncode else None


def _run(command: list[Any], folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
