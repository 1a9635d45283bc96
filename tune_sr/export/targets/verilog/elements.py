"""Unroll a graph for one event, so that each element of each tensor knows the elements that it comes from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from tune_sr.graph.nodes import Graph, Node
from tune_sr.graph.ops import Kind, window
from tune_sr.graph.passes.normalisation import STATISTICS, as_affine

REDUCTIONS = ("sum", "amax", "amin", "any", "all")
_KEEPING_FLAGS = ("cast", "mul", "maximum", "minimum", "amax", "amin")


@dataclass(eq=False, repr=False)
class Element:
    """One number of one event. It is `function(**arguments)`, or a root, which has no function.

    The roots are the inputs, the constants, the results of layers and reductions, and what is not supported.
    """

    node: Node
    index: int  # It is the place in the node's flattened tensor, or -1 for a step towards one of those.
    op: str
    arguments: dict[str, Any] = field(default_factory=dict)
    function: Callable[..., Tensor] | None = None
    value: float = 0.0  # Only a constant has one.
    roots: frozenset["Element"] = field(init=False)  # These are the varying roots, of which two are enough.
    is_flag: bool = field(init=False)  # It is 0 or 1.

    def __post_init__(self) -> None:
        operands = self.operands
        roots = frozenset().union(*(one.roots for one in operands)) if self.function else {self}
        self.roots = frozenset() if self.op == "constant" else frozenset(list(roots)[:2])
        is_of_flags = len(operands) == sum(one.is_flag for one in operands) > (self.op == "mul")
        self.is_flag = self.node.type.dtype is torch.bool or (self.op in _KEEPING_FLAGS and is_of_flags)

    @property
    def operands(self) -> list["Element"]:
        return self.arguments.get("terms") or [x for x in self.arguments.values() if isinstance(x, Element)]

    @torch.no_grad()
    def evaluated(self, known: Mapping["Element", np.ndarray]) -> Tensor:
        """Compute the element as the model does, for arrays of the elements that it depends on."""
        dtype = self.node.type.dtype
        if self in known:
            return torch.from_numpy(known[self]).to(dtype)
        if self.function is None:  # A tensor without axes has less say in the type of a result.
            return torch.tensor([self.value] if self.node.shape else self.value, dtype=torch.float64).to(
                dtype
            )
        given = {
            key: x.evaluated(known) if isinstance(x, Element) else x for key, x in self.arguments.items()
        }
        return self.function(**given)

    def formula(self, variables: Sequence["Element"]) -> Any:
        """Return a key that two elements share if they are the same function of their variables."""
        if self in variables or self.function is None:
            return variables.index(self) if self in variables else ("constant", self.value)
        return self.node, self.function, *(one.formula(variables) for one in self.operands)


class Unrolled:
    """The elements of a graph's tensors, as arrays of objects in the shapes of a batch of one event."""

    def __init__(self, graph: Graph) -> None:
        self._example = graph.values([torch.ones(1, *x.shape[1:], dtype=x.type.dtype) for x in graph.inputs])
        self._arrays = {node: self._roots(node) for node in graph.inputs}
        for node in graph.nodes:
            if node.op != "full_like" and any(source in self._arrays for source in node.sources):
                self._arrays[node] = self._unrolled(node)

    def __getitem__(self, node: Node) -> np.ndarray:
        if node in self._arrays:
            return self._arrays[node]
        return self._each(node, lambda index: self._constant(node, index))

    def _constant(self, node: Node, index: int) -> Element:
        return Element(node, index, "constant", value=float(self._example[node].detach().flatten()[index]))

    def _each(self, node: Node, make: Callable[[int], Element]) -> np.ndarray:
        example = self._example[node]
        return np.array([make(index) for index in range(example.numel())], object).reshape(example.shape)

    def _roots(self, node: Node) -> np.ndarray:
        return self._each(node, lambda index: Element(node, index, node.op))

    def _unrolled(self, node: Node) -> np.ndarray:
        if node.kind is Kind.ELEMENTWISE:
            return self._elementwise(node)
        if node.op == "batch_norm" and as_affine(node):
            return self._normalised(node)
        if node.op in (*REDUCTIONS, "mean"):
            return self._reduced(node)
        if node.kind is Kind.POOLING and not node.arguments.get("ceil_mode"):
            return self._pooled(node)
        if node.op in ("matmul", "bmm", "mm") and min(len(one.shape) for one in node.sources) > 1:
            return self._multiplied(node)
        moved = node.sources[: 1 if node.op.startswith("index") else None]
        has_fixed_places = all(one in moved or one not in self._arrays for one in node.sources)
        if node.kind is Kind.MOVEMENT and has_fixed_places:
            return self._moved(node, moved)
        return self._roots(node)

    def _moved(self, node: Node, moved: Sequence[Node]) -> np.ndarray:
        """Move the elements' numbers as the node moves values."""
        elements: list[Element] = []
        numbers = {}
        for source in dict.fromkeys(moved):
            own = self[source]
            numbers[source] = (len(elements) + torch.arange(own.size, dtype=torch.float64)).view(own.shape)
            elements += list(own.flat)
        places = node.compute(self._example | numbers, 1).long().numpy()
        return np.array(elements, object)[places.ravel()].reshape(places.shape)

    def _elementwise(self, node: Node) -> np.ndarray:
        shape = self._example[node].shape
        tensors = {key: x for key, x in node.arguments.items() if isinstance(x, Node)}
        arrays = {key: np.broadcast_to(self[x], shape).ravel() for key, x in tensors.items()}

        def element(index: int) -> Element:
            arguments = node.arguments | {key: array[index] for key, array in arrays.items()}
            made = Element(node, index, node.op, arguments, node.function)
            return made if made.roots else self._constant(node, index)

        return self._each(node, element)

    def _normalised(self, node: Node) -> np.ndarray:
        affine, sources = as_affine(node), self[node["input"]]
        assert affine is not None
        scales, shifts = (part.flatten().tolist() for part in affine[1:])
        functions = [partial(_normalise, node, channel) for channel in range(len(scales))]

        def element(index: int) -> Element:
            channel, source = index * len(scales) // sources.size, sources.flat[index]
            if scales[channel] == 1 and not node["running_var"].value[channel] - 1:  # It was folded away.
                return Element(
                    node, index, "add", {"self": source, "other": shifts[channel]}, torch.ops.aten.add
                )
            return Element(node, index, node.op, {"values": source}, functions[channel])

        return self._each(node, element)

    def _reduced(self, node: Node) -> np.ndarray:
        source, dims = self[node["self"]], node.arguments.get("dim")
        axes = np.ravel([] if dims is None else dims).tolist() or list(range(source.ndim))
        rows = np.moveaxis(source, axes, range(-len(axes), 0)).reshape(self._example[node].numel(), -1)
        if node.op == "mean":
            return self._each(node, lambda index: _mean(node, index, list(rows[index]), rows.shape[1]))
        return self._each(node, lambda index: Element(node, index, node.op, {"terms": list(rows[index])}))

    def _pooled(self, node: Node) -> np.ndarray:
        rows = windows(node, self[node["self"]]).reshape(self._example[node].numel(), -1)

        def element(index: int) -> Element:
            terms = [one for one in rows[index] if one is not None]
            if node.op.startswith("max"):
                return Element(node, index, "amax", {"terms": terms})
            count = len(rows[index] if node["count_include_pad"] else terms)
            return _mean(node, index, terms, node.arguments.get("divisor_override") or count)

        return self._each(node, element)

    def _multiplied(self, node: Node) -> np.ndarray:
        left, right = (self[one] for one in node.sources)
        factors = np.broadcast_arrays(left[..., None, :], right.swapaxes(-1, -2)[..., None, :, :])
        rows = np.stack(factors, -1).reshape(-1, left.shape[-1], 2)

        def element(index: int) -> Element:
            pairs = ({"self": first, "other": second} for first, second in rows[index])
            terms = [Element(node, -1, "mul", pair, torch.ops.aten.mul) for pair in pairs]
            return Element(node, index, "sum", {"terms": terms})

        return self._each(node, element)


def windows(node: Node, elements: np.ndarray) -> np.ndarray:
    """Return what a convolution or a pooling sees at each position, in new last axes. Padding is None."""
    geometry = window(node.op, node.arguments)
    axes = len(geometry["size"])
    sides = [(0, 0)] * (elements.ndim - axes) + list(zip(geometry["before"], geometry["after"], strict=True))
    places = np.pad(np.arange(elements.size).reshape(elements.shape), sides, constant_values=elements.size)
    spans = [gap * (size - 1) + 1 for gap, size in zip(geometry["dilation"], geometry["size"], strict=True)]
    seen = sliding_window_view(places, spans, tuple(range(-axes, 0)))
    strides = (slice(None, None, step) for step in (*geometry["stride"], *geometry["dilation"]))
    index: Any = (..., *strides)
    return np.append(elements.ravel(), np.array(None))[seen[index]]


def _mean(node: Node, index: int, terms: list[Element], count: int) -> Element:
    total = Element(node, -1, "sum", {"terms": terms})
    return Element(node, index, "div", {"self": total, "other": count}, torch.ops.aten.div)


def _normalise(node: Node, channel: int, values: Tensor) -> Tensor:
    mean, variance, weight, bias = (node[key] and node[key].value[channel, None] for key in STATISTICS)
    return torch.nn.functional.batch_norm(values[:, None], mean, variance, weight, bias, eps=node["eps"])[
        :, 0
    ]
