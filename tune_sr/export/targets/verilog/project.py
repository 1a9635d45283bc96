"""Write the folder of a Verilog or VHDL export, and compare what it computes with the model."""

import re
import runpy
import shutil
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import InputError, SearchError
from tune_sr.export.targets.fpga import DEFAULT_PART, check_device
from tune_sr.export.targets.verilog.design import Design, design_of
from tune_sr.export.trained import Trained

_LANGUAGES = {"verilog": "Verilog", "vhdl": "VHDL"}
_SIMULATORS = {"verilog": ("verilator", "c++"), "vhdl": ("verilator", "c++", "ghdl")}


@dataclass(frozen=True)
class Clocking:
    """The flags of this target."""

    part: str = DEFAULT_PART
    clock_period: float | None = None  # It is in ns, and by default that of the run's space.

    def __post_init__(self) -> None:
        check_device(self.part, self.clock_period)


def write_project(language: str, trained: Trained, folder: Path, home: Path, flags: Clocking) -> list[str]:
    """Write the project into `folder`, which will be moved to `home`, and return what to tell the user."""
    trained.require_quantized(language)
    settings, title = trained.stored.settings, trained.winner.experiment.title
    assert settings.quantization is not None and trained.bench is not None
    design = design_of(trained.reference.network, trained.stored.summary, settings.data)
    circuit, period = design.circuit, flags.clock_period or settings.quantization.clock_period
    if circuit.is_constant:
        raise InputError(f"the outputs of {title} depend on no input. Choose a larger round with --round.")
    facts: dict[str, Any] = {
        "top": module_name(home.name),
        "language": _LANGUAGES[language],
        "latency": circuit.latency_cycles(period),
        "period": period,
        "part": flags.part,
        "luts": circuit.luts,
        "description": trained.description,
    }
    circuit.write_sources(folder, facts["top"], language, flags.part, period)
    (folder / "sim").mkdir()
    for name in ("simulate.py", "README.md", "sim/testbench.v", "sim/main.cpp"):
        (folder / name).write_text(design.rendered(Path(name).name, facts), encoding="utf-8")
    script = runpy.run_path(str(folder / "simulate.py"))
    benches = design.compared(script, trained.bench)
    for kind, bench in benches.items():
        if bench.wrong:
            raise SearchError(
                f"the firmware of {title} differs from the trained model in {bench.wrong} of "
                f"{len(bench.inputs)} {kind}. Nothing was written."
            )
    np.savetxt(folder / "sim/inputs.txt", np.vstack([one.inputs for one in benches.values()]), fmt="%d")
    np.savetxt(folder / "sim/expected.txt", np.vstack([one.outputs for one in benches.values()]), fmt="%d")
    lines = _about_ports(design, trained.stored.summary, facts)
    events = " and ".join(f"{len(bench.inputs):,} {kind}" for kind, bench in benches.items())
    if lacking := [name for name in _SIMULATORS[language] if not shutil.which(name)]:
        lines.append(f"In alkaid's interpreter, it equals the trained model exactly, on {events}.")
        lines.append(f"The sources were not simulated, since this machine lacks {' and '.join(lacking)}.")
    else:
        try:
            script["run_test_bench"]()
        except RuntimeError as error:
            raise SearchError(
                f"the firmware of {title} failed in Verilator. Nothing was written.\n{error}"
            ) from None
        lines.append(
            f"In alkaid's interpreter and in Verilator, it equals the trained model exactly, on {events}."
        )
    return [
        *lines,
        f"Yosys will make about {circuit.luts:,.0f} look-up tables of it. A vendor's tool will differ.",
    ]


def module_name(folder: str) -> str:
    """Return the folder's name, changed only as far as both languages and alkaid's own modules require."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", folder).strip("_")
    reserved = (resources.files(__package__) / "templates" / "reserved_words.txt").read_text().split()
    is_taken = name.lower() in reserved or re.fullmatch(r"logic\d+|", name.lower())
    return f"network_{name}".rstrip("_") if is_taken or name[0].isdigit() else name


def _about_ports(design: Design, summary: DataSummary, facts: dict[str, Any]) -> list[str]:
    prepared = sum(one.is_prepared for one in design.ports.inputs)
    lines = [
        f"The {facts['language']} module {facts['top']} takes an event in each cycle of "
        f"{facts['period']:g} ns, and answers after {facts['latency']} cycles. README.md lists its ports."
    ]
    if prepared:
        lines.append(
            f"Of its {len(design.ports.inputs)} inputs, {prepared} must be computed and rounded ahead of the "
            "firmware, as prepare() in simulate.py does."
        )
    else:
        lines.append(f"It takes the raw whole numbers of {summary.inputs}.")
    returned = f"logits for the classes {summary.class_names}" if summary.classes else str(summary.targets)
    if design.ports.after:
        returned = "its last layer's sums, which finish() in simulate.py turns into the outputs"
    return [*lines, f"It returns {returned}."]
