"""Write a firmware's hls4ml project, build it with g++, and compare it with the model."""

import math
import runpy
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import flatten, joined
from tune_sr.errors import InputError, SearchError, require
from tune_sr.export.targets.base import quietly
from tune_sr.export.targets.fpga import DEFAULT_PART, check_device, saturating_events
from tune_sr.export.targets.hls4ml.bench import BenchRows, failure_of_bench, write_bench
from tune_sr.export.targets.hls4ml.firmware import Firmware, firmware_of
from tune_sr.export.targets.hls4ml.layers import HlsLayer
from tune_sr.export.targets.hls4ml.prepare import prepare_script
from tune_sr.export.targets.hls4ml.strategies import BuildPlan, Strategy, plan_build
from tune_sr.export.trained import Trained

_SATURATING_EVENTS = 64
_MOST_PRODUCTS = 2e8  # A check simulates this many, unless a few events take more.


@dataclass(frozen=True)
class Fpga:
    """The flags of this target."""

    part: str = DEFAULT_PART
    clock_period: float | None = None  # It is in ns, and by default that of the run's space.
    reuse_factor: int = 1

    def __post_init__(self) -> None:
        check_device(self.part, self.clock_period)
        if self.reuse_factor < 1:
            raise InputError("--reuse-factor: must be 1 or more.")


def write_projects(trained: Trained, folder: Path, home: Path, device: Fpga) -> list[str]:
    """Write the projects into `folder`, which will be moved to `home`, and return what to tell the user."""
    trained.require_quantized("hls4ml")
    summary, quantization = trained.stored.summary, trained.stored.settings.quantization
    assert quantization is not None
    device = replace(device, clock_period=device.clock_period or quantization.clock_period)
    all_firmware = firmware_of(trained.model.network, summary)
    with quietly():
        require("hls4ml", "hls4ml", "Export to hls4ml")
    if not shutil.which("g++"):
        raise InputError(
            "--format hls4ml checks the project by building it, and g++ was not found. Install it."
        )
    plans = [plan_build(firmware.network, device.reuse_factor) for firmware in all_firmware]
    assert trained.bench is not None
    bench = trained.bench[: max(4, int(_MOST_PRODUCTS / trained.winner.result.macs_dense))]
    bench_rows = saturating_rows = 0
    for number, (firmware, plan) in enumerate(zip(all_firmware, plans, strict=True)):
        own = folder / firmware.name
        _write(firmware, plan, own, device)
        script = prepare_script(firmware.lines, firmware.splitter, summary, trained.description)
        (own / "prepare.py").write_text(script, encoding="utf-8")
        check = _Check(trained, number, firmware, own)
        validation, saturating = check.rows(bench), check.rows(saturating_events(bench, _SATURATING_EVENTS))
        check.run_bench(validation, saturating)
        validation.write(own / "tb_data")
        _send_home(own / "hls4ml_config.yml", home / firmware.name)
        bench_rows += len(validation.inputs)
        saturating_rows += len(saturating.inputs)
    lines = _summary(trained, all_firmware, device, f"{bench_rows:,}", f"{saturating_rows:,}")
    return lines + [line for both in zip(all_firmware, plans, strict=True) for line in _about_reuse(*both)]


def _about_reuse(firmware: Firmware, plan: BuildPlan) -> list[str]:
    """Return a line for each layer that is too large to compute all of its products at once."""
    lines = []
    for layer in firmware.network.layers:
        if (strategy := plan.strategies.get(layer.name)) and strategy.name == "Resource":
            inputs, outputs = layer.matrix_shape
            where = f" of {firmware.name}" if firmware.name else ""
            lines.append(
                f"The layer {layer.name}{where} has {inputs:,} × {outputs:,} weights with its zeros, too "
                "many to multiply at once. It uses the Resource strategy with a reuse factor of "
                f"{strategy.reuse_factor:,}, so each event takes at least that many clock cycles."
            )
    return lines


def _summary(
    trained: Trained, all_firmware: list[Firmware], device: Fpga, bench: str, saturating: str
) -> list[str]:
    summary, what, rows = trained.stored.summary, "an hls4ml project", "validation events"
    if all_firmware[0].splitter:
        what = f"one hls4ml project for each layer ({', '.join(one.name for one in all_firmware)})"
        rows, returned = "hit cells of validation events", "the logits of one hit cell's shares"
    elif all_firmware[0].has_finish:
        returned = "its last layer's sums, which finish() turns into the model's outputs"
    elif summary.classes:
        returned = f"logits for the classes {summary.class_names}"
    else:
        returned = trained.stored.task.describe_outputs(summary)
    return [
        f"It is {what}, for {device.part} with a clock period of {device.clock_period:g} ns and a reuse "
        f"factor of {device.reuse_factor}.",
        f"prepare() in prepare.py turns {summary.inputs} into its input. It returns {returned}.",
        f"Built with g++, it equals the trained model exactly, on {bench} {rows} (the test bench) and "
        f"{saturating} made to saturate.",
        f"It takes an estimated {trained.winner.result.bops:,.0f} bit operations for an event. "
        "Nothing was synthesised.",
    ]


def _write(firmware: Firmware, plan: BuildPlan, folder: Path, device: Fpga) -> None:
    from hls4ml.model import ModelGraph
    from hls4ml.utils.config import create_config

    network, unweighted = firmware.network, Strategy("Latency", device.reuse_factor)
    config = create_config(
        output_dir=str(folder),
        project_name=firmware.project_name,
        backend="Vitis",
        part=device.part,
        clock_period=device.clock_period,
        io_type=plan.io_type,
    )
    config["HLSConfig"] = {
        # With BitExact, hls4ml would choose the types. Only tables that ReLU ignores get this precision.
        "Model": {
            "Precision": "ap_fixed<16,6>",
            "ReuseFactor": device.reuse_factor,
            "Strategy": "Latency",
            "BitExact": False,
            # In a dataflow region, Vitis lets only one layer read a tensor.
            "PipelineStyle": "pipeline" if network.is_unrolled else "auto",
        },
        "LayerName": {
            layer.name: _layer_config(layer, plan.strategies.get(layer.name, unweighted))
            for layer in network.layers
        },
    }
    layers, ports = list(map(_described, network.layers)), [value.layer.name for _, value in network.ports]
    with quietly():
        project = ModelGraph.from_layer_list(config, layers, ports, [network.layers[-1].name])
        project.write()
    write_bench(project)


def _described(layer: HlsLayer) -> dict[str, Any]:
    common = {"name": layer.name, "class_name": layer.kind, "data_format": "channels_last"}
    return common | layer.attributes | ({"inputs": [x.name for x in layer.sources]} if layer.sources else {})


def _layer_config(layer: HlsLayer, strategy: Strategy) -> dict[str, Any]:
    return {
        "Precision": {name: layer.precision(name) for name in layer.types},
        "ReuseFactor": strategy.reuse_factor,
        "Strategy": strategy.name,
    }


def _send_home(path: Path, home: Path) -> None:
    """Name the final folder in the project's configuration, since hls4ml builds it there."""
    import yaml

    config = yaml.safe_load(path.read_bytes())
    path.write_text(yaml.safe_dump(config | {"OutputDir": str(home)}))


class _Check:
    """Compare a project with the model, through its own prepare.py and its own test bench."""

    def __init__(self, trained: Trained, number: int, firmware: Firmware, folder: Path) -> None:
        self._trained, self._number, self._firmware, self._folder = trained, number, firmware, folder
        self._script = runpy.run_path(str(folder / "prepare.py"))

    def rows(self, cells: np.ndarray) -> BenchRows:
        """Return the firmware's inputs for these events, and the outputs that it must give."""
        model, firmware = self._trained.model, self._firmware
        if firmware.splitter is None:  # A user's model may have no answer for a negative energy.
            cells = cells[np.isfinite(self._of_model(model.branches(cells))[0]).all(1)]
        branches = model.branches(cells)
        sums, returned = self._of_model(branches)
        outputs = (sums if firmware.has_finish or firmware.splitter else returned)[:, firmware.network.order]
        with np.errstate(all="ignore"):
            inputs = self._script["prepare"](dict(zip(model.input_names, branches, strict=True)))
            finished = None if firmware.splitter else self._script["finish"](outputs)
        ports = inputs if isinstance(inputs, list) else [inputs]
        if finished is not None:
            is_close = np.isclose(finished, returned, rtol=1e-4, atol=1e-5).all(1)
            if (~is_close & np.isfinite(returned).all(1)).any():
                raise self._difference("finish() does not return the model's outputs")
        return BenchRows(
            np.hstack([port.reshape(len(port), math.prod(port.shape[1:])) for port in ports]), outputs
        )

    def run_bench(self, *parts: BenchRows) -> None:
        """Raise SearchError unless the firmware gives exactly these outputs."""
        rows = BenchRows(np.vstack([one.inputs for one in parts]), np.vstack([one.outputs for one in parts]))
        with tempfile.TemporaryDirectory() as scratch:
            failure = failure_of_bench(self._folder, self._firmware.project_name, rows, Path(scratch))
        if failure:
            raise self._difference(failure)

    def _difference(self, detail: str) -> SearchError:
        return SearchError(
            f"the hls4ml project of {self._trained.winner.experiment.title} differs from the trained model. "
            f"{detail}. Nothing was written."
        )

    @torch.no_grad()
    def _of_model(self, branches: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return what the firmware's last layer gives in the model, and what the model returns."""
        assert self._trained.compressed.grids is not None
        sites = [layer["site"] for layer in self._trained.compressed.grids["layers"]]
        starts = [place for place, site in enumerate(sites) if site["is_first"]]
        last = sites[[*starts[1:], 0][self._number] - 1 if self._firmware.splitter else -1]
        model, seen = self._trained.model.network, list[Tensor]()
        with model.get_submodule(last["norm_after"] or last["layer"]).register_forward_hook(
            lambda module, inputs, output: seen.append(output.clone())
        ):
            returned = call(model, joined([torch.tensor(branch) for branch in branches]))
        return flatten(seen[-1]).numpy(), flatten(returned).numpy()
