"""Split a quantised model into what the FPGA computes, and what comes before and after."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import joined
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.export.hls.formulas import refuse_without_formula
from tune_sr.export.hls.layers import Graph, graph_of
from tune_sr.export.trace import nodes
from tune_sr.export.trace.nodes import Node, UnsupportedError
from tune_sr.export.trace.tracer import trace
from tune_sr.models.network import lit_program
from tune_sr.models.program import Splitter

_ADVICE = (
    "which the hls4ml export cannot compute exactly. It serves one chain of Linear and convolution layers, "
    "with ReLU, batch normalisation, dropout, pooling and flattening."
)
_WITH_WEIGHTS = nodes.Linear | nodes.Convolution


@dataclass(frozen=True)
class Firmware:
    graph: Graph
    rounded_inputs: nodes.Round  # of the raw cells, or of a lit cell's features
    finish: tuple[Node, ...]  # from the firmware's outputs to the model's, one after another
    name: str = ""  # of its folder, if the model has several
    splitter: Splitter | None = None  # if it runs on each lit cell of one layer


def firmware_of(model: nn.Module, summary: DataSummary) -> list[Firmware]:
    """`model` is deployed. Raises UnsupportedError for what hls4ml could not compute exactly."""

    def forward(*branches: Tensor) -> Any:
        return call(model, joined(list(branches)))

    program = lit_program(model)
    try:
        if program is None:
            kind = np.result_type(*summary.input_dtypes)
            return [_firmware(forward, summary.inputs.shapes, kind)]
        return [
            replace(
                _firmware(one.logits, [(len(one.neighbours) + 1,)], np.float64),
                name=f"L{n + 1}",
                splitter=one,
            )
            for n, one in enumerate(program.splitters)
            if one is not None
        ]
    except UnsupportedError as error:
        raise UnsupportedError(error.what, _ADVICE) from None


def _firmware(forward: Callable[..., Any], shapes: Sequence[tuple[int, ...]], kind: Any) -> Firmware:
    first, *chain = _chain(trace(forward, shapes, kind))
    assert isinstance(first, nodes.Round)
    ahead = nodes.in_order(first)
    if not first.in_double and not all(isinstance(node, nodes.Select | nodes.Input) for node in ahead[:-1]):
        raise UnsupportedError("float32 arithmetic ahead of its first layer (as after .float())")
    whole = [first, *chain]
    chain = _with_affines_folded(whole)
    end = len(chain)
    if not isinstance(chain[-1], _WITH_WEIGHTS | nodes.Sliding | nodes.Round) and not _is_relu(chain[-1]):
        last = 1 + max(place for place, node in enumerate(whole) if isinstance(node, _WITH_WEIGHTS))
        last += isinstance(whole[last], nodes.Round) or _is_folded_norm(whole[last])
        chain = _with_affines_folded(whole[:last])
        end, chain = len(chain), chain + whole[last:]
    refuse_without_formula([*ahead, *chain[end:]])
    return Firmware(graph_of(chain[:end]), first, tuple(chain[end:]))


def _is_relu(node: Node) -> bool:
    return isinstance(node, nodes.Activation) and node.function.name == "relu"


def _is_folded_norm(node: Node) -> bool:
    return isinstance(node, nodes.Affine) and node.normalises and bool((node.scale == 1).all())


def _chain(output: Node) -> list[Node]:
    """From the rounding of the inputs to the output."""
    rounded: set[Node] = set()  # all that comes after a rounding
    for node in nodes.in_order(output):
        if any(source in rounded or isinstance(source, nodes.Round) for source in node.sources):
            rounded.add(node)
    chain = [output]
    while chain[-1] in rounded:
        if len(chain[-1].sources) > 1:
            raise UnsupportedError(_meeting(chain[-1]))
        chain.append(chain[-1].sources[0])
    if not isinstance(chain[-1], nodes.Round):
        raise UnsupportedError("outputs that come from none of its layers")
    return chain[::-1]


def _meeting(node: Node) -> str:
    if all(isinstance(source, nodes.Linear) for source in node.sources) and isinstance(node, nodes.Select):
        return "Linear layers side by side, or one on several rows of an event"
    return "a skip connection, a concatenation, or a sum or product of its own values"


def _with_affines_folded(chain: list[Node]) -> list[Node]:
    """Those that change nothing go, and those that a layer's weights and bias can take over exactly."""
    kept: list[Node] = []
    for node in chain:
        if isinstance(node, nodes.Affine):
            if (node.scale == 1).all() and not node.shift.any():
                continue
            if isinstance(kept[-1], _WITH_WEIGHTS) and (folded := _folded(kept, node)):
                kept[-1] = folded
                continue
        kept.append(node)
    return kept


def _folded(chain: list[Node], affine: nodes.Affine) -> Node | None:
    layer: Any = chain[-1]
    scale, shift = (values.reshape(len(layer.bias), -1) for values in (affine.scale, affine.shift))
    by_channel = not (np.ptp(scale, axis=1).any() or np.ptp(shift, axis=1).any())
    if not by_channel or any(abs(math.frexp(factor)[0]) != 0.5 for factor in scale[:, 0]):
        return None
    weight = (layer.weight.T * scale[:, 0]).T
    folded = replace(layer, weight=weight, bias=layer.bias * scale[:, 0] + shift[:, 0])
    # Each output's own scale is free in float32, so only its shift could make the model round.
    shifted = replace(layer, bias=layer.bias + shift[:, 0] / scale[:, 0])
    return folded if graph_of([*chain[:-1], shifted]).output.fits_float32 else None
