"""QONNX: the ONNX graph for one event, with each rounding as a Quant node. qonnx's own executor runs it."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tune_sr.compression.fixed_point.grids import to_grid
from tune_sr.compression.fixed_point.products import LAYER_FUNCTIONS
from tune_sr.errors import InputError, require
from tune_sr.export.formats.base import Format, Written, quietly
from tune_sr.export.graph import Graph, Runtime
from tune_sr.export.hls.layers import holding_all
from tune_sr.export.trained import Trained
from tune_sr.models.network import lit_program

_DOMAIN = "qonnx.custom_op.general"


class _Quant(torch.autograd.Function):
    """Signed, with `width` bits in all."""

    @staticmethod
    def forward(context: Any, values: Tensor, step: Tensor, zero: Tensor, width: Tensor) -> Tensor:
        top = step * 2 ** (width - 1)
        return (torch.round(values / step) * step).clamp(-top, top - step).float()

    @staticmethod
    def symbolic(graph: Any, values: Any, *grid: Any) -> Any:
        node = graph.op(f"{_DOMAIN}::Quant", values, *grid, signed_i=1, narrow_i=0, rounding_mode_s="ROUND")
        return node.setType(values.type().with_dtype(torch.float32))


def _quant(values: Tensor, step: np.ndarray, largest: np.ndarray) -> Tensor:
    """With the one width that holds the `largest` sizes on their steps."""
    width = max(2.0, 1 + np.ceil(np.log2((largest / step).max(initial=1))))
    grid = (torch.tensor(np.float32(part)) for part in (step, 0.0, width))
    return _Quant.apply(values, *grid)


class _AsQuantNodes(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is to_grid:
            values, step, low, high = args
            steps, sizes = step.numpy(), -low.numpy()
            if np.ptp(sizes / steps) or not sizes.all():  # a Quant node has one width for all its channels
                values = torch.minimum(torch.maximum(values, low), high)
            return _quant(values, steps, sizes)
        if func in LAYER_FUNCTIONS:
            args = (args[0], *(self._stored(part) if isinstance(part, Tensor) else part for part in args[1:]))
        return func(*args, **(kwargs or {}))

    def _stored(self, values: Tensor) -> Tensor:
        """A weight or a bias, which is on its grid already.

        The long bias of a sum in float64 stays as it is.
        """
        numbers = values.detach().numpy().astype(float)
        kind = holding_all(numbers)
        if not kind.fits_float32:
            return values
        rounded = _quant(values, np.array(2.0**kind.last), np.array(2.0**kind.top))
        return rounded if values.dtype == rounded.dtype else rounded.double()


class _WithQuantNodes(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, *branches: Tensor) -> tuple[Tensor, ...]:
        with _AsQuantNodes():
            return self.graph(*branches)


def _write(trained: Trained, _: str) -> Written:
    trained.require_quantized("qonnx")
    graph = trained.graph
    if lit_program(graph.model):
        raise InputError(
            "QONNX has fixed shapes, and this model computes as many cells as an event lights. "
            "--format hls4ml exports its perceptrons one by one, and plain ONNX the whole of it."
        )
    require("qonnx", "qonnx", "QONNX export")
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.transformation.fold_constants import FoldConstants
    from qonnx.transformation.general import (
        GiveUniqueNodeNames,
        GiveUniqueParameterTensors,
        RemoveUnusedTensors,
    )
    from qonnx.transformation.infer_shapes import InferShapes

    buffer: Any = io.BytesIO()
    with quietly():
        torch.onnx.export(
            _WithQuantNodes(graph).eval(),
            tuple(torch.tensor(branch[:1]) for branch in trained.example),
            buffer,
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamo=False,
            do_constant_folding=False,
            opset_version=13,
            custom_opsets={_DOMAIN: 1},
        )
        model = ModelWrapper(buffer.getvalue())
        folding = FoldConstants(exclude_op_types=["Quant"])
        for step in (
            InferShapes(),
            folding,
            GiveUniqueParameterTensors(),
            RemoveUnusedTensors(),
            GiveUniqueNodeNames(),
        ):
            model = model.transform(step)
    for key, value in trained.description.properties().items():
        model.model.metadata_props.add(key=key, value=value)
    content = model.model.SerializeToString()
    return Written(content, _runtime(content, graph), usage="It takes one event at a time.")


def _runtime(content: bytes, graph: Graph) -> Runtime:
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx

    model = ModelWrapper(content)

    def run(branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        events = [dict(zip(graph.input_names, event, strict=True)) for event in zip(*branches, strict=True)]
        with quietly():
            results = [
                execute_onnx(model, {name: np.asarray(part)[None] for name, part in event.items()})
                for event in events
            ]
        return [np.concatenate([result[name] for result in results]) for name in graph.output_names]

    return run


FORMAT = Format(writers=(_write,))
