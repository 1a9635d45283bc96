"""A quantised model as a pipeline of gates, with the NumPy lines that come before and after it."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from alkaid.codegen import RTLModel
from torch import Tensor, nn

from tune_sr.data.loading.events import joined
from tune_sr.data.loading.outputs import outputs_of_events
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import InputError
from tune_sr.export.targets.verilog.estimate import estimate_luts
from tune_sr.export.targets.verilog.lowering import CircuitBuilder, InputField
from tune_sr.export.targets.verilog.signals import logic_of
from tune_sr.graph.capture import capture_shapes
from tune_sr.graph.nodes import Graph, Node, UnsupportedError
from tune_sr.graph.ops import Kind
from tune_sr.graph.passes.constants import fold_constants
from tune_sr.graph.passes.count import positions
from tune_sr.graph.passes.per_event import per_event
from tune_sr.models.network import cell_program, noise_size

_WIDEST_PORT = 32  # A branch of longer whole numbers enters with this many bits.
_USABLE_PERIOD = 0.9  # The rest of a clock period is left for the clock's uncertainty and the registers.
_VIVADO_SCRIPT = "build_vivado_prj.tcl"
MOST_PRODUCTS = 100_000  # They would fill about half of the largest FPGAs.
MOST_VALUES = 20_000


class TooLargeError(InputError):
    """The network is too large to be computed all at once."""


@dataclass(frozen=True)
class Circuit:
    graph: Graph
    output_names: list[str]  # The first output, which the task scores, has an empty name.
    whole_ranges: list[tuple[int, int] | None]  # Each branch of whole numbers has the bounds of its type.
    logic: Any  # It is alkaid's CombLogic.
    inputs: list[InputField]  # They are in the order of the logic's inputs, of which some may be unused.
    results: list[Node]  # The logic returns their elements. They are the graph's outputs, or lead to them.

    @property
    def is_constant(self) -> bool:
        return not any(op.opcode == -1 for op in self.logic.ops)

    @cached_property
    def luts(self) -> float:
        return estimate_luts(self.logic)

    @cached_property
    def used(self) -> list[int]:
        """The places of the inputs that the logic reads."""
        return sorted(op.data[0] for op in self.logic.ops if op.opcode == -1)

    @cached_property
    def prepared_nodes(self) -> list[Node]:
        """The tensors, computed outside the firmware, whose elements it reads."""
        fields = (self.inputs[place] for place in self.used)
        return list(dict.fromkeys(field.element.node for field in fields if field.is_prepared))

    @property
    def preparation(self) -> Graph | None:
        nodes = self.prepared_nodes
        return per_event(Graph.between(self.graph.inputs, nodes)) if nodes else None

    @property
    def finish(self) -> Graph | None:
        is_finished = self.results == list(self.graph.outputs)
        return None if is_finished else per_event(Graph.between(self.results, self.graph.outputs))

    def interpreted(self, inputs: np.ndarray) -> np.ndarray:
        """Run the logic in alkaid's interpreter, on the values of the inputs that it uses."""
        given = np.zeros((len(inputs), len(self.inputs)))
        given[:, self.used] = inputs
        return self.logic.predict(given, n_threads=1) if len(given) else np.zeros((0, self.logic.shape[1]))

    def in_model(self, nodes: Sequence[Node], branches: Sequence[np.ndarray]) -> np.ndarray:
        """Return the elements of these nodes as the model computes them, in a row for each event."""
        given = [torch.tensor(one).to(self.graph.inputs[0].type.dtype) for one in branches]
        results = Graph.between(self.graph.inputs, nodes).run(given)
        return torch.cat([one.reshape(len(given[0]), -1).double() for one in results], 1).numpy()

    def write_sources(self, folder: Path, top: str, language: str, part: str, clock_period: float) -> None:
        """Write the folder `src`, and the script for Vivado."""
        stages = self._stage_of_each(clock_period)  # alkaid cuts where the operations' latencies say.
        ops = [op._replace(latency=stage) for op, stage in zip(self.logic.ops, stages, strict=True)]
        options = {
            "part_name": part,
            "clock_period": clock_period,
            "print_latency": False,
            "ternary_fuse": False,
        }
        with tempfile.TemporaryDirectory() as scratch:
            RTLModel(self.logic._replace(ops=ops), scratch, top, language, max(stages), **options).write()
            (folder / "src").mkdir()
            for path in Path(scratch).glob("src/**/*.*"):
                if path.stem != f"{top}_wrapper":  # It serves only alkaid's own simulation.
                    (folder / "src" / path.name).write_text(_amended(path.read_text()))
            shutil.copyfile(Path(scratch, _VIVADO_SCRIPT), folder / _VIVADO_SCRIPT)

    def _stage_of_each(self, clock_period: float) -> list[int]:
        """Put each operation into the first pipeline stage, counted from one, in whose period it can end."""
        ops, period = self.logic.ops, _USABLE_PERIOD * clock_period
        delays = [op.latency - max((ops[one].latency for one in op.addr), default=0) for op in ops]
        if max(delays) > period:
            raise InputError(
                f"a clock period of {clock_period:g} ns is too short for the network's slowest operation, "
                f"which needs an estimated {max(delays) / _USABLE_PERIOD + 0.05:.1f} ns. Choose a longer one."
            )
        ends: list[tuple[int, float]] = []
        for op, delay in zip(ops, delays, strict=True):
            stage, start = max((ends[one] for one in op.addr), default=(1, 0.0))
            ends.append((stage, start + delay) if start + delay <= period else (stage + 1, delay))
        return [stage for stage, _ in ends]

    def latency_cycles(self, clock_period: float) -> int:
        """Return the clock edges from an input to its output: one for each stage, and one to take it in."""
        return max(self._stage_of_each(clock_period)) + 1


def _amended(source: str) -> str:
    """Adapt one of alkaid's source files to Yosys, and to Verilator 5.006, which knows no WIDTHTRUNC."""
    # Without the attribute, Yosys moves a table beside a register into block RAM, which no budget counts.
    in_logic = source.replace("always @(*) case (in)", 'always @(*) (* rom_style = "logic" *) case (in)')
    return in_logic.replace(" WIDTHTRUNC", " WIDTH")


def whole_number_ranges(summary: DataSummary, lists: Mapping[str, float]) -> list[tuple[int, int] | None]:
    """Return the bounds of each input branch's stored type, or None for a branch of floats."""
    layout, ranges = summary.inputs, list[tuple[int, int] | None]()
    for place in range(len(layout.names)):
        kind = layout.kinds[place] if layout.kinds else "float"
        stored = np.dtype((layout.dtypes and layout.dtypes[place]) or "int32")
        fill = lists.get(layout.names[place], 0)
        if kind not in ("integer", "flag") or fill % 1:
            ranges.append(None)
            continue
        if kind == "flag":
            low, high = 0, 1
        else:
            info = np.iinfo(f"{stored.kind}{min(stored.itemsize, _WIDEST_PORT // 8)}")
            low, high = int(info.min), int(info.max)
        if not low <= fill <= high:
            size = 2 ** int(max(high, -fill - 1, fill)).bit_length()
            low, high = (-size if min(low, fill) < 0 else 0), size - 1
        ranges.append((low, high) if high < 2**_WIDEST_PORT else None)
    return ranges


def checked_graph(model: nn.Module, summary: DataSummary) -> tuple[Graph, list[str]]:
    """Return a deployed model's graph and its outputs' names. Raises TooLargeError for a large one."""
    if cell_program(model) is not None or noise_size(model):
        raise UnsupportedError("a network for each hit cell (as `shares` and `splits` do)")
    names: list[str] = []

    def forward(*parts: Tensor) -> list[Tensor]:
        outputs = outputs_of_events(model, joined(list(parts)))
        names[:] = outputs
        return list(outputs.values())

    dtype = torch.float64 if np.result_type(*summary.input_dtypes) == np.float64 else torch.float32
    graph = fold_constants(capture_shapes(forward, summary.inputs.shapes, dtype))
    if graph.escapes:
        raise UnsupportedError(graph.escapes[0])
    layers = [node for node in graph.layers() if node["weight"].is_constant]
    products = sum(int(node["weight"].value.count_nonzero()) * positions(node) for node in layers)
    values = summary.inputs.size + sum(node.type.size for node in layers)
    if products > MOST_PRODUCTS or values > MOST_VALUES:
        raise TooLargeError(
            f"the network has {products:,.0f} products with nonzero weights in an event, and {values:,} "
            "inputs and results of layers. Verilog and VHDL compute them all at once, and serve up to "
            f"{MOST_PRODUCTS:,} and {MOST_VALUES:,}. Prune it further, or choose a smaller model."
        )
    return graph, names


def circuit_of(model: nn.Module, summary: DataSummary, lists: Mapping[str, float]) -> Circuit:
    """Return the circuit of a deployed model. Raises UnsupportedError unless it would be exact."""
    graph, names = checked_graph(model, summary)
    ranges = whole_number_ranges(summary, lists)
    lowering = CircuitBuilder(
        graph, {node: own for node, own in zip(graph.inputs, ranges, strict=True) if own}
    )
    results = list(dict.fromkeys(one for node in graph.outputs for one in _exact_sources(node, lowering)))
    outputs = [lowering.signal(element) for node in results for element in lowering.elements[node].flat]
    logic = logic_of([field.signal for field in lowering.fields], list(filter(None, outputs)))
    circuit = Circuit(graph, names, ranges, logic, lowering.fields, results)
    _refuse_float32_preparation(circuit)
    return circuit


def _exact_sources(node: Node, lowering: CircuitBuilder) -> list[Node]:
    """Return the node if the firmware can compute it, or else the last such nodes that it comes from."""
    if all(map(lowering.signal, lowering.elements[node].flat)):
        return [node]
    if node.op == "input":
        raise UnsupportedError("outputs that come from its inputs in floating point, without a layer between")
    return [found for one in node.sources if not one.is_constant for found in _exact_sources(one, lowering)]


def _refuse_float32_preparation(circuit: Circuit) -> None:
    """The preparation is computed in float64, which now and then rounds to another step than float32."""
    for node in circuit.prepared_nodes:
        ahead = Graph.between(circuit.graph.inputs, [node]).nodes
        computes = any(one.kind is not Kind.MOVEMENT and one.op not in ("cast", "constant") for one in ahead)
        is_rounded = any(x.element.node is node and not x.element.is_flag for x in circuit.inputs)
        if computes and is_rounded and node.type.dtype is torch.float32:
            raise UnsupportedError("float32 arithmetic ahead of its first layer (as after .float())")
