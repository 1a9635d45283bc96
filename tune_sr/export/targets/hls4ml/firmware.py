"""Split a quantised model into what the FPGA computes, and what comes before and after."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import joined
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.export.targets.hls4ml.layers import HlsNetwork
from tune_sr.export.targets.hls4ml.prepare import NumpyLines
from tune_sr.graph.capture import capture_shapes
from tune_sr.graph.nodes import Graph, Node, UnsupportedError
from tune_sr.graph.ops import Kind
from tune_sr.graph.passes import simplify
from tune_sr.graph.passes.constants import fold_constants
from tune_sr.graph.passes.normalisation import as_affine
from tune_sr.graph.passes.per_event import per_event
from tune_sr.models.network import cell_program
from tune_sr.models.program import Splitter

_ADVICE = (
    "which the hls4ml export cannot compute exactly. The export supports sequential networks of Linear and "
    "convolution layers, with ReLU, batch normalisation, dropout, pooling and flattening."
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
    graph, finish = fold_constants(capture_shapes(forward, shapes, dtype)), None
    if len(graph.outputs) > 1:
        raise UnsupportedError("several outputs")
    preparation, chain = _split(graph)
    if chain[-1].kind not in (Kind.LAYER, Kind.POOLING) and chain[-1].op not in ("quantize", "relu"):
        sums = _last_sums(graph)
        preparation, chain = _split(Graph.between(graph.inputs, [sums]))
        finish = per_event(Graph.between([sums], graph.outputs))
    ahead = [node for node in preparation.nodes[:-1] if not node.is_constant]
    if chain[0].type.dtype is not torch.float64 and any(node.op != "gather_features" for node in ahead):
        raise UnsupportedError("float32 arithmetic ahead of its first layer (as after .float())")
    network = HlsNetwork(chain)
    return Firmware(network, NumpyLines(preparation, network, finish), has_finish=finish is not None)


def _last_sums(graph: Graph) -> Node:
    """Return the last layer's node, or the rounding or the folded normalisation that follows it."""
    *_, last = graph.layers()
    for node in graph.nodes:
        is_folded_norm = node.op == "batch_norm" and (parts := as_affine(node)) and (parts[1] == 1).all()
        if last in node.sources and (node.op in ("cast", "quantize") or is_folded_norm):
            last = node
    return last


def _split(captured: Graph) -> tuple[Graph, list[Node]]:
    """Return the graph up to the rounding of the inputs, and the chain from that rounding to the output."""
    graph = per_event(simplify(captured))
    rounded = graph.after(lambda node: any(source.op == "quantize" for source in node.sources))
    chain = [graph.outputs[0]]
    while chain[-1] in rounded:
        source, *others = (one for one in chain[-1].sources if not one.is_constant)
        if others and chain[-1].called_as not in ("", "add", "sub", "mul"):
            raise UnsupportedError(f"{chain[-1].called_as} between its layers")
        if others:
            raise UnsupportedError("layers side by side, a skip connection, or a product of its own values")
        chain.append(source)
    if chain[-1].op != "quantize":
        raise UnsupportedError("outputs that come from none of its layers")
    last = chain[0]
    if last.op == "gather_features" and np.array_equal(last["indices"], np.arange(chain[1].type.size)):
        del chain[0]  # It only flattens the output.
    return Graph.between(graph.inputs, chain[-1:]), chain[::-1]
