"""The QONNX target: ONNX for one event, with a Quant node for each rounding. qonnx's executor runs it.

FPGA tools read no logarithm and no float64. So if the model computes anything ahead of its first rounding,
that preparation goes into a plain ONNX file beside the network.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tune_sr.errors import InputError, require
from tune_sr.export.branches import Runtime
from tune_sr.export.targets import onnx
from tune_sr.export.targets.base import FileTarget, Written, quietly
from tune_sr.export.targets.onnx.operators import OPERATORS, round_to_grid
from tune_sr.export.targets.onnx.writer import OnnxWriter
from tune_sr.export.trained import Trained
from tune_sr.graph.nodes import Graph, Node
from tune_sr.graph.passes import simplify
from tune_sr.graph.passes.ranges import infer_ranges
from tune_sr.graph.types import FLOAT32_BITS, FixedType

_DOMAIN = "qonnx.custom_op.general"
_PREPARATION = ".prepare.onnx"


def _quant(w: OnnxWriter, values: str, kind: FixedType) -> str:
    """Write a signed Quant node. It has the widest channel's width for all, and computes in float32."""
    width = 1 + kind.bits.max().clamp(min=1)
    grid = (w.constant(part.float()) for part in (kind.step, torch.zeros(()), width))
    return w("Quant", values, *grid, domain=_DOMAIN, signed=1, narrow=0, rounding_mode="ROUND")


def _rounding(w: OnnxWriter, values: str, *grid: str) -> str:
    """Write a rounding. It ends in one type for all channels, since hls4ml's layers read no other."""
    kind, is_double = w.node.type.fixed, w.dtype is torch.float64
    assert kind is not None
    if is_double:  # A long sum is rounded in float64, and then fits a float32.
        values = w("Cast", round_to_grid(w, values, *grid), to=w.element_type(torch.float32))
    elif w.node.called_as != "prepared" and not (kind.is_uniform and kind.bits.all()):
        values = _quant(w, values, kind)
        if (kind.bits != kind.bits.max().clamp(min=1)).any():  # hls4ml reads no Clip, so ReLUs saturate.
            # The Quant between keeps hls4ml from fusing the two scalings, which it would get wrong.
            widest = float(kind.last_bit.max() + kind.bits.max() + 1)
            values = _quant(w, values, FixedType.spanning(widest, float(kind.last_bit.min())))
            low, high = (w.node[bound].value.float() for bound in ("low", "high"))
            above_low, above_high = (w("Relu", w("Add", values, w.constant(-bound))) for bound in (low, high))
            values = w("Add", w("Sub", above_low, above_high), w.constant(low))
    values = _quant(w, values, kind.enclosing())
    return w("Cast", values, to=w.element_type(w.dtype)) if is_double else values


def _in_pairs(w: OnnxWriter, parts: list[Node], dim: int) -> str:
    """Write a concatenation. hls4ml joins only two tensors at a time."""
    names = [w.read(part, w.dtype) for part in parts]
    while len(names) > 1:
        pairs = [names[start : start + 2] for start in range(0, len(names), 2)]
        names = [w("Concat", *pair, axis=dim) if pair[1:] else pair[0] for pair in pairs]
    return names[0]


class _QonnxWriter(OnnxWriter):
    operators = OPERATORS | {"quantize": _rounding, "cat": _in_pairs}
    events = 1

    def parameter(self, values: Node | Tensor) -> str:
        """Write a weight or a bias with its fixed-point type. The long bias of a sum in float64 has none."""
        if isinstance(values, Node) and values.op != "constant":
            return super().parameter(values)
        numbers = values.value if isinstance(values, Node) else values
        kind = FixedType.of_values(numbers.detach())
        if kind.bits > FLOAT32_BITS:
            return self.constant(numbers)
        name, dtype = _quant(self, self.constant(numbers.float()), kind), numbers.dtype
        return name if dtype is torch.float32 else self("Cast", name, to=self.element_type(dtype))


def _without_preparation(graph: Graph) -> Graph | None:
    """Return the graph with its inputs kept in float32, if it only joins them ahead of its first rounding."""
    rounded = graph.after(lambda node: any(source.op == "quantize" for source in node.sources))
    ahead = {node for node in graph.nodes if node not in rounded and not node.is_constant}
    only_joins = {node.op for node in ahead} <= {"reshape", "cat", "cast", "quantize"}
    is_float32 = all(node.type.dtype is torch.float32 for node in graph.inputs)
    if not (only_joins and is_float32 and all(node.type.dtype.is_floating_point for node in ahead)):
        return None

    def in_float32(old: Node, node: Node) -> Node:
        if old in ahead and node.op == "cast":
            return node["self"]
        return replace(node, type=replace(node.type, dtype=torch.float32)) if old in ahead else node

    return graph.rewritten(in_float32)


def _split(graph: Graph) -> tuple[Graph, Graph]:
    """Return the preparation, and the network that reads its results."""
    rounded = graph.after(lambda node: any(map(_is_rounded, node.sources)))
    read = [*(source for node in graph.nodes if node in rounded for source in node.sources), *graph.outputs]
    cut = list(dict.fromkeys(node for node in read if node not in rounded and not node.is_constant))
    new, inputs = {node: node for node in graph.nodes if node.is_constant}, []
    for node in cut:
        inputs.append(Node("input", {}, node.changed().type))
        rounding = node["self"] if node.op == "cast" else node
        new[node] = inputs[-1]
        if rounding.op == "quantize":  # The values are rounded already, and the node states their type.
            new[node] = replace(rounding.changed(values=inputs[-1]), type=node.type, called_as="prepared")
    for node in graph.nodes:
        if node in rounded:
            new[node] = node.reading(new)
    return Graph.between(graph.inputs, cut), Graph.between(inputs, [new[node] for node in graph.outputs])


def _is_rounded(node: Node) -> bool:
    """Return whether this is the result of a rounding, in float32."""
    return node.type.dtype is torch.float32 and (node["self"] if node.op == "cast" else node).op == "quantize"


def _write(trained: Trained, stem: str) -> Written:
    trained.require_quantized("qonnx")
    if any(node.op == "nonzero" for node in trained.graph.nodes):
        raise InputError(
            "QONNX has fixed shapes, and this model computes only the cells that an event hits. "
            "Plain ONNX exports the whole of it, and --format hls4ml the perceptrons of shares one by one."
        )
    require("qonnx", "qonnx", "QONNX export")
    model, example = trained.model, list(map(torch.tensor, trained.example))
    names, usage = model.input_names, "The network takes one event at a time."
    prepare: Runtime = list
    companions = {}
    network = _without_preparation(simplify(trained.graph, gather_below=0))
    if network is None:
        preparation, network = _split(simplify(trained.graph))
        names = [f"prepared_{number}" for number in range(len(network.inputs))]
        content = OnnxWriter(preparation, model.input_names, names, example).model().SerializeToString()
        prepare, example = onnx.runtime(content, model.input_names), preparation.run(example)
        companions[_PREPARATION] = content
        usage = f"{stem}{_PREPARATION} takes the branches, and gives the network {', '.join(names)}. {usage}"
    written = _cleaned(_QonnxWriter(infer_ranges(network), names, model.output_names, example).model())
    content = onnx.described(written, trained)
    return Written(content, functools.partial(_run, content, prepare), companions, usage=usage)


def _cleaned(written: Any) -> Any:
    """Return the model with a shape for each tensor and its own constants for each node, as qonnx needs."""
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.transformation.fold_constants import FoldConstants
    from qonnx.transformation.general import GiveUniqueNodeNames, GiveUniqueParameterTensors
    from qonnx.transformation.infer_shapes import InferShapes

    model = ModelWrapper(written)
    steps = InferShapes(), FoldConstants(["Quant"]), GiveUniqueParameterTensors(), GiveUniqueNodeNames()
    with quietly():
        for step in steps:
            model = model.transform(step)
    return model.model


def _run(content: bytes, prepare: Runtime, branches: Sequence[np.ndarray]) -> list[np.ndarray]:
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx

    model = ModelWrapper(content)
    names = [entry.name for entry in model.graph.input]
    events = (dict(zip(names, event, strict=True)) for event in zip(*prepare(branches), strict=True))
    with quietly():
        results = [execute_onnx(model, {key: x[None] for key, x in one.items()}) for one in events]
    return [np.concatenate([result[entry.name] for result in results]) for entry in model.graph.output]


TARGET = FileTarget(writers=(_write,), ending=".onnx")
