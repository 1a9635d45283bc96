"""A model's circuit with its ports: render the files that go with it, and compare it with the model."""

import copy
import importlib
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from tune_sr.compression.weights import LAYERS
from tune_sr.data.loading.calling import typed
from tune_sr.data.loading.outputs import outputs_of_events
from tune_sr.data.selection.shapes import padded_length
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import InputError, require
from tune_sr.export.targets.base import templates_of
from tune_sr.export.targets.fpga import saturating_events
from tune_sr.export.targets.numpy_writer import literal
from tune_sr.export.targets.verilog.ports import PortLayout
from tune_sr.graph.nodes import UnsupportedError
from tune_sr.spec.data import Data

if TYPE_CHECKING:
    from tune_sr.export.targets.verilog.circuit import Circuit

_ADVICE = (
    "which the Verilog and VHDL exports cannot compute exactly. docs/verilog.md lists what they support."
)
_SATURATING_EVENTS = 500
_WEIGHTS_IN_A_DRY_RUN = 2  # Each unit keeps this many.


@dataclass(frozen=True)
class PortRows:
    """The whole numbers in the fields of the two ports, in a row for each event."""

    inputs: np.ndarray
    outputs: np.ndarray
    wrong: int  # So many events differ from the model.


@dataclass(frozen=True)
class Design:
    model: nn.Module
    summary: DataSummary
    lists: Mapping[str, float]  # These branches are padded, each with this value.
    circuit: "Circuit"
    ports: PortLayout

    def rendered(self, template: str, facts: Mapping[str, Any]) -> str:
        environment, layout = templates_of(__package__), self.summary.inputs
        environment.filters["literal"] = literal
        environment.filters["text"] = lambda text: re.sub(r"[^\w ,.…\[\]/+-]", "?", str(text))
        kinds = zip(layout.shapes, self.summary.input_dtypes, strict=True)
        inputs = [(x.name, x.column, x.step, x.low, x.high, x.is_prepared) for x in self.ports.inputs]
        values = {"branches": dict(zip(layout.names, kinds, strict=True)), "inputs": inputs}
        return environment.get_template(f"{template}.jinja").render(vars(self) | values | dict(facts))

    def compared(self, script: Mapping[str, Any], events: np.ndarray) -> dict[str, PortRows]:
        """Run simulate.py's functions around alkaid's interpreter, on these events and saturating ones."""
        saturating = self.summary.inputs.branches(saturating_events(events, _SATURATING_EVENTS))
        for branch, bounds in zip(saturating, self.circuit.whole_ranges, strict=True):
            if bounds:  # A float32 would round the largest 32-bit number up, and so out of its type.
                branch[:] = branch.round().clip(bounds[0], bounds[1] - (bounds[1] >> 23))
        made = np.hstack([branch.reshape(len(branch), -1) for branch in saturating])
        return {
            "validation events": self._rows(script, events),
            "events made to saturate": self._rows(script, made),
        }

    @torch.no_grad()
    def _rows(self, script: Mapping[str, Any], cells: np.ndarray) -> PortRows:
        layout, ports = self.summary.inputs, self.ports
        returned = outputs_of_events(self.model, typed(self.summary, torch.tensor(cells))).values()
        wanted = torch.cat([part.reshape(len(cells), -1).double() for part in returned], 1).numpy()
        is_defined = np.isfinite(wanted).all(1)  # A user's model may have no answer for a negative energy.
        if prepared := self.circuit.prepared_nodes:
            is_defined &= ~np.isnan(self.circuit.in_model(prepared, layout.branches(cells))).any(1)
        branches, wanted = [branch[is_defined] for branch in layout.branches(cells)], wanted[is_defined]
        with np.errstate(all="ignore"):
            inputs = script["prepare"](dict(zip(layout.names, branches, strict=True)))
            results = self.circuit.interpreted(inputs * [one.step for one in ports.inputs])
            outputs = np.rint(results / [one.step for one in ports.outputs]).astype(np.int64)
            found = script["finish"](outputs)
        if ports.after:  # The firmware's own results must be exact, and what follows them close.
            is_close = np.isclose(found, wanted, rtol=1e-4, atol=1e-5).all(1)
            is_right = is_close & (results == self.circuit.in_model(self.circuit.results, branches)).all(1)
        else:
            is_right = (found == wanted).all(1)
        return PortRows(inputs, outputs, int((~is_right).sum()))


@contextmanager
def circuits() -> Iterator[ModuleType]:
    """Yield the module `circuit`, which needs alkaid, and add this target's advice to what it refuses."""
    require("alkaid", "rtl", "Export to Verilog or VHDL, and its count of look-up tables,")
    try:
        yield importlib.import_module(f"{__package__}.circuit")
    except UnsupportedError as error:
        raise UnsupportedError(error.what, _ADVICE) from None


def padded_lists(summary: DataSummary, data: Data) -> dict[str, float]:
    """Return the input branches that are lists, each with the value that pads it."""
    source, layout = data.inputs, summary.inputs
    shapes = zip(layout.names, layout.shapes, strict=True) if source else ()
    return {
        name: source.fill for name, shape in shapes if source and padded_length(source, name) == shape[0] > 1
    }


def design_of(model: nn.Module, summary: DataSummary, data: Data) -> Design:
    """Return the design of a deployed model. Raises InputError if it has none, or if alkaid is missing."""
    lists = padded_lists(summary, data)
    with circuits() as module:
        circuit = module.circuit_of(model, summary, lists)
        return Design(model, summary, lists, circuit, PortLayout(circuit, summary))


def gate_costs(model: nn.Module, summary: DataSummary, data: Data, period: float) -> dict[str, float]:
    """Return the estimated look-up tables of a deployed model, and its latency in cycles of this period."""
    with circuits() as module:
        circuit = module.circuit_of(model, summary, padded_lists(summary, data))
    return {"luts": circuit.luts, "latency_cycles": float(circuit.latency_cycles(period))}


def share_of_luts(summary: DataSummary, lists: Mapping[str, float], budget: float, model: nn.Module) -> float:
    """Return the share of a budget in look-up tables that a deployed model takes, or NaN if it is refused."""
    try:
        with circuits() as module:
            return float(module.circuit_of(model, summary, lists).luts / budget)
    except InputError:
        return math.nan


@torch.no_grad()
def dry_run(
    model: nn.Module,
    summary: DataSummary,
    data: Data,
    events: np.ndarray,
    period: float,
    *,
    will_shrink: bool,
) -> None:
    """Raise InputError unless a deployed model can be exported. To be quick, it drops most of the weights."""
    if not will_shrink:
        with circuits() as module:
            module.checked_graph(model, summary)
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, LAYERS):
            sizes = layer.weight.abs().flatten(1)
            ranks = sizes.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
            layer.weight.mul_(ranks.view_as(layer.weight) < _WEIGHTS_IN_A_DRY_RUN)
    design = design_of(model, summary, data)
    facts = {"top": "", "language": "Verilog", "latency": design.circuit.latency_cycles(period)}
    script: dict[str, Any] = {"__name__": "simulate", "__file__": "simulate.py"}
    exec(design.rendered("simulate.py", facts), script)
    if any(bench.wrong for bench in design.compared(script, events).values()):
        raise UnsupportedError("sums that floating point rounds, or an operation across a batch", _ADVICE)
