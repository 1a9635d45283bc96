"""A graph of tensor operations, which can be run and rewritten."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tune_sr.errors import InputError
from tune_sr.graph.ops import OPS, Kind
from tune_sr.graph.types import TensorType


class UnsupportedError(InputError):
    """The model does something that an export target lacks. The target adds its own `advice`."""

    def __init__(self, what: str, advice: str = "which this export does not support.") -> None:
        super().__init__(f"the model uses {what}, {advice}")
        self.what = what


@dataclass(frozen=True)
class PerEvent:
    """An integer argument that is `count` times the number of events in the batch."""

    count: int


def substitute(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a value, or to each item of a list or a dict at any depth."""
    if isinstance(value, dict):
        return {key: substitute(item, change) for key, item in value.items()}
    return [substitute(item, change) for item in value] if isinstance(value, list | tuple) else change(value)


@dataclass(eq=False, repr=False)
class Node:
    """One operation and the tensor that it returns. Passes make new nodes, and leave the old ones alone."""

    op: str  # The name is a key of `ops.OPS`, unless the operation is opaque.
    arguments: dict[str, Any]  # They have the names and the order of torch's schema, with nodes for tensors.
    type: TensorType
    function: Callable[..., Any] | None = None  # It computes the tensor from the arguments.
    called_as: str = ""  # Messages use this name of the function that the model called.
    modules: tuple[str, ...] = ()  # These watched modules were running, the innermost last.
    result: int = 0  # It is the tensor's place among those that the operator returns.
    sources: list["Node"] = field(init=False)
    is_constant: bool = field(init=False)

    def __post_init__(self) -> None:
        items: list[Any] = []
        substitute(self.arguments, items.append)
        self.sources = [item for item in items if isinstance(item, Node)]
        is_variable = self.op == "input" or None in self.shape or PerEvent in map(type, items)
        self.is_constant = not is_variable and all(source.is_constant for source in self.sources)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def kind(self) -> Kind:
        return OPS.get(self.op, Kind.OPAQUE)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.type.shape

    @property
    def value(self) -> Tensor:
        """The tensor of a constant node."""
        return self["value"] if self.op == "constant" else Graph.between([], [self]).run([])[0]

    def changed(self, shape: Sequence[Any] | None = None, /, **arguments: Any) -> "Node":
        """Return a copy with other arguments, and perhaps with another shape."""
        kind = TensorType(self.shape if shape is None else tuple(shape), self.type.dtype)
        return replace(self, arguments=self.arguments | arguments, type=kind)

    def reading(self, new: Mapping["Node", Any]) -> "Node":
        """Return a copy in which each source is replaced by its entry in `new`."""
        arguments = substitute(self.arguments, lambda item: new[item] if isinstance(item, Node) else item)
        return replace(self, arguments=arguments)

    def resolved(self, values: Mapping["Node", Any], events: Any) -> dict[str, Any]:
        """Return the arguments for a batch of so many events, with these values in place of the sources."""

        def resolve(item: Any) -> Any:
            if isinstance(item, Node):
                return values[item]
            return item.count * events if isinstance(item, PerEvent) else item

        return substitute(self.arguments, resolve)

    def compute(self, values: Mapping["Node", Any], events: Any) -> Any:
        """Return the node's tensor for a batch of so many events, given the tensors of its sources."""
        if self.op == "constant":
            return self["value"]
        if self.function is None:
            raise UnsupportedError(self.called_as)
        return self.function(**self.resolved(values, events))


def constant(value: Tensor) -> Node:
    return Node("constant", {"value": value}, TensorType.of(value))


def aten_node(op: str, like: Node, shape: Sequence[Any] | None = None, /, **arguments: Any) -> Node:
    """Return a node for one of torch's operators, with the number type of `like` and by default its shape."""
    return replace(like.changed(shape), op=op, arguments=arguments, function=getattr(torch.ops.aten, op))


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    nodes: Sequence[Node]  # Each comes after its sources, and the inputs are not among them.
    escapes: Sequence[str] = ()  # They say how values left torch, where they may have steered Python code.

    @classmethod
    def between(cls, inputs: Sequence[Node], outputs: Sequence[Node], escapes: Sequence[str] = ()) -> "Graph":
        """Return the graph of the nodes that the outputs need. Any node may serve as an input."""
        done, waiting = dict.fromkeys(inputs), list(reversed(outputs))
        while waiting:
            last = waiting[-1]
            if last not in done and (missing := [one for one in last.sources if one not in done]):
                waiting += reversed(missing)
            else:
                done[waiting.pop()] = None
        return cls(inputs, outputs, list(done)[len(inputs) :], escapes)

    def rewritten(self, change: Callable[[Node, Node], Node]) -> "Graph":
        """Replace each node by `change(old, new)`, where `new` is `old` reading the replaced sources."""
        new = {node: node for node in self.inputs}
        for node in self.nodes:
            new[node] = change(node, node.reading(new))
        return Graph.between(self.inputs, [new[output] for output in self.outputs], self.escapes)

    def uses(self) -> Counter[Node]:
        """Count how often each node is read or returned."""
        return Counter([*self.outputs, *(source for node in self.nodes for source in node.sources)])

    def after(self, is_start: Callable[[Node], bool]) -> set[Node]:
        """Return the nodes for which `is_start` holds, and all nodes that depend on them."""
        found = set(filter(is_start, self.inputs))
        for node in self.nodes:
            if is_start(node) or not found.isdisjoint(node.sources):
                found.add(node)
        return found

    def layers(self) -> Iterator[Node]:
        return (node for node in self.nodes if node.kind is Kind.LAYER)

    @torch.no_grad()
    def values(self, inputs: Sequence[Tensor]) -> dict[Node, Tensor]:
        """Run the graph in torch, and return the tensor of every node."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            values[node] = node.compute(values, inputs[0].shape[0] if inputs else 0)
        return values

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = self.values(inputs)
        return [values[output] for output in self.outputs]
