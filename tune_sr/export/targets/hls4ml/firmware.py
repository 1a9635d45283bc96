"""Split a quantised model into what the FPGA computes, and what comes before and after."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import joined
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.export.targets.hls4ml.network import HlsNetwork
from tune_sr.export.targets.hls4ml.prepare import NumpyLines
from tune_sr.graph.capture import capture_shapes
from tune_sr.graph.nodes import Graph, Node, UnsupportedError
from tune_sr.graph.ops import Kind
from tune_sr.graph.passes import simplify
from tune_sr.graph.passes.constants import fold_constants
from tune_sr.graph.passes.normalisation import as_affine
from tune_sr.graph.passes.numbering import gather_features
from tune_sr.graph.passes.per_event import per_event
from tune_sr.models.network import cell_program
from tune_sr.models.program import Splitter

_ADVICE = (
    "which the hls4ml export cannot compute exactly. The export supports Linear and convolution layers, "
    "ReLU, batch normalisation, dropout, pooling, flattening, and masked sums over particles."
)


@dataclass(frozen=True)
class Firmware:
    network: HlsNetwork
    lines: NumpyLines  # They compute what comes before and after the network.
    has_finish: bool  # The model computes more after the firmware's last layer.
    name: str = ""  # It names the folder, if the model has several.
    splitter: Splitter | None = None  # It is set if the firmware runs on each hit cell of one layer.

    @property
    def project_name(self) -> str:
        return f"network_{self.name}".rstrip("_")


def firmware_of(model: nn.Module, summary: DataSummary) -> list[Firmware]:
    """Return the firmware of a deployed model. Raises UnsupportedError unless hls4ml would be exact."""
    try:
        if (program := cell_program(model)) is None:
            dtype = torch.float64 if np.result_type(*summary.input_dtypes) == np.float64 else torch.float32
            return [_firmware(lambda *parts: call(model, joined(list(parts))), summary.inputs.shapes, dtype)]
        return [
            replace(_firmware(one.logits, [one.shape], torch.float64), name=f"L{number}", splitter=one)
            for number, one in enumerate(program.splitters, 1)
            if one is not None
        ]
    except UnsupportedError as error:
        raise UnsupportedError(error.what, _ADVICE) from None


def _firmware(forward: Callable[..., object], shapes: list | tuple, dtype: torch.dtype) -> Firmware:
    captured = fold_constants(capture_shapes(forward, shapes, dtype))
    if len(captured.outputs) > 1:
        raise UnsupportedError("several outputs")
    graph, finish = per_event(simplify(captured)), None
    if not _ends_in_fixed_point(graph):
        sums = _last_sums(captured)
        rest = Graph.between([sums], captured.outputs)
        if set(rest.nodes).isdisjoint(captured.inputs):  # Otherwise a skip connection passes the last layer.
            graph, finish = per_event(simplify(Graph.between(captured.inputs, [sums]))), per_event(rest)
    network = HlsNetwork(graph)
    return Firmware(network, NumpyLines(_preparation(graph, network), network, finish), finish is not None)


def _ends_in_fixed_point(graph: Graph) -> bool:
    (last,) = graph.outputs
    if last.op == "gather_features" and np.array_equal(last["indices"], np.arange(last.sources[0].type.size)):
        last = last.sources[0]  # It only flattens the output.
    return last.kind in (Kind.LAYER, Kind.POOLING) or last.op in ("quantize", "relu")


def _last_sums(graph: Graph) -> Node:
    """Return the last layer's node, or the rounding or the folded normalisation that follows it."""
    *_, last = graph.layers()
    for node in graph.nodes:
        is_folded_norm = node.op == "batch_norm" and (parts := as_affine(node)) and (parts[1] == 1).all()
        if last in node.sources and (node.op in ("cast", "quantize") or is_folded_norm):
            last = node
    return last


def _preparation(graph: Graph, network: HlsNetwork) -> Graph:
    """Return the graph that computes all of the firmware's inputs in turn, each in hls4ml's order."""
    nodes = [node for node, _ in network.ports]
    for node in nodes:
        ahead = {one.op for one in Graph.between(graph.inputs, node.sources).nodes if not one.is_constant}
        if node.op == "quantize" and node.type.dtype is not torch.float64 and ahead - {"gather_features"}:
            raise UnsupportedError("float32 arithmetic ahead of its first layer (as after .float())")
    starts = np.cumsum([0, *(node.type.size for node in nodes)])
    indices = np.concatenate(
        [start + value.order for start, (_, value) in zip(starts, network.ports, strict=False)]
    )
    return Graph.between(graph.inputs, [gather_features(nodes, indices, torch.float64)])
