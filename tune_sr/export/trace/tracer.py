"""Run a model once, and record what it does to its inputs as nodes.

The memory of each tensor that depends on the inputs has a shadow, which says for each element which feature
of which event it holds. So views, and writes through them, need no rules of their own.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tune_sr.export.trace import nodes
from tune_sr.export.trace.nodes import Node, UnsupportedError
from tune_sr.export.trace.operations import MOVEMENTS, OPERATIONS, QUERIES, Operand
from tune_sr.support.nested import map_tensors, tensors_in

EVENTS = 3  # in the traced batch
_MIXES_EVENTS = "an operation across the events of a batch"


def _name(function: Callable[..., Any]) -> str:
    """One name for `torch.add`, `Tensor.add_` and `+=`. A property goes by its own."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        name = getattr(function, "__self__", function).__name__
    return name.strip("_").removeprefix("special_")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


class _Tracer(TorchFunctionMode):
    """A shadow's element is feature * EVENTS + event, with the features of all nodes numbered in turn."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes: list[Node] = []
        self._starts = [0]
        self._shadows: dict[int, Tensor] = {}
        self._alive: list[Tensor] = []  # so that no address is used twice
        self.refusal: UnsupportedError | None = None  # kept, in case the model catches it

    def traced(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._shadows

    def number(self, node: Node) -> Tensor:
        """The shadow of a new node, as (events, features)."""
        features = self._starts[-1] + torch.arange(node.width)
        self._nodes.append(node)
        self._starts.append(self._starts[-1] + node.width)
        return features * EVENTS + torch.arange(EVENTS)[:, None]

    def shadow(self, tensor: Tensor) -> Tensor:
        """A tensor that does not depend on the inputs becomes a constant."""
        if self.traced(tensor):
            memory = self._shadows[_address(tensor)]
            return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if tensor.shape[:1] != (EVENTS,) or (tensor != tensor[:1]).any():
            raise UnsupportedError("a tensor that was computed outside torch's own functions")
        values = tensor[0].double().numpy().flatten()
        return self.number(nodes.Constant(len(values), (), values)).view(tensor.shape)

    def record(self, tensor: Tensor, shadow: Tensor) -> None:
        if tensor.dtype not in (torch.float32, torch.float64):
            raise UnsupportedError(f"values of the type {tensor.dtype}")
        if not tensor.numel():
            return
        if not self.traced(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            if size != tensor.numel():
                raise UnsupportedError("a write into part of another tensor")
            self._shadows[_address(tensor)] = torch.empty(size, dtype=torch.int64)
            self._alive.append(tensor)
        self.shadow(tensor).copy_(shadow.reshape(tensor.shape))

    def node(self, shadow: Tensor) -> Node:
        """The node whose features are one event's part of this shadow."""
        if shadow.shape[:1] != (EVENTS,):
            raise UnsupportedError("a tensor whose first axis is not the events")
        numbers = shadow.reshape(EVENTS, -1).numpy()
        features = numbers[0] // EVENTS
        if (numbers != features * EVENTS + np.arange(EVENTS)[:, None]).any():
            raise UnsupportedError(_MIXES_EVENTS)
        starts = np.array(self._starts)
        owners = np.searchsorted(starts, features, side="right") - 1
        used, positions = np.unique(owners, return_inverse=True)
        sources = tuple(self._nodes[owner] for owner in used)
        offsets = np.cumsum([0, *(source.width for source in sources)])
        indices = features - starts[owners] + offsets[positions]
        if len(sources) == 1 and np.array_equal(indices, np.arange(sources[0].width)):
            return sources[0]
        return nodes.Select(len(indices), sources, indices)

    def _operand(self, tensor: Tensor) -> Operand | np.ndarray:
        if self.traced(tensor):
            return Operand(
                self.node(self.shadow(tensor)), tuple(tensor.shape[1:]), tensor.dtype == torch.float64
            )
        return tensor.to_dense().double().numpy().copy()

    def _operate(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = {key: value for key, value in kwargs.items() if key != "inplace" and value is not None}
        operands, options = map_tensors((args, given), self._operand)
        try:
            inspect.signature(OPERATIONS[name]).bind(*operands, **options)
        except TypeError:
            raise UnsupportedError(f"{name} with these arguments") from None
        result = OPERATIONS[name](*operands, **options)
        output = function(*args, **kwargs)
        if output.shape != (EVENTS, *result.shape):
            raise UnsupportedError(f"{name} as {_MIXES_EVENTS}")
        self.record(output, self.number(result.node))
        return output

    def _move(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Elements change places: their shadows do the same."""
        if not args or "out" in kwargs:
            raise UnsupportedError(f"{name} with these arguments")
        output = function(*args, **kwargs)
        if all(self.traced(part) and part.dtype.itemsize >= 4 for part in tensors_in(output)):
            return output
        if not isinstance(output, Tensor):
            raise UnsupportedError(f"{name} with these arguments")
        shadows = map_tensors(args[0], self.shadow)
        self.record(output, shadows if MOVEMENTS[name] else function(shadows, *args[1:], **kwargs))
        return output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _name(func)
        if name in QUERIES or not any(map(self.traced, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        try:
            if name in MOVEMENTS:
                return self._move(name, func, args, kwargs)
            if name in OPERATIONS:
                return self._operate(name, func, args, kwargs)
            raise UnsupportedError(name)
        except UnsupportedError as refusal:
            self.refusal = self.refusal or refusal
            raise


@torch.no_grad()
def trace(
    forward: Callable[..., Any], shapes: Sequence[tuple[int, ...]], dtype: DTypeLike = np.float32
) -> Node:
    """All outputs of `forward` one after another, as a function of inputs with these shapes for one event.

    C takes floats, so inputs of an integer type are traced as floats.
    """
    kind = torch.float64 if dtype == np.float64 else torch.float32
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.rand(EVENTS, *shape, generator=generator, dtype=kind) + 0.5 for shape in shapes]
    sizes = [tensor[0].numel() for tensor in inputs]
    tracer = _Tracer()
    shadows = tracer.number(nodes.Input(sum(sizes), ())).split(sizes, dim=1)
    for tensor, shadow in zip(inputs, shadows, strict=True):
        tracer.record(tensor, shadow)
    try:
        with tracer:
            outputs = forward(*inputs)
    finally:
        if tracer.refusal is not None:
            raise tracer.refusal
    parts = [tracer.shadow(output).reshape(EVENTS, -1) for output in tensors_in(outputs)]
    return tracer.node(torch.cat(parts, dim=1))
